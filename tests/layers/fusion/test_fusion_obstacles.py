"""Fused steps, and their shortcuts, stand aside wherever someone could tell the difference."""

import contextlib
import functools

import pytest
import torch
from torch import nn

from modelzoo import Engine
from modelzoo.layers import Experts, GatedMLP, GeluAndMul, Linear, MoE, RMSNorm, SiluAndMul
from modelzoo.layers.dispatch.stock import is_patched
from modelzoo.layers.fusion import seams
from modelzoo.models import DecoderBlock, Gemma2Block, LlamaBlock, SelfAttention
from modelzoo.platforms import use_platform
from tests.families import tiny_model
from tests.layers.fusion.fusing import assert_same_step, check, obstacles, on_each_kernel_set, step
from tests.layers.fusion.fusing import fused as fused
from tests.support import (
    DEVICE,
    assert_follows,
    native,
)


@on_each_kernel_set
def test_a_step_that_needs_a_gradient_runs_as_modules(fused):
    model, gradients = tiny_model(num_hidden_layers=1), []
    for fuse in (True, False):
        with torch.enable_grad():
            logits = step(model, [5], fuse=fuse)[0]
            gradients.append(torch.autograd.grad(logits.square().sum(), model.model.layers[0].mlp.down_proj.weight))
    assert not fused
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@on_each_kernel_set
def test_a_hook_keeps_what_it_saw_of_a_fused_blocks_input(fused):
    model, seen = tiny_model(num_hidden_layers=1), []
    model.model.embed_tokens.register_forward_hook(lambda _, args, out: seen.extend((out, out.clone())))
    Engine(model).generate([1] * 40, max_new_tokens=1)
    assert fused and torch.equal(*seen)


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen2_moe"])
@on_each_kernel_set
def test_the_last_block_finishes_only_the_rows_that_the_head_reads(monkeypatch, family):
    model, prompts, rows, finish = tiny_model(family), [[1, 2, 3], [4] * 6], [], seams._matmul
    monkeypatch.setattr(seams, "_matmul", lambda *args: rows.append(len(args[3])) or finish(*args))
    results = Engine(model).generate(prompts, max_new_tokens=1)
    assert rows[:5] == [9] * 5 and set(rows[5:]) == {2}  # A dense block, and the next one's first projection.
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


def hook(name):
    return lambda block: block.get_submodule(name).register_forward_hook(lambda _, args, out: out * 0.5 + 0.1)


def assign(name, attribute, value):
    return lambda block: setattr(block.get_submodule(name), attribute, value)


def replace_weight(change):
    return lambda block: setattr(block.mlp.down_proj, "weight", nn.Parameter(change(block.mlp.down_proj.weight.data)))


class Routing(MoE):
    def route(self, logits):
        return super().route(-logits)


class Gating(SelfAttention):
    def attend(self, packed, rotation, batch):
        return super().attend(packed, rotation, batch).tanh()


#: The family, the change to its second block, the seams that it costs, and the reason that `explain` gives.
CHANGES = [
    ("llama", make_bare_and_strided, ["self_attn.o_proj"], "weight that is not a dense tensor"),
    ("llama", hook(""), [], ""),
    ("llama", hook("mlp"), ["mlp"], "it has a hook"),
    ("llama", hook("self_attn.qkv_proj"), ["self_attn.qkv_proj"], "it has a hook"),
    ("llama", hook("self_attn.attn"), ["self_attn.attn"], "it has a hook"),
    ("llama", hook("mlp.act_fn"), ["mlp.gate_up_proj"], "act_fn has a hook"),
    ("qwen3", hook("self_attn.k_norm"), ["self_attn.attn"], "k_norm has a hook"),
    ("gemma2", hook("post_feedforward_layernorm"), ["post_feedforward_layernorm"], "it has a hook"),
    ("qwen2_moe", hook("mlp.gate"), ["mlp.gate"], "it has a hook"),
    ("qwen2_moe", hook("mlp.experts"), ["mlp.experts"], "it has a hook"),
    ("qwen2_moe", hook("mlp.shared_expert"), ["mlp.shared_expert"], "it has a hook"),
    ("qwen2_moe", hook("mlp.shared_expert.down_proj"), ["mlp.shared_expert.down_proj"], "it has a hook"),
    ("qwen2_moe", assign("mlp", "__class__", Routing), [], ""),
    ("llama", assign("self_attn", "__class__", Gating), [], ""),
    (
        "llama",
        lambda block: block.self_attn.attn.cache_write.register_forward_pre_hook(lambda _, a: (-a[0], *a[1:])),
        ["self_attn.attn"],
        "cache_write has a hook",
    ),
    ("llama", assign("mlp", "forward", torch.sin), ["mlp", "mlp.gate_up_proj", "mlp.down_proj"], "has its own forward"),
    ("llama", assign("input_layernorm", "forward_native", torch.sin), ["self_attn"], "has its own forward_native"),
    ("llama", replace_activation, ["mlp.gate_up_proj"], "is not one of the model's modules"),
    ("llama", assign("input_layernorm", "__class__", Shifted), ["self_attn"], "Shifted, with its own forward_native"),
    ("llama", assign("", "mlp", nn.Identity()), ["mlp"], "it is of class Identity"),
    (
        "llama",
        lambda block: nn.utils.parametrize.register_parametrization(block.mlp.down_proj, "weight", Doubled()),
        ["mlp.down_proj"],
        "ParametrizedLinear, with its own",
    ),
    ("llama", replace_weight(lambda weight: weight.as_subclass(Negated)), ["mlp.down_proj"], "weight of class Negated"),
    ("llama", replace_weight(lambda weight: weight.T.contiguous().T), ["mlp.down_proj"], "not a dense tensor"),
    ("llama", assign("input_layernorm", "variance_size_override", 5), ["self_attn"], "sets var_hidden_size"),
    ("llama", assign("input_layernorm", "weight", None), ["self_attn"], "has no weight per feature"),
]


@pytest.mark.parametrize(("family", "change", "lost", "reason"), CHANGES)
def test_a_change_costs_only_the_seams_that_touch_it(family, change, lost, reason):
    model = tiny_model(family)
    change(model.model.layers[1])
    assert_same_step(model)
    found = obstacles(model)
    assert list(found) == [f"model.layers.1.{name}" for name in lost] and reason in next(iter(found.values()), "")


@on_each_kernel_set
def test_a_hand_written_block_keeps_the_fusion_inside_its_branches(fused):
    model = tiny_model(num_hidden_layers=1)
    model.model.layers[0].__class__ = Skipping
    assert_same_step(model)
    assert fused == ["fence", "matmul", "attend", "matmul", "fence", "matmul"]


@pytest.mark.parametrize(
    ("family", "patch"),
    [
        ("llama", (Linear, "forward_native", lambda self, x: -nn.functional.linear(x, self.weight))),
        ("llama", (SiluAndMul, "forward", staticmethod(functools.partial(torch.narrow, dim=-1, start=0, length=72)))),
        ("gemma2", (Gemma2Block, "forward", DecoderBlock.forward)),
        ("mixtral", (MoE, "route", lambda self, logits: self.router(-logits))),
    ],
)
def test_a_patched_class_runs_as_it_is_now(fused, monkeypatch, family, patch):
    model = tiny_model(family, num_hidden_layers=1)
    before = step(model, [5], fuse=True)[0]
    monkeypatch.setattr(*patch)
    assert_same_step(model)
    assert not torch.allclose(step(model, [5], fuse=True)[0], before)


@pytest.mark.parametrize("cls", [LlamaBlock, RMSNorm, Gemma2Block], ids=lambda cls: cls.__name__)
def test_a_patch_that_is_undone_by_hand_leaves_the_class_stock(cls, monkeypatch):
    monkeypatch.setattr(cls, "forward", cls.forward)  # The first two only inherit theirs.
    assert not is_patched(cls)


def test_an_activation_written_as_a_method_leaves_the_other_seams_fused():
    class Squared(GatedMLP):
        def act_fn(self, x):
            return x[..., : x.shape[-1] // 2].square()

    model = tiny_model(num_hidden_layers=1)
    model.model.layers[0].mlp.__class__ = Squared
    assert_same_step(model)
    assert list(obstacles(model)) == ["model.layers.0.mlp.gate_up_proj"]


def test_an_override_that_nothing_would_call_is_refused():
    with pytest.raises(TypeError, match="Override attend"):
        type("Mine", (SelfAttention,), {"prepare_heads": lambda self, packed: packed})


@pytest.mark.parametrize("name", ["model.rotary_emb", "lm_head", "logits_processor", "model.norm"])
def test_hooks_outside_the_blocks_are_honoured(fused, name):
    model = tiny_model(num_hidden_layers=1)
    model.get_submodule(name).register_forward_hook(lambda _, args, out: args[:2] if isinstance(out, tuple) else -out)
    assert_same_step(model)
    assert "attend" in fused


def test_a_hook_on_one_block_is_called_for_every_token(fused):
    model, rows = tiny_model(), []
    model.model.layers[0].register_forward_hook(lambda _, args, out: rows.append(len(out)))
    Engine(model).generate([1, 2], max_new_tokens=5)
    assert rows == [2, 1, 1, 1, 1] and "attend" in fused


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
@on_each_kernel_set
def test_modules_that_do_not_fit_together_are_an_error_with_no_prefill_to_find_it(family, spoil, message):
    model = tiny_model(family, num_hidden_layers=1)
    spoil(model.model.layers[0])
    with pytest.raises(ValueError, match=message):
        Engine(model.to(DEVICE)).generate([1], max_new_tokens=1)
