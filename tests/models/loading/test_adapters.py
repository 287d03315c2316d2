"""An adapter that peft made for transformers gives peft's logits."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import modelzoo
from modelzoo.checkpoint import CheckpointError
from modelzoo.checkpoint.tokenizer import byte_tokenizer
from tests.families import MOE_FAMILIES, save_family
from tests.models.loading.test_checkpoints import edit_json
from tests.support import assert_follows, ids_tensor, reference

IDS = [5, 9, 2, 100, 77, 0, 31]
EVERY_LINEAR = {"target_modules": "all-linear"}
#: For Qwen2, which has biases.
OPTIONS = {
    "some projections": {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]},
    "patterns": {**EVERY_LINEAR, "rank_pattern": {"v_proj": 5}, "alpha_pattern": {r"layers\.1\..*_proj": 20}},
    "rslora": {**EVERY_LINEAR, "use_rslora": True},
    "dora": {"target_modules": ["q_proj", "v_proj", "down_proj", "embed_tokens", "lm_head"], "use_dora": True},
    "biases": {"target_modules": ["q_proj"], "bias": "all"},
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head"]},
    "copied embedding": {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens", "input_layernorm"]},
    "copied head": {"target_modules": ["o_proj"], "modules_to_save": ["lm_head"]},
    "kept tied": {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
}


@torch.no_grad()
def save_adapter(base, folder, save_options=None, **options):
    """Returns peft's model."""
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=3, lora_alpha=5, **options)).eval()
    for parameter in adapted.parameters():
        parameter += torch.randn_like(parameter) * 0.1 * parameter.requires_grad
    adapted.save_pretrained(folder, **(save_options or {}))
    return adapted


@torch.no_grad()
def assert_same_logits(ours, theirs, ids=IDS):
    torch.testing.assert_close(ours(ids_tensor(ids)).logits, theirs(ids_tensor(ids)).logits, atol=1e-4, rtol=1e-4)


def test_every_family(checkpoint, tmp_path):
    adapted = save_adapter(reference(checkpoint), tmp_path, **EVERY_LINEAR)
    engine = modelzoo.Engine.from_pretrained(checkpoint, adapter=tmp_path)
    assert_same_logits(engine.model, adapted)
    assert_follows(adapted, [IDS], engine.generate(IDS, max_new_tokens=3))
    assert not any(modelzoo.explain(engine.model).fusion_obstacles.values())


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", OPTIONS)
def test_options(name, tied, tmp_path):
    folder = save_family(tmp_path / "base", "qwen2", tie_word_embeddings=tied)
    adapted = save_adapter(reference(folder), tmp_path / "adapter", **OPTIONS[name])
    model = modelzoo.from_pretrained(folder, adapter=tmp_path / "adapter")
    assert_same_logits(model, adapted)
    model.save_pretrained(tmp_path / "merged")
    assert_same_logits(reference(tmp_path / "merged"), adapted)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma2", {"target_modules": ["embed_tokens"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "wpe", "wte"], "use_dora": True}),
        ("mixtral", {"target_modules": [], "target_parameters": ["down_proj"], "alpha_pattern": {"down_proj": 9}}),
        ("qwen3_moe", {"target_modules": ["q_proj"], "modules_to_save": ["gate"]}),
    ],
)
def test_a_familys_own_layers(family, options, checkpoint_of, tmp_path, monkeypatch):
    monkeypatch.setattr("modelzoo.models.loading.merging._SLICE", 200)
    adapted = save_adapter(reference(checkpoint_of(family)), tmp_path, **options)
    assert_same_logits(modelzoo.from_pretrained(checkpoint_of(family), adapter=tmp_path), adapted)


@pytest.mark.parametrize("form", ["one by one", "before peft 0.19"])
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_older_adapters_for_experts(family, form, checkpoint_of, tmp_path):
    folder = checkpoint_of(family)
    adapted = save_adapter(reference(folder), tmp_path, target_modules=[], target_parameters=["gate_up_proj"])
    stored, tensors = load_file(tmp_path / "adapter_model.safetensors"), {}
    naming = type(modelzoo.from_pretrained(folder, device="meta")).naming
    for module in {name.partition(".lora_")[0] for name in stored}:
        a = stored[f"{module}.lora_A.weight"].unflatten(0, (-1, 3))
        b = stored[f"{module}.lora_B.weight"].unflatten(1, (3, -1)).permute(2, 0, 1)
        if form == "before peft 0.19":
            tensors |= {f"{module}.lora_A.weight": b.mT.flatten(0, 1), f"{module}.lora_B.weight": a.permute(2, 1, 0)}
            continue
        for expert in range(len(a)):
            for projection, half in zip(("gate_proj", "up_proj"), b[expert].chunk(2), strict=True):
                name = naming.saved_name(f"{module}.{expert}.{projection}.")
                tensors |= {f"{name}lora_A.weight": a[expert], f"{name}lora_B.weight": half}
    save_file({k: v.flatten(1).contiguous().clone() for k, v in tensors.items()}, tmp_path / "edited")
    (tmp_path / "edited").replace(tmp_path / "adapter_model.safetensors")
    edit_json(tmp_path / "adapter_config.json", peft_version="0.18.1")
    assert_same_logits(modelzoo.from_pretrained(folder, adapter=tmp_path), adapted)


@pytest.mark.parametrize("tied", [False, True])
def test_added_tokens_and_the_adapters_tokenizer(tied, tmp_path):
    base = reference(folder := save_family(tmp_path / "base", "llama", tie_word_embeddings=tied))
    base.resize_token_embeddings(256, mean_resizing=False)
    saving = {"save_embedding_layers": True, "safe_serialization": False}
    adapted = save_adapter(base, tmp_path / "adapter", saving, target_modules=["q_proj"])
    byte_tokenizer().save_pretrained(tmp_path / "adapter")
    engine = modelzoo.Engine.from_pretrained(folder, adapter=tmp_path / "adapter")
    assert_same_logits(engine.model, adapted, [255, 3, 200])
    assert (engine.model.lm_head.weight is engine.model.model.embed_tokens.weight) == tied
    assert len(engine.tokenizer) == 256


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_adapter_trained_on_our_packed_layers(checkpoint, tmp_path):
    adapted = save_adapter(modelzoo.from_pretrained(checkpoint), tmp_path, target_modules=["qkv_proj", "down_proj"])
    assert_same_logits(modelzoo.from_pretrained(checkpoint, adapter=tmp_path), adapted)


def test_it_is_rounded_once(tmp_path):
    reference(save_family(tmp_path, "llama"), torch.bfloat16).save_pretrained(tmp_path / "base")
    save_adapter(reference(tmp_path / "base"), tmp_path / "adapter", **EVERY_LINEAR)
    narrow, wide = (
        modelzoo.from_pretrained(tmp_path / "base", adapter=tmp_path / "adapter", dtype=dtype)
        for dtype in (None, torch.float32)
    )
    torch.testing.assert_close(narrow.state_dict(), wide.bfloat16().state_dict(), atol=0, rtol=0)


class TestMistakes:
    @pytest.fixture
    def adapter(self, tiny, tmp_path):
        save_adapter(reference(tiny), tmp_path / "adapter", **EVERY_LINEAR)
        return tmp_path / "adapter"

    @pytest.mark.parametrize(
        "option",
        [
            {"peft_type": "PROMPT_TUNING"},
            {"task_type": "SEQ_CLS"},
            {"init_lora_weights": "pissa"},
            {"lora_bias": True},
            {"layer_replication": [[0, 2], [0, 2]]},
            {"trainable_token_indices": [1]},
            {"alora_invocation_tokens": [1]},
            {"use_something_new": True},
            {"use_dora": True},
            {"lora_alpha": None},
        ],
        ids=json.dumps,
    )
    def test_options_are_refused_by_name(self, tiny, adapter, option):
        edit_json(adapter / "adapter_config.json", **option)
        with pytest.raises(CheckpointError, match=next(iter(option))):
            modelzoo.from_pretrained(tiny, adapter=adapter)

    @pytest.mark.parametrize(
        ("changes", "message"),
        [({"num_hidden_layers": 1}, r"has no model\.layers\.1\."), ({"intermediate_size": 8}, r"\[48, 72\], not")],
    )
    def test_another_base_model(self, adapter, tmp_path, changes, message):
        with pytest.raises(CheckpointError, match=f"for another model.*{message}"):
            modelzoo.from_pretrained(save_family(tmp_path, "llama", **changes), adapter=adapter)

    def test_layers_that_an_override_drops_are_reported(self, tiny, adapter, caplog):
        short = modelzoo.from_pretrained(tiny, adapter=adapter, overrides={"num_hidden_layers": 1})
        whole = modelzoo.from_pretrained(tiny, adapter=adapter)
        torch.testing.assert_close(short.model.layers[0].state_dict(), whole.model.layers[0].state_dict())
        assert "Not merged" in caplog.text

    def test_missing_tensors(self, tiny, adapter):
        tensors = load_file(file := adapter / "adapter_model.safetensors")
        halves = {name: tensor.clone() for name, tensor in tensors.items() if "lora_A" in name}
        for kept, message in ((halves, "missing or do not match"), ({}, "no LoRA tensors")):
            save_file(kept, file)
            with pytest.raises(CheckpointError, match=message):
                modelzoo.from_pretrained(tiny, adapter=adapter)

    def test_an_adapter_in_place_of_a_model_and_the_reverse(self, tiny, adapter):
        with pytest.raises(CheckpointError, match=f"It is an adapter: load {tiny}"):
            modelzoo.from_pretrained(adapter)
        with pytest.raises(CheckpointError, match=r"no adapter_config\.json"):
            modelzoo.from_pretrained(tiny, adapter=tiny)
