"""Fused steps give what the modules give."""

import pytest
import torch
from torch import nn

import modelzoo
from benchmarks.shapes import SHAPES
from modelzoo import Engine
from modelzoo.conformance.families import FAMILY_OPTIONS
from modelzoo.layers import LayerNorm, RotaryEmbedding
from modelzoo.platforms import use_platform
from modelzoo.platforms.graphs.cuda import CudaGraphRecorder
from modelzoo.runtime.execution.sampler import Sampler
from modelzoo.runtime.inspection.model_info import ModelInfo
from modelzoo.runtime.requests.options import SamplingParams
from tests.families import tiny_model
from tests.layers.fusion.fusing import assert_same_step, check, obstacles, on_each_kernel_set, run_fused, step
from tests.layers.fusion.fusing import fused as fused
from tests.support import (
    DTYPES,
    ON_GPU,
    assert_follows,
    decode_batch,
    random_prompts,
    token_logprobs,
)

pytestmark = on_each_kernel_set


@pytest.mark.parametrize("family", FAMILY_OPTIONS)
@pytest.mark.parametrize("dtype", DTYPES if ON_GPU else [torch.float32], ids=str)
@pytest.mark.parametrize(("cached_lengths", "pad_to"), [([6], None), ([0, 17, 3], 4)], ids=["one", "several"])
def test_every_family_is_fused_and_agrees_with_its_modules(fused, family, dtype, cached_lengths, pad_to):
    model = tiny_model(family, dtype)
    assert_same_step(model, cached_lengths, pad_to=pad_to)
    assert fused.count("attend") == 2 and "fence" not in fused


@pytest.mark.parametrize("family", FAMILY_OPTIONS)
def test_every_family_has_no_obstacle(family):
    assert not obstacles(tiny_model(family, num_hidden_layers=1))


def test_a_stock_block_is_five_launches(fused):
    step(tiny_model("qwen3", num_hidden_layers=1), [5], fuse=True)
    assert fused == ["matmul", "attend", "matmul", "matmul", "matmul", "matmul"]


@pytest.mark.parametrize("family", ["qwen2_moe", "gemma3_text", "gpt2"])
def test_a_subclass_that_changes_no_arithmetic_costs_nothing(fused, family):
    model = tiny_model(family, num_hidden_layers=1)
    expected, launches = step(model, [5], fuse=True)[0], fused[:]
    for module in model.modules():
        members = {"note": "mine", "describe": lambda self: "mine", "extra_repr": lambda self: "mine"}
        members |= {"reset_parameters": lambda self: None, "__module__": __name__}
        if type(module) is not nn.ModuleList:
            module.__class__ = type("Mine", (type(module),), members)
    fused.clear()
    assert torch.equal(step(model, [5], fuse=True)[0], expected) and fused == launches
    info = ModelInfo(model)
    assert not info.unknown_modules and info.why_python_must_run() is None


@pytest.mark.parametrize(
    "changes",
    [
        {"head_dim": 24, "num_attention_heads": 6, "mlp_bias": True},
        {"num_attention_heads": 24, "num_key_value_heads": 1},
        {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}},
    ],
    ids=str,
)
def test_long_contexts_are_split_and_merged(fused, changes):
    model = tiny_model(num_hidden_layers=1, **changes)
    assert_same_step(model, [64, 65, 700], block_size=3)
    assert fused


@pytest.mark.parametrize("family", FAMILY_OPTIONS)
def test_prefills_and_mixed_steps_are_fused_too(fused, family):
    model, prompts = tiny_model(family, num_hidden_layers=2 if ON_GPU else 1), random_prompts(3, 45)
    engine = Engine(model, max_batch_tokens=40)
    results, (score,) = engine.generate(prompts, max_new_tokens=2), engine.score(prompts[1][:35])
    with use_platform("native"):
        assert_follows(model, prompts, results)
        assert score.logprobs == pytest.approx(token_logprobs(model, prompts[1][:35]), abs=1e-4)
    assert fused


def rope_with(**options):
    return lambda head_dim, base, **given: RotaryEmbedding(head_dim, base, **given, **options)


@pytest.mark.parametrize(
    ("family", "parts"),
    [
        ("qwen3", {"rope": rope_with(interleaved=True)}),
        ("qwen3", {"rope": rope_with(rotary_dim=6)}),
        ("llama", {"rope": rope_with(rotary_dim=10, interleaved=True)}),
        ("qwen2_moe", {"norm": lambda width, **_: LayerNorm(width)}),
        ("llama", {"linear": lambda *args, **options: nn.Linear(*args, **options)}),
    ],
)
def test_built_in_layers_in_other_arrangements(fused, family, parts):
    assert_same_step(tiny_model(family, parts=parts))
    assert fused.count("attend") == 2 and "fence" not in fused


def test_a_block_used_twice_keeps_two_caches(fused):
    model = tiny_model(num_hidden_layers=1)
    model.model.layers.append(model.model.layers[0])
    check(model)
    assert fused


def published(shape):
    changes = {"num_hidden_layers": 2, "vocab_size": 5000, "pad_token_id": None, "initializer_range": 0.03}
    return modelzoo.from_config(SHAPES[shape] | changes, dtype=torch.bfloat16).eval()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", ["Llama-3.2-1B", "Qwen2.5-0.5B", "Qwen3-30B-A3B", "Qwen1.5-MoE-A2.7B", "gemma-2-2b", "gemma-3-1b"]
)
@pytest.mark.parametrize(
    "cached_lengths", [[5000], [100, 300, 0, 1500, 255], list(range(0, 960, 30)), [70] * 128], ids=len
)
def test_published_shapes_in_bf16_are_as_near_the_truth_as_their_modules(fused, shape, cached_lengths):
    model = published(shape)
    ours, modules = (step(model, cached_lengths, fuse=fuse)[0] for fuse in (True, False))
    truth = step(model.float(), cached_lengths, fuse=False)[0]
    # The median passes over the rare row in which rounding picks another expert.
    errors = [(logits - truth).norm(dim=-1).median() for logits in (ours, modules)]
    assert fused and errors[0] <= 1.5 * errors[1] and errors[0] < 0.2 * truth.norm(dim=-1).median()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["Llama-3.2-1B", "Qwen1.5-MoE-A2.7B", "gemma-3-1b", None])
@pytest.mark.parametrize("cached_lengths", [[3000], [700, 9, 1200]], ids=len)
def test_ten_thousand_replays_give_identical_bits(shape, cached_lengths):
    """The tiny model's kernels all fit on the device at once, which gives a race its best chance."""
    model = published(shape) if shape else tiny_model("qwen2_moe", torch.bfloat16)
    batch, sampler = decode_batch(model, cached_lengths), Sampler(model.device, len(cached_lengths))

    def run():
        logits = run_fused(model, batch).logits
        tokens, logprobs = sampler.choose(logits, batch.positions, SamplingParams(1.0, 50, 0.9, 0.0, 1.0))
        return torch.cat((logits.float().flatten(), tokens, logprobs))

    expected = []
    for _ in range(2):
        batch.token_ids.bitwise_xor_(1)
        expected.append(run())
    replay = CudaGraphRecorder(model.device).record(run, refuse_waits=True)
    differences = torch.zeros((), device=model.device)
    for repeat in range(20_000):
        batch.token_ids.bitwise_xor_(1)  # Two steps take turns, so that a stale value is a wrong one.
        differences += (replay() != expected[repeat % 2]).sum()
    assert not differences and not torch.equal(*expected)
