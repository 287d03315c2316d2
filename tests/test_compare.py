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
from modelzoo.layers.moe.experts import Experts
from modelzoo.layers.moe.mixture import TopKRouter
from modelzoo.models import LlamaBlock
from tests.families import save_family, tiny_model
from tests.models.loading.test_adapters import EVERY_LINEAR, save_adapter
from tests.support import ROOT, ROPE_SCHEMES, SMOLLM2, TINY, noisy, reference, save_tiny_llama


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


def with_window(window):
    return {"attention": lambda *args, **options: Attention(*args, **options | {"sliding_window": window})}


@pytest.mark.parametrize(("theirs", "ours"), [(128, None), (None, 128), (128, 129), (4096, None)])
def test_a_wrong_window_is_found_however_long(theirs, ours, tmp_path):
    save_family(tmp_path, "mistral", sliding_window=theirs, max_position_embeddings=8192, num_hidden_layers=1)
    comparison = compare(modelzoo.from_pretrained(tmp_path, parts=with_window(ours)))
    assert comparison.first.name == "model.layers.0.self_attn.attn", comparison


def test_a_long_prompt_agrees_and_is_never_held_whole(tmp_path, monkeypatch):
    rope = ROPE_SCHEMES["longrope"] | {"original_max_position_embeddings": 2048}
    save_tiny_llama(tmp_path, rope_parameters=rope, max_position_embeddings=8192, num_hidden_layers=1)
    theirs, rows, softmax = reference(tmp_path), [], torch.nn.functional.softmax
    theirs.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[1]))
    monkeypatch.setattr(torch.nn.functional, "softmax", lambda x, **k: rows.append(x.shape[-2]) or softmax(x, **k))
    comparison = compare(modelzoo.from_pretrained(tmp_path), reference=theirs)
    assert str(comparison).endswith("The model agrees with transformers."), comparison
    assert comparison.tokens > 2048 and max(rows) <= 512


@pytest.mark.parametrize(("window", "prompt"), [(128, [1] * 100), (32768, None)], ids=["short prompt", "far window"])
def test_a_window_that_was_not_reached_is_named(window, prompt, tmp_path):
    save_family(tmp_path, "mistral", sliding_window=window, max_position_embeddings=65536)
    comparison = compare(modelzoo.from_pretrained(tmp_path, parts=with_window(None)), prompt)
    assert comparison.first is None and f"to check the window at {window:,} tokens." in str(comparison)


@pytest.mark.parametrize("length", [30, 32, 33, None])
@pytest.mark.parametrize("scheme", ["longrope", "dynamic"])
def test_stock_llama_agrees_on_each_side_of_a_change_of_rope(scheme, length, tmp_path):
    context = 32 if scheme == "dynamic" else 128
    save_tiny_llama(tmp_path, rope_parameters=dict(ROPE_SCHEMES[scheme]), max_position_embeddings=context)
    model, theirs = modelzoo.from_pretrained(tmp_path), reference(tmp_path)
    for _ in range(2):  # The reference remembers the first.
        comparison = compare(model, length and list(range(length)), reference=theirs)
        assert comparison.first is None, comparison


@pytest.mark.parametrize(
    ("threshold", "fault"),
    [
        (32, {"short_factor": [1.0] * 8}),
        (100, {"long_factor": [1.0] * 8}),
        (100, {"original_max_position_embeddings": 200}),
    ],
    ids=["before", "after", "elsewhere"],
)
def test_a_fault_on_either_side_of_a_change_of_rope_is_found(threshold, fault, tmp_path):
    rope = ROPE_SCHEMES["longrope-amplitude"] | {"original_max_position_embeddings": threshold}
    save_tiny_llama(tmp_path, rope_parameters=dict(rope))
    parts = {"rope": lambda *args, **options: RotaryEmbedding(*args, **options | {"scaling": rope | fault})}
    assert compare(modelzoo.from_pretrained(tmp_path, parts=parts)).first.name.endswith("rotated queries and keys")


class LargeExperts(Experts):
    def forward(self, *args):
        return super().forward(*args) * 1.1


@pytest.mark.parametrize("harmless", ["a namesake", "shifted logits", "shifted keys"])
def test_a_harmless_difference_is_not_blamed_for_the_experts(harmless, tmp_path):
    model = modelzoo.from_pretrained(
        save_family(tmp_path, "mixtral"), parts={"model.layers.1.mlp.experts": LargeExperts}
    )
    theirs, block = reference(tmp_path), model.model.layers[1]
    if harmless == "a namesake":  # As in GPT-OSS, PhiMoE and Granite MoE, whose `router` gives the logits.
        moe = theirs.model.layers[1].mlp
        moe.router = moe._modules.pop("gate")
        vars(moe)["gate"] = moe.router
    elif harmless == "shifted logits":
        block.mlp.gate.register_forward_hook(lambda _, __, logits: logits + 1)
    else:
        block.self_attn.attn.register_forward_pre_hook(lambda _, args: (args[0], args[1] + 1, *args[2:]))
    comparison = compare(model, reference=theirs)
    assert comparison.first.name == "model.layers.1.mlp.experts", comparison


class OneOff(TopKRouter):
    def forward_native(self, logits):
        weights, chosen = super().forward_native(logits)
        return weights, (chosen + 1) % logits.shape[1]


def test_a_tie_between_experts_may_fall_either_way_but_no_other_choice(tmp_path):
    model, theirs = modelzoo.from_pretrained(save_family(tmp_path, "mixtral")), reference(tmp_path)
    for each, larger in ((model, 0), (theirs, 1)):
        weight = each.model.layers[0].mlp.gate.weight.data
        weight[1] = weight[0]
        weight[larger] *= 1 + 1e-6
    comparison = compare(model, reference=theirs)
    assert not any(each.matters for each in comparison.differences if each.name != "the engine"), comparison
    model.model.layers[0].mlp.router.__class__ = OneOff
    assert compare(model, reference=theirs).first.name == "model.layers.0.mlp, routing"


def test_the_engines_refusal_is_a_difference(tiny, monkeypatch):
    def refuse(*args, **options):
        raise ValueError("model.layers.0.mlp mixes tokens.")

    for method in ("generate", "__init__"):
        monkeypatch.setattr(modelzoo.Engine, method, refuse)
        report = str(compare(modelzoo.from_pretrained(tiny)))
        assert report.endswith("They first part at the engine: it refuses the model. model.layers.0.mlp mixes tokens.")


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
    assert "only as far as 9 tokens. It takes a longer prompt to check the window at" in capsys.readouterr().out
    assert main(["compare", "model=tiny-gemma3"]) == 0
    assert capsys.readouterr().out.endswith("The model agrees with transformers.\n")


@pytest.mark.download
def test_the_command_finds_a_fault_in_a_real_model(capsys):
    name = "model.layers.2.input_layernorm"
    settings = f"model.source={SMOLLM2}", f"model.parts.{name}={__name__}.WrongEpsilon"
    assert main(["compare", *settings, "--prompt", "The capital of France is"]) == 1
    assert f"They first part at {name}" in capsys.readouterr().out
