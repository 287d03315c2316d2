"""`compare` passes what is right, and names the module that a fault was planted in."""

import runpy

import pytest
import torch
import transformers

import modelzoo
from modelzoo import compare
from modelzoo.cli import main
from modelzoo.conformance.families import FAMILY_OPTIONS
from modelzoo.layers import Attention, GatedMLP, MoE, RMSNorm, RotaryEmbedding
from modelzoo.models import LlamaBlock
from tests.families import save_family, tiny_model
from tests.models.test_adapters import EVERY_LINEAR, save_adapter
from tests.support import ROOT, SMOLLM2, TINY, noisy, reference


class WrongEpsilon(RMSNorm):
    def __init__(self, width, **options):
        super().__init__(width, **options | {"eps": 1e-2})


class NotANumber(RMSNorm):
    def forward_native(self, x):
        return x * torch.nan


class SlightlyLarge(GatedMLP):
    def forward(self, hidden):
        return super().forward(hidden) * 1.001


class NoResidual(LlamaBlock):
    def forward(self, hidden, *context):
        return super().forward(hidden, *context) - hidden


class WrongWithACache(Attention):
    def forward(self, q, k, v, batch=None):
        return super().forward(q * (2 if q.ndim == 3 else 1), k, v, batch)


class HalfRouted(MoE):
    def route(self, logits):
        weights, experts = super().route(logits)
        return weights / 2, experts


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", FAMILY_OPTIONS)
def test_every_family_agrees(family, dtype, tmp_path):
    model = modelzoo.from_pretrained(save_family(tmp_path, family), dtype=dtype)
    for each in (model, tiny_model(family))[: 1 + (dtype == torch.float32)]:
        comparison = compare(each)
        assert comparison.first is None and "differs" not in str(comparison), comparison
        assert not any(each.cancels for each in comparison.differences)
        inner = ("self_attn.qkv_proj", "self_attn.attn", "self_attn.o_proj", "input_layernorm", "mlp")
        assert {f"model.layers.1.{name}" for name in inner} <= {each.name for each in comparison.differences}


@pytest.mark.parametrize(
    ("family", "key", "part", "found"),
    [
        ("llama", "model.layers.1.post_attention_layernorm", WrongEpsilon, None),
        ("llama", "model.layers.1.input_layernorm", NotANumber, None),
        ("llama", "model.norm", WrongEpsilon, None),
        ("llama", "model.layers.0.mlp", SlightlyLarge, None),
        ("llama", "model.layers.1", NoResidual, None),
        ("qwen3", "model.layers.1.self_attn.k_norm", WrongEpsilon, None),
        ("llama", "model.layers.1.self_attn.attn", lambda *a, **k: Attention(*a, **k | {"sliding_window": 8}), None),
        ("llama", "rope", lambda width, base, **k: RotaryEmbedding(width, 2 * base, **k), "rotated queries and keys"),
        ("mixtral", "model.layers.1.mlp", HalfRouted, "model.layers.1.mlp, routing"),
        ("llama", "attention", WrongWithACache, "the engine"),
    ],
)
def test_a_planted_fault_is_found(family, key, part, found, tmp_path):
    comparison = compare(modelzoo.from_pretrained(save_family(tmp_path, family), parts={key: part}))
    assert comparison.first.name.endswith(found or key), comparison
    assert f"They first part at {comparison.first.name}" in str(comparison)


def test_a_wrong_weight_spoils_only_its_own_block(tiny):
    model = modelzoo.from_pretrained(tiny)
    model.model.layers[0].self_attn.qkv_proj.weight.data[-1] = 0
    comparison = compare(model, [1, 2, 3])
    assert comparison.first.name == "model.layers.0.self_attn.qkv_proj"
    assert not next(each for each in comparison.differences if each.name == "model.layers.1").matters


def test_a_new_family_that_scales_in_other_places(tmp_path):
    runpy.run_path(ROOT / "examples" / "new_family.py", run_name="__main__")
    scales = dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling"), 0.5)
    config = transformers.GraniteConfig(**{**TINY, "model_type": "granite"}, **scales)
    noisy(transformers.GraniteForCausalLM(config)).save_pretrained(tmp_path)
    assert compare(modelzoo.from_pretrained(tmp_path)).first is None


def test_adapters_overrides_and_ones_own_reference(tiny, tmp_path):
    save_adapter(reference(tiny), tmp_path, **EVERY_LINEAR)
    (edited := tmp_path / "adapter_config.json").write_text(edited.read_text(), encoding="utf-8-sig", newline="\r\n")
    adapted = modelzoo.from_pretrained(tiny, adapter=tmp_path)
    assert compare(adapted).first is None
    assert compare(adapted, reference=reference(tiny)).first.name == "model.layers.0.self_attn.qkv_proj"
    assert compare(modelzoo.from_pretrained(tiny, overrides={"num_hidden_layers": 1, "rope_theta": 9.0})).first is None


def test_the_command(capsys):
    assert main(["compare", "model=tiny-gemma3", "--prompt", "Some text"]) == 0
    assert capsys.readouterr().out.endswith("The model agrees with transformers.\n")


@pytest.mark.download
def test_the_command_finds_a_fault_in_a_real_model(capsys):
    name = "model.layers.2.input_layernorm"
    settings = f"model.source={SMOLLM2}", f"model.parts.{name}={__name__}.WrongEpsilon"
    assert main(["compare", *settings, "--prompt", "The capital of France is"]) == 1
    assert f"They first part at {name}" in capsys.readouterr().out
