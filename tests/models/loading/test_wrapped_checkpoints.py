"""Checkpoints that trainers, wrappers and transformers' other classes have saved."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import modelzoo
from modelzoo.checkpoint import CheckpointError
from tests.families import save_family
from tests.models.loading.test_adapters import assert_same_logits, save_adapter
from tests.models.loading.test_checkpoints import K_PROJ, edit_json, edit_tensors, logits
from tests.support import reference, save_tiny_llama

VALUE_HEAD = {"v_head.summary.weight": torch.ones(1, 48), "v_head.summary.bias": torch.ones(1)}


def rename_tensors(file, rename):
    save_file({rename(name): tensor.clone() for name, tensor in load_file(file).items()}, file.with_name("renamed"))
    file.with_name("renamed").replace(file)


def test_the_class_that_fsdp_derives(folder, tiny):
    edit_json(folder / "config.json", architectures=["FSDPLlamaForCausalLM"])
    assert torch.equal(logits(folder), logits(tiny))


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen2_moe", "gpt2"])
def test_a_tied_model_saved_by_auto_model(family, tmp_path):
    whole = save_family(tmp_path / "whole", family, tie_word_embeddings=True)
    transformers.AutoModel.from_pretrained(whole).save_pretrained(tmp_path / "decoder")
    assert torch.equal(logits(tmp_path / "decoder"), logits(whole))


def test_an_untied_one_has_no_head(tiny, tmp_path):
    transformers.AutoModel.from_pretrained(tiny).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=r"missing 1 .*lm_head"):
        modelzoo.from_pretrained(tmp_path)


@pytest.mark.parametrize("family", ["mixtral", "gpt2"])
@pytest.mark.parametrize("prefix", ["_orig_mod.", "module._orig_mod.", "model.", "base_model.model.", "policy.lm."])
def test_a_wrappers_prefix(family, prefix, tmp_path):
    expected = logits(model := modelzoo.from_pretrained(save_family(tmp_path, family)))
    rename_tensors(tmp_path / "model.safetensors", lambda name: prefix + name)
    assert torch.equal(logits(tmp_path), expected)
    fresh = modelzoo.from_config(tmp_path)
    fresh.load_weights({prefix + name: tensor for name, tensor in model.state_dict().items()})
    assert torch.equal(logits(fresh), expected)


def test_wrappers_around_each_block(folder, tiny):
    inner = "._checkpoint_wrapped_module._orig_mod.self_attn."
    rename_tensors(folder / "model.safetensors", lambda name: name.replace(".self_attn.", inner))
    assert torch.equal(logits(folder), logits(tiny))


def test_an_adapter_of_a_compiled_model(tiny, tmp_path):
    adapted = save_adapter(reference(tiny), tmp_path, target_modules=["q_proj"])
    rename_tensors(tmp_path / "adapter_model.safetensors", lambda name: f"_orig_mod.{name}")
    assert_same_logits(modelzoo.from_pretrained(tiny, adapter=tmp_path), adapted)


def test_a_prefix_excuses_nothing_else(folder, tiny):
    tensors = load_file(tiny / "model.safetensors")
    save_file(
        {f"{copy}.{name}": tensor.clone() for copy in ("ema", "live") for name, tensor in tensors.items()},
        folder / "model.safetensors",
    )
    with pytest.raises(CheckpointError, match="extra tensors"):
        modelzoo.from_pretrained(folder)
    with pytest.raises(CheckpointError, match="no place"):
        modelzoo.from_pretrained(tiny).load_weights({f"draft.{K_PROJ}": tensors[K_PROJ]}, partial=True)


@pytest.mark.parametrize("prefix", ["", "pretrained_model."])
def test_a_value_head_is_reported(folder, tiny, caplog, prefix):
    rename_tensors(folder / "model.safetensors", lambda name: prefix + name)
    edit_tensors(folder, VALUE_HEAD)
    assert torch.equal(logits(folder), logits(tiny))
    assert "no value head: v_head.summary" in caplog.text


@pytest.mark.parametrize(
    ("architectures", "message"),
    [(["FSDPLlamaForSequenceClassification"], "Unknown architecture"), (None, "extra .*score")],
)
def test_a_classifier_is_no_language_model(tmp_path, architectures, message):
    edit_tensors(save_tiny_llama(tmp_path, tie_word_embeddings=True), {"score.weight": torch.ones(2, 48)})
    edit_json(tmp_path / "config.json", architectures=architectures)
    with pytest.raises(CheckpointError, match=message):
        modelzoo.from_pretrained(tmp_path)


def test_another_class_loads_on_the_users_word(folder, tiny):
    edit_json(folder / "config.json", architectures=["MyLlamaForCausalLM"])
    with pytest.raises(CheckpointError, match=r"pass overrides={'architectures': \['LlamaForCausalLM'\]}"):
        modelzoo.from_pretrained(folder)
    model = modelzoo.from_pretrained(folder, overrides={"architectures": ["LlamaForCausalLM"]})
    assert torch.equal(logits(model), logits(tiny))


@pytest.mark.parametrize("module", ["own", "owner/code--other"])
def test_own_code_under_the_stock_name(folder, tiny, module):
    (folder / "own.py").touch()
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": f"{module}.LlamaForCausalLM"})
    with pytest.raises(CheckpointError, match=f"its own code, {module}.LlamaForCausalLM"):
        modelzoo.from_pretrained(folder)
    modelzoo.from_pretrained(folder, overrides={"auto_map": None}).save_pretrained(folder)
    assert torch.equal(logits(folder), logits(tiny))
    assert type(reference(folder)) is transformers.LlamaForCausalLM


def test_an_auto_map_that_outlived_its_code(folder, tiny):
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "own.LlamaForCausalLM"})
    assert torch.equal(logits(folder), logits(tiny))
