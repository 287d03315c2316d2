"""Fused steps, and their shortcuts, stand aside wherever someone could tell the difference."""

import contextlib
import functools

import pytest
import torch
from torch import nn

import modelzoo
from modelzoo import Engine
from modelzoo.layers import Experts, GeluAndMul, Linear, MoE, RMSNorm, SiluAndMul
from modelzoo.models import DecoderBlock, Gemma2Block, LlamaBlock
from modelzoo.platforms import use_platform
from modelzoo.runtime import plans
from tests.families import tiny_model
from tests.runtime.fusing import assert_same_step, check, step
from tests.runtime.fusing import fused as fused
from tests.support import (
    DEVICE,
    assert_follows,
    native,
)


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
