"""Hooks and impure code run at every step, on real rows alone, while the rest of the model is replayed."""

import io
import logging
import random
import sys
import time
import weakref
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import modelzoo
from modelzoo import Engine
from modelzoo.layers import Attention, GatedMLP, RMSNorm, Rotation
from modelzoo.models import LlamaBlock
from modelzoo.models.decoder import Decoder
from modelzoo.platforms import use_platform
from tests.families import tiny_model
from tests.support import DEVICE, assert_follows, random_prompts

LOG = []
logger = logging.getLogger(__name__)


def assert_same(results, expected):
    for ours, theirs in zip(results, expected, strict=True):
        assert ours.token_ids == theirs.token_ids and ours.logprobs == pytest.approx(theirs.logprobs, abs=3e-4)


def assert_as_native(engine, prompts, start=lambda: None, **options):
    """`start` puts the user's code back. Returns what that code wrote to `LOG`, which must be the same both ways."""
    options, runs = {"max_new_tokens": 8} | options, []
    for platform in (None, "native"):
        start(), LOG.clear()
        with use_platform(platform or modelzoo.platforms.current_platform()):
            runs.append(((Engine(engine.model) if platform else engine).generate(prompts, **options), LOG[:]))
    (ours, our_log), (theirs, their_log) = runs
    assert_same(ours, theirs)
    torch.testing.assert_close(our_log, their_log, atol=1e-3, rtol=1e-3)
    return our_log


def record_and_steer(_, args, out):
    LOG.extend((args[0], out))
    return out + 0.1 if out.is_floating_point() else None


PLACES = ["model.embed_tokens", "model.layers.1", "model.layers.1.mlp", "model.layers.1.self_attn.o_proj", "model.norm"]


@pytest.mark.parametrize("place", PLACES)
def test_a_hook_keeps_each_steps_own_rows(recorded, place):
    model = tiny_model(num_hidden_layers=3)
    model.get_submodule(place).register_forward_hook(lambda _, args, out: LOG.append(out) or out + 0.1)
    log = assert_as_native(Engine(model), random_prompts(4, 2, 3), max_new_tokens=[9, 9, 7])
    assert [len(each) for each in log] == [9, *[3] * 6, 2, 2]
    assert recorded and min(recorded) > 1
    assert "Decode graphs: in pieces, because" in str(modelzoo.explain(model))


def test_a_hook_on_every_block_of_every_family(recorded, family):
    model = tiny_model(family)
    for block in model.model.layers:
        block.register_forward_hook(record_and_steer)
    assert_as_native(Engine(model), random_prompts(4, 2, 3), max_new_tokens=5, ignore_eos=True)
    assert recorded == [3] * len(model.model.layers)


def test_pieces_outlast_calls_and_their_hooks(recorded):
    engine, prompts = Engine(tiny_model(num_hidden_layers=3)), random_prompts(3)
    for strength in (1, 2, 3):
        with engine.model.model.layers[1].register_forward_hook(lambda _, args, out, by=strength: out + by):
            assert_follows(engine.model, prompts, engine.generate(prompts, max_new_tokens=5, ignore_eos=True))
    assert recorded == [11] * 3


def test_a_hook_sees_the_batch_without_padding(recorded):
    def hook(_, args, out):
        _, rotation, batch = args
        LOG.extend((batch.positions.clone(), batch.cached_lengths.clone(), rotation.cos, batch.sequences[-1].length))

    model = tiny_model()
    model.model.layers[1].register_forward_hook(hook)
    assert_as_native(Engine(model), random_prompts(4, 2, 3))


def set_epsilon(block):
    block.input_layernorm.variance_epsilon += 1


#: What a hook on the middle block does once its pieces are being replayed.
SURPRISES = {
    "sets a later module": lambda blocks, args, out: set_epsilon(blocks[2]),
    "sets an earlier module": lambda blocks, args, out: set_epsilon(blocks[0]),
    "sets its own module": lambda blocks, args, out: set_epsilon(blocks[1]),
    "adds a hook": lambda blocks, args, out: blocks[2].mlp.register_forward_hook(record_and_steer) and None,
    "removes itself": lambda blocks, args, out: blocks[1]._forward_hooks.clear() or -out,
    "swaps a module": lambda blocks, args, out: setattr(blocks[2], "mlp", nn.Identity()),
    "edits a weight": lambda blocks, args, out: blocks[2].mlp.down_proj.weight.data.neg_().any() and None,
    "edits the angles": lambda blocks, args, out: args[1].cos.neg_().any() and None,
    "returns a view": lambda blocks, args, out: out.repeat(1, 2)[:, ::2],
    "calls a block's branch": lambda blocks, args, out: blocks[0].mlp(out),
}


@pytest.mark.parametrize("surprise", SURPRISES)
def test_a_hook_may_change_anything_in_the_middle_of_a_step(recorded, surprise):
    def run():
        torch.manual_seed(0)
        model, steps = tiny_model(num_hidden_layers=3), iter(range(99))
        blocks = model.model.layers
        blocks[1].register_forward_hook(
            lambda _, *seen: SURPRISES[surprise](blocks, *seen) if next(steps) == 5 else None
        )
        return Engine(model).generate(random_prompts(4, 2, 3), max_new_tokens=10)

    with use_platform("native"):
        expected = run()
    assert_same(run(), expected)
    assert recorded


def test_a_hook_that_sets_a_module_at_every_step(recorded):
    model = tiny_model(num_hidden_layers=3)
    norm = model.model.layers[2].input_layernorm
    model.model.layers[0].register_forward_hook(lambda *_: set_epsilon(model.model.layers[2]))
    assert_as_native(Engine(model), random_prompts(3), lambda: setattr(norm, "variance_epsilon", 0.0))


def test_a_block_that_runs_twice_has_a_cache_for_each_time(recorded):
    model = tiny_model(num_hidden_layers=3)
    model.model.layers[2] = model.model.layers[0]
    model.model.layers[1].register_forward_hook(record_and_steer)
    assert_as_native(Engine(model), random_prompts(4, 2, 3))
    assert len(recorded) == 3


@pytest.mark.parametrize("limits", [{}, {"max_batch_sequences": 2}, {"block_size": 2, "kv_cache_tokens": 40}], ids=str)
def test_a_hook_sees_no_step_after_a_stop_and_none_before_its_callers_result(recorded, limits):
    model, prompts = tiny_model(), random_prompts(3, 2, 4, 1, 6)
    model.model.layers[1].register_forward_hook(lambda _, args, out: LOG.append(len(out)), always_call=True)
    options = {
        "max_new_tokens": 25,
        "temperature": 1.0,
        "seed": 0,
        "repetition_penalty": 1.3,
        "stop_token_ids": range(5),
    }
    logs = []
    for platform in (modelzoo.platforms.current_platform(), "native"):
        LOG.clear()
        with use_platform(platform):
            Engine(model, **limits).generate(
                prompts, on_result=lambda _, result: LOG.append(result.token_ids), **options
            )
        logs.append(LOG[:])
    assert logs[0] == logs[1] and recorded
    assert any(isinstance(entry, list) and 5 < len(entry) < 25 for entry in LOG)


def count(rows):
    LOG.append(rows)


def norm_that(action):
    class Part(RMSNorm):
        def forward_native(self, x):
            return super().forward_native(x) * (action(self, x) or 1)

    return Part


class OptsOut(norm_that(lambda self, x: None)):
    capturable = False


class CountsOnTheDevice(RMSNorm):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.register_buffer("rows", torch.zeros((), device=DEVICE), persistent=False)

    def forward_native(self, x):
        self.rows += x[..., 0].numel()
        return super().forward_native(x)


IMPURE = {
    "prints": norm_that(lambda self, x: print(len(x))),
    "writes": norm_that(lambda self, x: sys.stdout.write("") and None),
    "logs": norm_that(lambda self, x: logger.debug("%s", len(x))),
    "counts behind a helper": norm_that(lambda self, x: count(len(x))),
    "counts itself": norm_that(lambda self, x: setattr(self, "calls", vars(self).get("calls", 0) + 1)),
    "counts on the device": CountsOnTheDevice,
    "draws": norm_that(lambda self, x: random.random() < 2),
    "draws from numpy": norm_that(lambda self, x: np.random.default_rng().random() < 2),
    "reads the clock": norm_that(lambda self, x: time.time() > 0),
    "reads a value": norm_that(lambda self, x: x.isfinite().all().item()),
    "opts out": OptsOut,
}


@pytest.mark.parametrize("kind", IMPURE)
def test_impure_code_runs_at_every_step_with_no_padding_and_no_spare_step(recorded, kind):
    engine, seen = Engine(tiny_model(num_hidden_layers=3, parts={"model.layers.1.input_layernorm": IMPURE[kind]})), []
    part, prompts = engine.model.model.layers[1].input_layernorm, random_prompts(4, 2, 3)
    whole = engine.generate(prompts, max_new_tokens=6)

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_name == "forward" and frame.f_locals.get("self") is part:
            seen.extend(len(arg) for arg in frame.f_locals["args"][:1] if frame.f_back.f_code.co_name == "_call_impl")

    sys.setprofile(note)
    try:
        results = engine.generate(prompts, max_new_tokens=6, stop_token_ids=whole[0].token_ids[3:4])
    finally:
        sys.setprofile(None)
    lengths = [len(result.token_ids) for result in results]
    assert seen == [9, *(sum(length > step for length in lengths) for step in range(1, max(lengths)))]
    assert_follows(engine.model, prompts, results)
    assert recorded


class ReadsLengths(Attention):
    def forward(self, q, k, v, batch=None):
        assert batch is None or batch.num_tokens > 0
        return super().forward(q, k, v, batch)


class Branches(RMSNorm):
    def forward_native(self, x):
        return super().forward_native(x) * (1 if x.isfinite().all() else 0)


@pytest.mark.parametrize("part", [ReadsLengths, Branches])
def test_code_that_fails_to_record_costs_only_its_own_block(recorded, part):
    name = "self_attn.attn" if part is ReadsLengths else "input_layernorm"
    engine = Engine(tiny_model(num_hidden_layers=3, parts={f"model.layers.1.{name}": part}))
    for _ in range(2):
        assert_as_native(engine, random_prompts(4, 2, 3), max_new_tokens=14)
    assert len(recorded) >= 3 and min(recorded) > 10
    assert torch.randn(4, device=DEVICE).isfinite().all()


class WithSpareMethods(GatedMLP):
    home = Path.home()

    def forward(self, hidden):
        return super().forward(hidden) * torch.tensor(0.25).mul_(2)

    def report(self):
        print(self.home, time.time())


class Scaled(LlamaBlock):
    scale = 0.5

    def forward(self, hidden, rotation, batch=None):
        hidden = hidden + self.scale * self.self_attn(self.input_layernorm(hidden), rotation, batch)
        return hidden + self.scale * self.mlp(self.post_attention_layernorm(hidden))


def test_pure_code_stays_in_one_graph_whatever_its_other_methods_do(recorded):
    engine = Engine(tiny_model(parts={"mlp": WithSpareMethods, "block": Scaled}))
    for _ in range(2):
        assert_as_native(engine, random_prompts(4, 2, 3))
    assert recorded == [13] and modelzoo.explain(engine.model).graph_obstacle is None


def test_pure_code_stays_in_a_piece_until_what_it_reads_changes(recorded, monkeypatch):
    model = tiny_model(parts={"block": Scaled})
    model.model.norm.register_forward_hook(
        lambda _, args, out: count(len(out)) or setattr(Scaled, "scale", len(LOG) // 6)
    )
    monkeypatch.setattr(Scaled, "scale", 0.5)
    assert_as_native(Engine(model), random_prompts(3), lambda: setattr(Scaled, "scale", 0), max_new_tokens=11)
    assert len(recorded) >= 2


@pytest.mark.parametrize("carrier", ["batch", "rotation"])
def test_blocks_may_pass_values_on_through_their_arguments(recorded, carrier):
    class First(LlamaBlock):
        def forward(self, hidden, rotation, batch=None):
            (batch if carrier == "batch" and batch else rotation).embedded = hidden
            return super().forward(hidden, rotation, batch)

    class Last(LlamaBlock):
        def forward(self, hidden, rotation, batch=None):
            return (
                super().forward(hidden, rotation, batch)
                + (batch if carrier == "batch" and batch else rotation).embedded
            )

    model = tiny_model(num_hidden_layers=3, parts={"model.layers.0": First, "model.layers.2": Last})
    model.model.layers[1].register_forward_hook(record_and_steer)
    assert_as_native(Engine(model), random_prompts(4, 2, 3))


def test_a_hooked_engine_gives_its_cache_back_with_no_collection(recorded):
    engine = Engine(tiny_model())
    engine.model.model.layers[0].register_forward_hook(lambda _, args, out: -out)
    for release in (Engine.reset_cache, Engine.__del__):
        engine.generate(random_prompts(4, 2, 3), max_new_tokens=5)
        cache = weakref.ref(engine._core.pool.cache)
        release(engine)
        assert cache() is None


def test_a_helper_that_becomes_impure_within_a_stream_runs_at_every_step(recorded, monkeypatch):
    helpers = {"scale": lambda: 1}
    engine = Engine(tiny_model(parts={"model.norm": norm_that(lambda self, x: helpers["scale"]())}))
    stream = engine.stream([1, 2], max_new_tokens=12, ignore_eos=True)
    list(islice(stream, 5))
    helpers["scale"] = lambda: print("called")
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    assert len(list(stream)) == sys.stdout.getvalue().count("called") == 7


def negate(layer):
    layer.weight.data = -layer.weight.data


def swap(_, args, out):
    return -out[0], out[1]


def flip(_, args, out):
    return -out


def through(route, engine, steps):
    """A hook that changes the model at its sixth step, by each way that there is to it."""
    weight, parameters = (norm := engine.model.model.layers[1].input_layernorm).weight, norm._parameters

    def at_last(change):
        if steps.pop() == 5:
            change()

    return {
        "module": lambda module, args, out: at_last(lambda: negate(module.input_layernorm)),
        "arguments": lambda module, args, out: at_last(lambda: args[1].rope.register_forward_hook(swap)),
        "any number": lambda *seen: at_last(lambda: negate(seen[0].input_layernorm)),
        "engine": lambda module, args, out: at_last(lambda: engine.model.model.layers[0].register_forward_hook(flip)),
        "tensor": lambda module, args, out: at_last(lambda: weight.set_(-weight)),
        "dict": lambda module, args, out: at_last(lambda: parameters.update(weight=-weight)),
    }[route]


@pytest.mark.parametrize("route", ["module", "arguments", "any number", "engine", "tensor", "dict"])
def test_every_way_from_a_hook_to_the_model_is_seen(recorded, route):
    def run():
        torch.manual_seed(0)
        engine = Engine(tiny_model())
        engine.model.model.layers[1].register_forward_hook(through(route, engine, [*range(11)]))
        return engine.generate(random_prompts(4, 2), max_new_tokens=10, ignore_eos=True)

    with use_platform("native"):
        expected = run()
    assert_same(run(), expected)
    assert recorded


def test_large_results_pass_through_shared_memory(recorded, monkeypatch):
    monkeypatch.setattr("modelzoo.runtime.graphs.pieces._KEPT_BYTES", 0)
    model = tiny_model(num_hidden_layers=3)
    model.model.layers[1].register_forward_hook(record_and_steer)
    assert_as_native(Engine(model), random_prompts(4, 2, 3))
    assert len(recorded) == 3


def test_each_block_may_have_angles_of_its_own(recorded):
    class Stretching(Decoder):
        def rotations(self, positions, lengths):
            rotations = [Rotation(self.rotary_emb, positions, lengths) for _ in self.layers]
            rotations[1].cos.mul_(2)
            return rotations

    model = tiny_model(num_hidden_layers=3)
    model.model.__class__ = Stretching
    model.model.layers[2].register_forward_hook(record_and_steer)
    assert_as_native(Engine(model), random_prompts(4, 2, 3))
    assert recorded
