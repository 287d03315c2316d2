"""The NPU methods, over a stand-in for torch_npu."""

import json
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import modelzoo
from modelzoo import Engine, layers
from modelzoo.conformance.families import FAMILY_OPTIONS, SIZES
from modelzoo.conformance.inputs import Inputs
from modelzoo.conformance.layer_cases import LAYER_CASES
from modelzoo.platforms import overrides, strict, use_platform
from tests.families import MOE_FAMILIES, fields_of
from tests.platforms.vendors import torch_npu_stand_in as stand_in
from tests.processes import forked_python
from tests.support import (
    DEVICE,
    ROOT,
    QuickProducts,
    assert_checks_pass,
    assert_close,
    error_ratios,
    native,
    posing_as,
    randn,
    random_prompts,
    reference,
    save_checkpoint,
    token_logprobs,
)

WINDOW = ("Attention", "a sequence is longer than the sliding window")
SOFT_CAP = ("Attention", "Ascend's attention has no soft cap")
HALF = Inputs(DEVICE, torch.float16, 128)


@pytest.fixture(autouse=True)
def on_ascend(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", stand_in)
    stand_in.calls.clear()
    with use_platform(posing_as("npu")), torch.no_grad():
        yield


def operators(attention, rms_norm=0, gemma_rms_norm=0, mrope=2, swiglu=0, geglu=0, moe=0):
    """The calls in one step of a model of two blocks."""
    counts = {
        "fused_infer_attention_score": attention, "scatter_pa_kv_cache": 2, "mrope": mrope, "rms_norm": rms_norm,
        "gemma_rms_norm": gemma_rms_norm, "swiglu": swiglu, "geglu": geglu, "moe_gating_top_k_softmax": moe,
        "moe_init_routing_v2": moe, "grouped_matmul": 2 * moe, "moe_token_unpermute": moe,
    }  # fmt: skip
    return {f"npu_{name}": count for name, count in counts.items() if count}


#: With contexts beyond the windows: each step's calls, and the blocks whose attention is native.
EXPECTED = {
    "llama": (operators(2, rms_norm=5, swiglu=2), {}),
    "mistral": (operators(0, rms_norm=5, swiglu=2), {0: WINDOW, 1: WINDOW}),
    "mixtral": (operators(0, rms_norm=5, swiglu=2, moe=2), {0: WINDOW, 1: WINDOW}),
    "qwen2": (operators(1, rms_norm=5, swiglu=2), {1: WINDOW}),
    "qwen2_moe": (operators(1, rms_norm=5, swiglu=3, moe=1), {0: WINDOW}),
    "qwen3": (operators(1, rms_norm=9, swiglu=2), {1: WINDOW}),
    "qwen3_moe": (operators(0, rms_norm=9, swiglu=2, moe=2), {0: WINDOW, 1: WINDOW}),
    "gemma": (operators(2, gemma_rms_norm=5, geglu=2), {}),
    "gemma2": (operators(0, gemma_rms_norm=9, geglu=2), {0: SOFT_CAP, 1: SOFT_CAP}),
    "gemma3_text": (operators(1, gemma_rms_norm=13, geglu=2), {0: WINDOW}),
    "gpt2": (operators(2, mrope=0), {}),
}


@pytest.mark.parametrize("family", FAMILY_OPTIONS)
def test_a_family_runs_exactly_these_operators_and_fallbacks(family):
    model = modelzoo.from_config(fields_of(family, SIZES), dtype=torch.float16)
    engine, (per_step, native_blocks) = Engine(model, kv_cache_tokens=1024), EXPECTED[family]
    assert engine._core.pool.cache.block_size == 128
    engine.generate(random_prompts(7, 140), max_new_tokens=3)
    assert stand_in.calls == {name: 3 * count for name, count in per_step.items()}
    assert [(choice.name, choice.layer, choice.reason) for choice in modelzoo.explain(model).fallbacks] == [
        (f"model.layers.{index}.self_attn.attn", *fallback) for index, fallback in native_blocks.items()
    ]


@pytest.mark.parametrize("family", FAMILY_OPTIONS)
def test_a_family_meets_the_error_rule(family, tmp_path, monkeypatch):
    # A rounding that flips a router's choice dwarfs all others, so it takes many tokens for them to even out.
    lengths = [*range(40, 140, 4)] * 4 if family in MOE_FAMILIES else (1, 9, 30, 60, 100, 125, 170)
    # No window binds the larger runs, so that their attention is the vendor's too.
    changes = {"sliding_window": 256} if family in MOE_FAMILIES else {}
    source = save_checkpoint(tmp_path, fields_of(family, SIZES, **changes), std=0.05)
    engine = Engine.from_pretrained(source, dtype=torch.float16, max_batch_tokens=1000 if changes else 150)
    # This mode changes no result, so the kernels need not stand aside for it.
    monkeypatch.setattr(overrides, "_HEEDED_MODES", (*overrides._HEEDED_MODES, QuickProducts.__module__))
    with QuickProducts():
        ratios = error_ratios(engine, reference(source, torch.float16), reference(source), random_prompts(*lengths), 24)
    assert max(ratios.values()) <= 1.5, ratios
    assert stand_in.calls.keys() >= EXPECTED[family][0].keys()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_every_layer_case(dtype):
    findings = assert_checks_pass([case.name for case in LAYER_CASES], dtype)
    fallbacks = {name for name, finding in findings.items() if finding.implementation.startswith("forward_native:")}
    expected = {"window", "soft cap", "heads of 256", "packed"}
    if dtype == torch.float32:
        expected |= {"prefill", "mixed step", "decode", "no cache"}
    assert fallbacks == {"RMSNorm, every option", *(f"Attention, {name}" for name in expected)}
    unused = {"npu_fused_infer_attention_score"} if dtype == torch.float32 else set()
    assert set(stand_in.OPERATORS) - stand_in.calls.keys() == unused


def test_gradients_come_from_the_native_path():
    assert_checks_pass([f"{case.name}, backward" for case in LAYER_CASES if case.has_gradient], torch.float16)
    assert not stand_in.calls


@pytest.mark.download
@pytest.mark.skipif("HF_HUB_OFFLINE" in os.environ, reason="it fetches the wheel")
@pytest.mark.parametrize("release", ["2.11.0", "2.13.0"])
def test_calls_fit_the_real_schemas_and_no_layer_waits_or_leaves_the_device(release, tmp_path):
    wanted = ["--only-binary=:all:", "--platform=manylinux_2_28_x86_64", "--python-version=3.11"]
    download = [sys.executable, "-m", "pip", "download", "--no-deps", *wanted, f"torch-npu=={release}"]
    subprocess.run(download, cwd=tmp_path, check=True, capture_output=True)
    result = forked_python("-m", "tests.platforms.vendors.real_schemas", *tmp_path.glob("*.whl"), cwd=ROOT)
    assert result.returncode == 0, result.stderr[-3000:]
    report = json.loads(result.stdout)
    assert report["checked"] == stand_in.OPERATORS
    assert report["not_on_the_device"] == []


class TestAttention:
    @pytest.fixture
    def seen(self, monkeypatch):
        """The keywords of each call of the attention operator."""
        seen = []
        monkeypatch.setattr(stand_in, "observers", [lambda name, _, kw, __: "attention" in name and seen.append(kw)])
        return seen

    def test_layers_share_what_the_step_prepared(self, seen):
        model = modelzoo.from_config(fields_of("llama", SIZES), dtype=torch.float16)
        Engine(model).generate(random_prompts(3, 130), max_new_tokens=2)
        prefill, _, decode, second_layer = seen
        assert "block_table" not in prefill
        assert prefill["actual_seq_lengths"] == prefill["actual_seq_lengths_kv"] == [3, 133]
        assert (decode["actual_seq_lengths"], decode["actual_seq_lengths_kv"]) == ([1, 2], [4, 131])
        for name in ("block_table", "atten_mask", "actual_seq_lengths", "actual_seq_lengths_kv"):
            assert decode[name] is second_layer[name]

    def test_samples_that_share_a_prefix_still_run_the_operator(self, seen):
        model = modelzoo.from_config(fields_of("llama", SIZES, max_position_embeddings=512), dtype=torch.float16)
        engine, (prompt,) = Engine(model, kv_cache_tokens=12 * 128), random_prompts(400)
        with strict():
            results = engine.generate(prompt, n=8, temperature=1.0, seed=0, max_new_tokens=3, ignore_eos=True)
        assert max(len(call["actual_seq_lengths"]) for call in seen) > 1
        for result in results:
            expected = token_logprobs(model, prompt + result.token_ids)[-3:]
            assert result.logprobs == pytest.approx(expected, abs=2e-2)

    @pytest.mark.parametrize(
        ("tables", "calls"),
        [([[0, 1], [0, 2], [3], [0, 1]], [2, 2]), ([[1], [0, 0, 1, 2, 3, 3], [2, 3]], [1, 1, 1])],
        ids=["shared between sequences", "repeated within one"],
    )
    def test_more_blocks_in_the_tables_than_in_the_cache(self, tables, calls, seen):
        layer = layers.Attention(2, 1, 64)
        layer.cache_write.forward_npu = layer.cache_write.forward_native = lambda *_: None
        batch = layers.RaggedBatch(layers.PagedKVCache([layer], 4, 128, device=DEVICE, dtype=torch.half), 12, 4, 768)
        for new, table in enumerate(tables, 1):
            batch.insert_sequence([0] * new, [table], cached_length=128 * len(table) - 9)
        batch.finalize(12)
        batch.cache[layer].keys.normal_()
        batch.cache[layer].values.normal_()
        arguments = (*HALF.heads(layer, 12), batch)
        assert_close(layer(*arguments), native(layer, *arguments))
        assert [len(call["actual_seq_lengths"]) for call in seen] == calls

    @pytest.mark.parametrize(("cached", "method"), [(7, "forward_npu"), (8, "forward_native")])
    def test_a_window_matters_only_once_it_hides_a_key(self, cached, method):
        layer = layers.Attention(2, 1, 64, sliding_window=8)
        arguments = (*HALF.heads(layer, 1), HALF.batch(layer, [(cached, 1)]))
        assert layer.choose(*arguments)[0] == method
        assert_close(layer(*arguments), native(layer, *arguments))

    def test_a_prefill_reads_what_a_changed_cache_write_stored(self):
        layer = layers.Attention(2, 1, 64)
        layer.cache_write.register_forward_pre_hook(lambda _, args: (args[0], 2 * args[1], *args[2:]))
        arguments = (*HALF.heads(layer, 5), HALF.batch(layer, [(0, 5)]))
        with strict():
            assert_close(layer(*arguments), native(layer, *arguments))

    @pytest.mark.parametrize(
        ("heads", "spans", "block_size", "reason"),
        [
            ((2, 1, 96), [(3, 2)], 128, "not 96"),
            ((130, 2, 64), [(3, 2)], 128, "64 for each key"),
            ((2, 1, 64), [(3, 2)], 16, "blocks of 128 tokens, not 16"),
            ((2, 1, 64), [], 128, "from 1 to 4096 sequences"),
        ],
    )
    def test_beyond_the_limits(self, heads, spans, block_size, reason):
        layer, inputs = layers.Attention(*heads), Inputs(DEVICE, torch.float16, block_size)
        arguments = (*inputs.heads(layer, 4), inputs.batch(layer, spans, pad_to=4))
        assert reason in layer.choose(*arguments)[1]
        assert_close(layer(*arguments), native(layer, *arguments))

    def test_a_batch_from_another_platform(self):
        layer = layers.Attention(2, 1, 64)
        with use_platform(DEVICE.type):
            arguments = (*HALF.heads(layer, 2), HALF.batch(layer, [(3, 2)]))
        assert_close(layer(*arguments), native(layer, *arguments))
        assert not stand_in.calls


@pytest.mark.parametrize(
    ("build", "shapes", "reason"),
    [
        (lambda: layers.RMSNorm(8).half(), [(8,)], None),
        (lambda: layers.RMSNorm(8, has_weight=False), [(1,) * 9 + (8,)], None),
        (lambda: layers.RMSNorm(8, cast_x_before_out_mul=True), [(2, 3, 8)] * 2, None),
        (lambda: layers.RMSNorm(8, fp32_residual=True).half(), [(2, 8)], None),
        (lambda: layers.RMSNorm(8, fp32_residual=True).half(), [(2, 8)] * 2, "fp32_residual"),
        (lambda: layers.RMSNorm(8, var_hidden_size=4).half(), [(2, 8)], "var_hidden_size"),
        (lambda: layers.RMSNorm(8, override_orig_dtype=torch.float32).half(), [(2, 8)], "override_orig_dtype"),
        (lambda: layers.RMSNorm(8), [(2, 8)], "in the input's dtype"),
        (lambda: layers.RMSNorm(8).half(), [(0, 8)] * 2, "empty"),
        (lambda: layers.GemmaRMSNorm(8).half(), [(2, 8)] * 3, "post_residual_addition"),
        (lambda: layers.Gemma3RMSNorm(8), [(2, 8)], "in the input's dtype"),
        (lambda: layers.RotaryEmbedding(64), [(2, 5, 3, 64), (2, 5, 1, 64), (1, 5, 32), (1, 5, 32)], None),
        (lambda: layers.RotaryEmbedding(64), [(3, 64), (1, 64), (32,), (32,)], None),
        (lambda: layers.RotaryEmbedding(64, rotary_dim=16), [(5, 1, 64)] * 2 + [(5, 8)] * 2, "multiples of 32"),
        (lambda: layers.SiluAndMul(), [(0, 8)], "empty"),
        (lambda: layers.MoE(8, 8, 1, 1).half(), [(3, 8)], "from 2 to 1024 experts"),
    ],
)
def test_options_and_shapes_run_right_or_say_why_not(build, shapes, reason):
    layer, arguments = build().to(DEVICE), [randn(*shape, dtype=torch.float16) for shape in shapes]
    for parameter in layer.parameters():
        parameter.add_(0.2 * torch.randn_like(parameter))
    assert_close(layer(*arguments), native(layer, *arguments))
    reasons = [choice.reason for choice in modelzoo.explain(layer, *arguments).fallbacks]
    assert (not reasons and stand_in.calls) if reason is None else reason in reasons[0]


def test_gemmas_norm_keeps_a_weight_too_small_to_survive_adding_one():
    norm, x = layers.GemmaRMSNorm(4096).to(DEVICE, torch.bfloat16), 0.7 * randn(4, 4096, dtype=torch.bfloat16)
    norm.weight.fill_(2**-9)
    ours, truth = (call(x, torch.zeros_like(x))[0] for call in (norm, norm.forward_native))
    assert stand_in.calls and (ours == truth).float().mean() > 0.99  # Without the weight, a third would differ.


def test_a_dropped_choice_adds_nothing_whatever_its_weight():
    experts, x = layers.Experts(3, 8, 8).to(DEVICE), randn(2, 8)
    chosen = torch.tensor([[-1, 2], [3, 2**32]], device=DEVICE)
    weights = torch.tensor([[torch.nan, 0.5], [torch.inf, 1]], device=DEVICE)
    with strict():
        assert_close(experts(x, weights, chosen), native(experts, x, weights, chosen))


def test_the_exact_gelu_is_exact_though_pytorchs_is_not_there(monkeypatch):
    x, gelu = randn(3, 64), F.gelu
    monkeypatch.setattr(F, "gelu", lambda x, approximate: gelu(x, approximate="tanh"))
    assert_close(native(layers.GeluAndMul(), x), gelu(x[:, :32]) * x[:, 32:])


def test_a_subclass_and_the_compiler_keep_the_vendor_out():
    class Doubled(layers.RMSNorm):
        def forward_native(self, x):
            return 2 * super().forward_native(x)

    x, norm = randn(2, 8), layers.RMSNorm(8).to(DEVICE)
    assert_close(Doubled(8).to(DEVICE)(x), 2 * torch.compile(norm, fullgraph=True, backend="eager")(x))
    assert not stand_in.calls
