"""Fused steps give what the modules give, and stand aside wherever they might not."""

import contextlib
import functools

import pytest
import torch
from torch import nn

import modelzoo
from benchmarks.shapes import SHAPES
from modelzoo import Engine
from modelzoo.layers import Experts, GeluAndMul, LayerNorm, Linear, MoE, RMSNorm, RotaryEmbedding, SiluAndMul
from modelzoo.models import DecoderBlock, Gemma2Block, LlamaBlock
from modelzoo.platforms import current_platform, use_platform
from modelzoo.runtime import fusion, plans
from modelzoo.runtime.options import Rules
from modelzoo.runtime.sampler import Sampler
from tests.families import FAMILIES, fields_of
from tests.support import (
    DEVICE,
    DTYPES,
    ON_GPU,
    TOLERANCE,
    assert_follows,
    cache_tensors,
    decode_batch,
    native,
    noisy,
    random_prompts,
    token_logprobs,
)


@pytest.fixture(autouse=True, params=["triton"] if ON_GPU else ["triton", "cpu"])
def fused(request, monkeypatch):
    """The index of each block that has run fused."""
    if request.param == "triton":
        request.getfixturevalue("triton_platform")
    indices, run_block = set(), fusion.run_block

    def noting(kernels, block, *args):
        indices.add(block.layer_index)
        return run_block(kernels, block, *args)

    monkeypatch.setattr(fusion, "run_block", noting)
    with torch.no_grad():
        yield indices


def tiny_model(family="llama", dtype=torch.float32, parts=None, **changes):
    return noisy(modelzoo.from_config(fields_of(family, **changes), dtype=dtype, parts=parts)).eval()


def step(model, cached_lengths, *, fuse, pad_to=None, block_size=16):
    """The logits and the cache after one decode step, fused or on the reference path."""
    torch.manual_seed(1)
    batch = decode_batch(model, cached_lengths, pad_to, block_size)
    if fuse:
        batch.plans = fusion.plans_for(model, current_platform().fused_kernels())
    logits = (model if fuse else functools.partial(native, model))(batch.token_ids, batch=batch).logits
    assert logits.isfinite().all() and not batch.counters.any()
    return [logits[: len(cached_lengths)], *cache_tensors(model, batch)]


def assert_same_step(model, cached_lengths=(5,), **layout):
    results = (step(model, cached_lengths, fuse=fuse, **layout) for fuse in (True, False))
    for actual, expected in zip(*results, strict=True):
        assert torch.equal(actual.isnan(), expected.isnan())
        actual, expected = actual.float().nan_to_num(), expected.float().nan_to_num()
        assert (actual - expected).norm() <= 3 * TOLERANCE[model.dtype] * expected.norm()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", DTYPES if ON_GPU else [torch.float32], ids=str)
@pytest.mark.parametrize(("cached_lengths", "pad_to"), [([6], None), ([0, 17, 3], 4)], ids=["one", "several"])
def test_every_family_is_fused_and_agrees_with_its_modules(fused, family, dtype, cached_lengths, pad_to):
    model = tiny_model(family, dtype)
    assert not any(plan.obstacle() for plan in fusion.plans_for(model, current_platform().fused_kernels()).values())
    assert_same_step(model, cached_lengths, pad_to=pad_to)
    assert fused == {0, 1}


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


@pytest.mark.parametrize("family", FAMILIES)
def test_prefills_and_mixed_steps_are_fused_too(fused, family):
    model, prompts = tiny_model(family, num_hidden_layers=2 if ON_GPU else 1), random_prompts(3, 45)
    engine = Engine(model, max_batch_tokens=40)
    results, (score,) = engine.generate(prompts, max_new_tokens=2), engine.score(prompts[1][:35])
    with use_platform("native"):
        assert_follows(model, prompts, results)
        assert score.logprobs == pytest.approx(token_logprobs(model, prompts[1][:35]), abs=1e-4)
    assert fused


def test_a_step_that_needs_a_gradient_runs_as_modules(fused):
    model, gradients = tiny_model(num_hidden_layers=1), []
    for fuse in (True, False):
        with torch.enable_grad():
            logits = step(model, [5], fuse=fuse)[0]
            gradients.append(torch.autograd.grad(logits.square().sum(), model.model.layers[0].mlp.down_proj.weight))
    assert not fused
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_hook_keeps_what_it_saw_of_a_fused_blocks_input(fused):
    model, seen = tiny_model(num_hidden_layers=1), []
    model.model.embed_tokens.register_forward_hook(lambda _, args, out: seen.extend((out, out.clone())))
    Engine(model).generate([1] * 40, max_new_tokens=1)
    assert fused and torch.equal(*seen)


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen2_moe"])
def test_the_last_block_finishes_only_the_rows_that_the_head_reads(monkeypatch, family):
    model, prompts, rows, finish = tiny_model(family), [[1, 2, 3], [4] * 6], [], plans._after_attention
    monkeypatch.setattr(plans, "_after_attention", lambda *args: rows.append(len(args[2])) or finish(*args))
    results = Engine(model).generate(prompts, max_new_tokens=1)
    assert rows == [9, 2]
    with use_platform("native"):
        assert_follows(model, prompts, results)


@pytest.mark.parametrize("watcher", ["hook", "global hook", "subclass", "wrapper"])
def test_whoever_can_see_the_last_hidden_state_sees_every_row_finished(watcher):
    model, seen, prompt = tiny_model(), [], [5, 3, 8, 1]
    expected = native(model, torch.tensor([prompt], device=DEVICE), output_hidden_states=True).hidden_states[-1][0]

    def note(module, args, out):
        seen.extend([out] if module is model.model.norm else [])

    class Watching(RMSNorm):
        def forward(self, x):
            note(self, (x,), out := super().forward(x))
            return out

    class Wrapper(nn.Sequential):
        def forward(self, input_ids, batch):
            out = self[0](input_ids, batch=batch, output_hidden_states=True)
            seen.append(out.hidden_states[-1])
            return out

    with contextlib.ExitStack() as stack:
        if watcher == "hook":
            model.model.norm.register_forward_hook(note)
        elif watcher == "global hook":
            stack.enter_context(nn.modules.module.register_module_forward_hook(note))
        elif watcher == "subclass":
            model.model.norm.__class__ = Watching
        Engine(Wrapper(model) if watcher == "wrapper" else model).generate(prompt, max_new_tokens=1)
    torch.testing.assert_close(seen, [expected], atol=1e-4, rtol=1e-4)


def test_a_last_block_that_also_comes_earlier_finishes_every_row():
    model, prompts = tiny_model(), [[1, 2, 3, 4]]
    model.model.layers.insert(0, model.model.layers[-1])
    results = Engine(model).generate(prompts, max_new_tokens=1)
    with use_platform("native"):
        assert_follows(model, prompts, results)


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
    assert fused == {0, 1}


def test_a_block_used_twice_keeps_two_caches(fused):
    model = tiny_model(num_hidden_layers=1)
    model.model.layers.append(model.model.layers[0])
    check(model)
    assert fused


def check(model, engine=None, count=4):
    results = (engine or Engine(model)).generate([[1, 2]], max_new_tokens=count)
    with use_platform("native"):
        assert_follows(model, [[1, 2]], results)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


class Negated(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        return -result if function is nn.functional.linear else result

    def detach(self):
        return super().detach().as_subclass(Negated)


class Shifted(RMSNorm):
    shift = 1.0

    def forward_native(self, x):
        return super().forward_native(x) + self.shift


class Skipping(LlamaBlock):
    def forward(self, hidden, rotation, batch=None):
        return hidden + self.self_attn(hidden, rotation, batch)


def replace_activation(block):
    del block.mlp.act_fn
    block.mlp.act_fn = functools.partial(GeluAndMul.forward_native, GeluAndMul())


def make_bare_and_strided(block):
    weight = block.self_attn.o_proj.weight.data
    del block.self_attn.o_proj.weight
    block.self_attn.o_proj.weight = weight.T.contiguous().T


CHANGES = {
    "o_proj.weight is not a plain": make_bare_and_strided,
    "model.layers.1 has a hook": lambda block: block.register_forward_hook(lambda _, args, out: out + 1),
    "cache_write has a hook": lambda block: block.self_attn.attn.cache_write.register_forward_pre_hook(
        lambda _, args: (-args[0], *args[1:])
    ),
    "has a patched forward": lambda block: setattr(block.mlp, "forward", torch.sin),
    "has a patched forward_native": lambda block: setattr(block.input_layernorm, "forward_native", torch.sin),
    "has a patched act_fn": replace_activation,
    "is of class Shifted": lambda block: setattr(block.input_layernorm, "__class__", Shifted),
    "is of class Skipping": lambda block: setattr(block, "__class__", Skipping),
    "mlp is of class Identity": lambda block: setattr(block, "mlp", nn.Identity()),
    "is of class ParametrizedLinear": lambda block: nn.utils.parametrize.register_parametrization(
        block.mlp.down_proj, "weight", Doubled()
    ),
    "weight is not a plain": lambda block: setattr(
        block.mlp.down_proj, "weight", nn.Parameter(block.mlp.down_proj.weight.data.as_subclass(Negated))
    ),
    "weight is not a plain, dense": lambda block: setattr(
        block.mlp.down_proj.weight, "data", block.mlp.down_proj.weight.T.contiguous().T
    ),
    "sets variance_size_override": lambda block: setattr(block.input_layernorm, "variance_size_override", 5),
    "has no weight per feature": lambda block: setattr(block.input_layernorm, "weight", None),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_changed_block_alone_runs_as_modules(fused, reason):
    model = tiny_model()
    CHANGES[reason](model.model.layers[1])
    assert_same_step(model)
    assert fused == {0}
    lines = str(modelzoo.explain(model)).splitlines()
    assert "In the engine, model.layers.0: fused" in lines
    assert any(line.startswith("In the engine, model.layers.1: not fused") and reason in line for line in lines)


@pytest.mark.parametrize(
    ("family", "patch"),
    [
        ("llama", (Linear, "forward_native", lambda self, x: -nn.functional.linear(x, self.weight))),
        ("llama", (SiluAndMul, "forward", staticmethod(functools.partial(torch.narrow, dim=-1, start=0, length=72)))),
        ("gemma2", (Gemma2Block, "forward", DecoderBlock.forward)),
        ("mixtral", (MoE, "route", lambda self, logits: self.router(-logits))),
    ],
)
def test_a_patched_class_is_not_fused(fused, monkeypatch, family, patch):
    model = tiny_model(family, num_hidden_layers=1)
    monkeypatch.setattr(*patch)
    assert_same_step(model)
    assert not fused


@pytest.mark.parametrize("name", ["model.rotary_emb", "lm_head", "logits_processor", "model.norm"])
def test_hooks_outside_the_blocks_are_honoured(fused, name):
    model = tiny_model(num_hidden_layers=1)
    model.get_submodule(name).register_forward_hook(lambda _, args, out: args[:2] if isinstance(out, tuple) else -out)
    assert_same_step(model)
    assert bool(fused) == (name != "model.rotary_emb")


def test_a_hook_on_one_block_is_called_for_every_token(fused):
    model, rows = tiny_model(), []
    model.model.layers[0].register_forward_hook(lambda _, args, out: rows.append(len(out)))
    Engine(model).generate([1, 2], max_new_tokens=5)
    assert rows == [2, 1, 1, 1, 1] and fused == {1}


def test_a_hook_that_comes_and_goes_within_a_call_is_honoured():
    model, steps = tiny_model(num_hidden_layers=1), []

    def hook_odd_steps(_, args):
        steps.append(model.model.layers[0].mlp.register_forward_hook(lambda _, args, out: out * 0))
        if len(steps) % 2 == 0:
            for handle in steps:
                handle.remove()

    model.register_forward_pre_hook(hook_odd_steps)
    (actual,) = Engine(model).generate([1, 2], max_new_tokens=4)
    with use_platform("native"):
        (expected,) = Engine(model).generate([1, 2], max_new_tokens=4)
    assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def test_an_engine_follows_changes_between_calls(fused):
    model = tiny_model(num_hidden_layers=1)
    engine, block = Engine(model), model.model.layers[0]
    check(model, engine)
    block.mlp.down_proj.weight.mul_(-1)
    block.self_attn.attn.scale = 2.0
    check(model, engine)
    block.input_layernorm.__class__ = Shifted
    check(model, engine)
    block.input_layernorm.shift = -2.0
    check(model, engine)


@pytest.mark.parametrize(
    ("family", "spoil", "message"),
    [
        ("qwen3", lambda block: setattr(block.self_attn, "k_norm", RMSNorm(8)), "width 8"),
        ("mixtral", lambda block: setattr(block.mlp.router, "top_k", 6), "at least 6 experts"),
        ("mixtral", lambda block: setattr(block.mlp, "experts", Experts(5, 40, 8)), "Experts take"),
        ("llama", lambda block: setattr(block.mlp, "gate_up_proj", Linear(48, 145)), "even"),
    ],
)
def test_modules_that_do_not_fit_together_are_an_error_with_no_prefill_to_find_it(family, spoil, message):
    model = tiny_model(family, num_hidden_layers=1)
    spoil(model.model.layers[0])
    with pytest.raises(ValueError, match=message):
        Engine(model.to(DEVICE)).generate([1], max_new_tokens=1)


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
    batch.plans = fusion.plans_for(model, current_platform().fused_kernels())

    def run():
        logits = model(batch.token_ids, batch=batch).logits
        tokens, logprobs = sampler.choose(logits, batch.positions, Rules(1.0, 50, 0.9, 0.0, 1.0))
        return torch.cat((logits.float().flatten(), tokens, logprobs))

    expected = []
    for _ in range(2):
        batch.token_ids.bitwise_xor_(1)
        expected.append(run())
    replay = current_platform().graph_recorder(model.device).record(run, refuse_waits=True)
    differences = torch.zeros((), device=model.device)
    for repeat in range(20_000):
        batch.token_ids.bitwise_xor_(1)  # Two steps take turns, so that a stale value is a wrong one.
        differences += (replay() != expected[repeat % 2]).sum()
    assert not differences and not torch.equal(*expected)
