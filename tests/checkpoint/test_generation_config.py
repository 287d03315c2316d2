"""End tokens and generation settings come from every file that names them."""

import json

import pytest
import transformers

import modelzoo
from modelzoo.models import LlamaForCausalLM
from tests.families import fields_of
from tests.models.loading.test_adapters import save_adapter
from tests.models.loading.test_checkpoints import edit_json
from tests.support import TINY, greedy_without_cache, reference

END = "eos_token_id"


def write(folder, config, generation):
    fields = {name: value for name, value in json.loads((folder / "config.json").read_text()).items() if name != END}
    (folder / "config.json").write_text(json.dumps(fields | config))
    (folder / "generation_config.json").unlink()
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))


def reloaded(model, folder):
    model.save_pretrained(folder)
    return modelzoo.from_pretrained(folder).generation_config


@pytest.mark.parametrize(
    ("config", "generation", "expected"),
    [
        ({END: 5}, {END: [7, 8]}, {END: [7, 8, 5]}),
        ({END: [5, 7]}, {END: 7}, {END: [7, 5]}),
        ({END: 0, "top_p": 0.5}, {END: None, "top_p": None}, {END: 0, "top_p": 0.5}),
        ({}, {END: 7}, {END: 7}),
        ({}, None, {END: 2}),
        ({END: None, "do_sample": True, "temperature": 0.6}, None, {"do_sample": True, "temperature": 0.6}),
        ({END: 5, "min_p": 0.1, "top_k": 9, "use_cache": False}, {"top_k": 3}, {END: 5, "min_p": 0.1, "top_k": 3}),
    ],
)
def test_both_files_count_and_survive_a_save(folder, tmp_path, config, generation, expected):
    write(folder, config, generation)
    model = modelzoo.from_pretrained(folder)
    assert model.generation_config == modelzoo.from_config(folder, device="meta").generation_config
    assert model.generation_config == {"bos_token_id": 1, **expected} == reloaded(model, tmp_path)


def test_generation_stops_at_the_end_token_of_either(folder):
    first, second = greedy_without_cache(modelzoo.from_pretrained(folder), [5, 9], 2)
    write(folder, {END: second, "max_new_tokens": 9}, {END: 100})
    assert modelzoo.Engine.from_pretrained(folder).generate([5, 9])[0].token_ids == [first, second]


def test_an_adapters_folder(folder, tmp_path):
    write(folder, {END: 5}, {END: 6, "do_sample": True, "top_k": 3})
    save_adapter(reference(folder), adapter := tmp_path / "lora", target_modules=["q_proj"])
    (adapter / "config.json").write_text(json.dumps({END: 7}))
    (adapter / "generation_config.json").write_text(json.dumps({END: 8, "top_k": 4}))
    model = modelzoo.from_pretrained(folder, adapter=adapter)
    expected = {"bos_token_id": 1, END: [8, 7, 6, 5], "do_sample": True, "top_k": 4}
    assert model.generation_config == expected == reloaded(model, tmp_path / "merged")


def test_both_levels_of_a_multimodal_config():
    text = fields_of("gemma3_text", final_logit_softcapping=None, eos_token_id=5, top_k=3, top_p=0.5)
    model = modelzoo.from_config({"model_type": "gemma3", "text_config": text, END: 6, "top_k": 4}, device="meta")
    assert [model.generation_config[name] for name in (END, "top_k", "top_p")] == [[6, 5], 4, 0.5]


def test_the_users_word_is_the_last(folder, tmp_path):
    write(folder, {END: 5, "min_p": 0.1}, {END: 6})
    model = modelzoo.from_pretrained(folder, overrides={END: 7})
    assert model.generation_config[END] == 7 == reloaded(model, tmp_path)[END]
    for settings in ({"bos_token_id": 1, END: [8, 9]}, {"bos_token_id": 1}):
        model.generation_config = settings
        assert reloaded(model, tmp_path) == settings


def test_a_familys_own_field_is_no_setting(folder, tmp_path, monkeypatch):
    class RoutedConfig(transformers.LlamaConfig):
        min_p: float = 0.0

    monkeypatch.setattr(LlamaForCausalLM, "source_config_class", RoutedConfig)
    edit_json(folder / "config.json", min_p=0.25)
    assert "min_p" not in reloaded(modelzoo.from_pretrained(folder), tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["min_p"] == 0.25
    assert modelzoo.from_config({**TINY, "top_k": 3}, device="meta").generation_config["top_k"] == 3
