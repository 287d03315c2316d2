"""User code that a packed step would falsify is refused by name. Other code runs, and never notices the probe."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from modelzoo import Engine
from modelzoo.layers import Attention, GatedMLP, Linear, MoE, RMSNorm, RotaryEmbedding, TokenAttention
from modelzoo.models import LlamaBlock
from tests.families import tiny_model
from tests.support import DEVICE, assert_follows, noisy, random_prompts, token_logprobs

CALLS = {
    "generate": lambda engine: engine.generate([1, 2, 3], max_new_tokens=2),
    "score": lambda engine: engine.score([1, 2, 3]),
    "stream": lambda engine: list(engine.stream([1, 2, 3], max_new_tokens=2)),
}


def mlp_after(function):
    class Mixing(GatedMLP):
        def forward(self, x):
            return super().forward(function(x))

    return Mixing


def shifted(x):
    return x + F.pad(x, (0, 0, 1, -1))


MIXERS = {
    "shift": shifted,
    "faint shift": lambda x: x + 0.1 * F.pad(x, (0, 0, 1, -1)),
    "running mean": lambda x: x.cumsum(-2) / torch.arange(1, x.shape[-2] + 1).to(x)[:, None],
    "the next token": lambda x: x + x.roll(-1, -2),
    "dimension 1": lambda x: x + x.roll(1, 1),
    "a scale for all": lambda x: x / x.square().sum().sqrt(),
    "arange": lambda x: x + torch.arange(x.shape[-2]).to(x)[:, None].sin(),
    "noise too": lambda x: shifted(x) + 0.01 * torch.randn_like(x),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mixer", MIXERS)
def test_a_part_in_which_tokens_meet_is_named(mixer, dtype):
    engine = Engine(tiny_model(dtype=dtype, parts={"model.layers.1.mlp": mlp_after(MIXERS[mixer])}))
    for call in CALLS.values():
        with pytest.raises(ValueError, match=r"^model\.layers\.1\.mlp \(Mixing\).*batch\.positions"):
            call(engine)


class PlainAttention(nn.Module):
    def forward(self, q, k, v, batch=None):
        heads_first = (x.transpose(-2, -3) for x in (q, k, v))
        return F.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(-2, -3)


class Own(nn.Module):
    def __init__(self, positions="batch", second=None):
        super().__init__()
        self.positions = positions
        self.embedding, self.table, self.rope = nn.Embedding(101, 32), nn.Embedding(64, 32), RotaryEmbedding(16)
        self.qkv, self.head = Linear(32, 96), Linear(32, 101)
        self.layers = nn.ModuleList([Attention(2, 2, 16), second or Attention(2, 2, 16)])

    def forward(self, ids, batch=None):
        counted = torch.arange(ids.shape[-1], device=ids.device)
        right = counted if batch is None else batch.positions
        x = self.embedding(ids) + self.table(counted if self.positions == "table" else right)
        for attention in self.layers:
            q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).unbind(-3)
            q, k = self.rope(q, k, *self.rope.cos_sin(counted if self.positions == "rope" else right))
            x = x + attention(q, k, v, batch).flatten(-2)
        return self.head(x)


class NeedsABatch(Own):
    def forward(self, ids, batch):
        return super().forward(ids, batch)


@pytest.mark.parametrize("cls", [Own, NeedsABatch])
def test_ones_own_module(cls):
    for model, name in (
        (cls("table"), "The model"),
        (cls("rope"), "The model"),
        (cls(second=PlainAttention()), r"layers\.1 \(PlainAttention\)"),
    ):
        with pytest.raises(ValueError, match=f"^{name}"):
            CALLS["generate"](Engine(model.to(DEVICE)))
    assert len(CALLS["generate"](Engine(cls().to(DEVICE)))[0].token_ids) == 2


class CountsItsOwnPositions(RotaryEmbedding):
    def cos_sin(self, positions, lengths=None):
        return super().cos_sin(torch.arange(positions.shape[-1], device=positions.device).expand_as(positions))


class RemembersTheLastToken(GatedMLP):
    last = 0

    def forward(self, x):
        previous, self.last = self.last, x[..., -1:, :].flatten()[-x.shape[-1] :]
        return super().forward(x + previous)


def test_other_ways_to_get_it_wrong():
    models = [tiny_model(parts={"rope": CountsItsOwnPositions}), tiny_model(parts={"mlp": RemembersTheLastToken})]
    models += [tiny_model(), tiny_model(), tiny_model()]
    models[2].model.norm = nn.Sequential(models[2].model.norm, nn.Softmax(dim=1))
    models[3].model.norm.forward = shifted
    models[4].model.norm = type("Mine", (nn.Softmax,), {})(dim=1)
    for model, name in zip(models, ("rotary_emb", "layers.0.mlp", "norm.1", "norm", "norm"), strict=True):
        with pytest.raises(ValueError, match=f"^model.{name} "):
            CALLS["score"](Engine(model))


class GatedShift(GatedMLP):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return super().forward(x + self.gate * F.pad(x, (0, 0, 1, -1)))


def test_it_is_probed_again_after_each_change_and_only_then(monkeypatch):
    model, passes = tiny_model(parts={"model.layers.0.mlp": GatedShift}), []
    gate, engine = model.model.layers[0].mlp.gate, Engine(model)
    gate.data.zero_()
    engine.score([1, 2])
    monkeypatch.setattr(F, "pad", lambda *args, pad=F.pad: passes.append(1) or pad(*args))
    engine.score([1, 2])
    passes.clear()
    engine.score([1, 2])
    assert len(passes) == 1
    gate.data.fill_(1)  # As a fused optimiser would.
    with pytest.raises(ValueError, match="GatedShift"):
        engine.score([1, 2])
    gate.data.zero_()
    assert engine.score([1, 2])[0].logprobs == pytest.approx(token_logprobs(model, [1, 2]), abs=1e-4)


def test_a_part_that_is_swapped_in_during_a_stream():
    model = tiny_model()
    stream = Engine(model).stream([1, 2, 3], max_new_tokens=5)
    next(stream)
    model.model.layers[0].mlp.__class__ = mlp_after(shifted)
    with pytest.raises(ValueError, match="Mixing"):
        next(stream)


class Doubled(nn.Module):
    def forward(self, x):
        x *= 2


class WorksInPlace(RMSNorm):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.twice = Doubled()

    def forward(self, x):
        self.twice(normed := super().forward(x))
        return normed


class Fades(RMSNorm):
    calls = 0

    def forward_native(self, x):
        self.calls += 1
        return super().forward_native(x) * (1 + 1 / self.calls)


def test_a_schedule_by_the_count_of_calls_runs():
    model = tiny_model(parts={"model.norm": Fades})
    Engine(model).generate([1, 2], max_new_tokens=3)
    assert model.model.norm.calls == 3


class OwnExperts(MoE):
    def forward_native(self, hidden):
        tokens = hidden.reshape(-1, hidden.shape[-1])
        weights, chosen = F.linear(tokens, self.gate.weight).softmax(-1).topk(2)
        return self.experts(tokens, weights, chosen).view_as(hidden)


class ByPosition(LlamaBlock):
    def forward(self, hidden, rotation, batch=None):
        return super().forward(hidden, rotation, batch) + rotation.positions[..., None].sin().to(hidden)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "parts"),
    [
        ("llama", {"norm": WorksInPlace}),
        ("llama", {"block": ByPosition}),
        ("mixtral", {"moe": OwnExperts}),
        ("gemma2", {"attention": type("Mine", (Attention,), {})}),
        ("qwen3", {"attention": type("Mine", (TokenAttention,), {})}),
    ],
)
def test_code_that_keeps_tokens_apart_runs(family, parts, dtype):
    model, prompts = tiny_model(family, dtype, parts), random_prompts(5, 9)
    results = Engine(model).generate(prompts, max_new_tokens=3)
    assert [len(result.token_ids) for result in results] == [3, 3]
    if dtype == torch.float32:
        assert_follows(model, prompts, results)


OWN_GENERATOR = np.random.default_rng(0)
NOISES = {
    "randn_like": lambda x: x + torch.randn_like(x),
    "faint": lambda x: x + 1e-3 * torch.randn_like(x),
    "dropout": lambda x: F.dropout(x, 0.3),
    "a token now and then": lambda x: x * (torch.rand_like(x[..., :1]) > 0.1),
    "numpy": lambda x: x + torch.from_numpy(np.random.randn(*x.shape)).to(x),
    "its own generator": lambda x: x + torch.from_numpy(OWN_GENERATOR.normal(size=x.shape)).to(x),
    "unseeded": lambda x: x + torch.from_numpy(np.random.default_rng().normal(size=x.shape)).to(x),
}


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("noise", NOISES)
def test_noise_is_each_requests_own(noise, keep):
    engine = Engine(tiny_model(parts={"mlp": mlp_after(NOISES[noise])}), keep_prefix_cache=keep)
    (prompt,) = random_prompts(40)
    scores = [*engine.score([prompt] * 4, [[5]] * 4), *engine.score(prompt, [5])]
    assert len({score.total for score in scores}) == 5


LOG, TOTAL = [], 0


def count(rows):
    global TOTAL
    TOTAL += rows
    LOG.append(rows)


class KeepsTrack(RMSNorm):
    instances_calls = 0

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.seen, self.generator = [], torch.Generator().manual_seed(0)
        self.register_buffer("rows", torch.zeros(()))

    def forward_native(self, x):
        type(self).instances_calls += 1
        self.seen.append(
            (random.random(), np.random.rand(), torch.rand(1).item(), torch.rand(1, device=x.device).item())
        )
        self.own_draw = torch.rand(1, generator=self.generator).item()
        self.rows += len(x)
        count(len(x))
        return super().forward_native(x)


def test_the_probe_reaches_no_hook_or_mode_and_leaves_no_trace(monkeypatch):
    model, calls = tiny_model(parts={"model.norm": KeepsTrack}), []
    norm, total = model.model.norm, TOTAL
    monkeypatch.setattr(KeepsTrack, "instances_calls", 0)
    norm.rows.zero_()
    LOG.clear()

    class Noting(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.extend(["mode"] * (function is F.embedding))
            return function(*args, **kwargs or {})

    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    seed()
    expected = (random.random(), np.random.rand(), torch.rand(1).item(), torch.rand(1, device=DEVICE).item())
    seed()
    with (
        norm.register_forward_hook(lambda *_: calls.append("hook")),
        nn.modules.module.register_module_forward_pre_hook(lambda m, _: calls.extend(["global"] * (m is norm))),
        Noting(),
    ):
        Engine(model).generate([1, 2, 3], max_new_tokens=1)
    assert calls == ["mode", "global", "hook"] and norm.seen == [expected]
    assert (norm.rows.item(), KeepsTrack.instances_calls, LOG, TOTAL - total) == (3, 1, [3], 3)
    assert norm.own_draw == torch.rand(1, generator=torch.Generator().manual_seed(0)).item()


def test_code_with_state_sees_every_requests_tokens():
    model = noisy(tiny_model(parts={"model.norm": KeepsTrack}))
    Engine(model).generate([1] * 40, n=3, max_new_tokens=1)
    assert model.model.norm.rows == 120
