"""When decode steps are recorded and replayed. Without a GPU, the CPU records them by a GPU's rules."""

from functools import partial

import pytest
import torch

import modelzoo
from modelzoo import Engine
from modelzoo.layers import RaggedBatch, RMSNorm
from modelzoo.platforms import use_platform
from modelzoo.runtime.execution import runner
from modelzoo.runtime.execution.advance import Advance
from tests.families import fields_of
from tests.support import (
    DEVICE,
    ON_GPU,
    ROPE_SCHEMES,
    assert_follows,
    decode_batch,
    native,
    noisy,
    random_prompts,
    tokens_of,
)

SETTINGS = {"scale": 1.0}


class Scaled(RMSNorm):
    alpha = 1.0

    def forward_native(self, x):
        return super().forward_native(x) * self.alpha * SETTINGS["scale"]


def small(tiny, **parts):
    return modelzoo.from_pretrained(tiny, parts=parts, overrides=None if ON_GPU else {"num_hidden_layers": 1})


def check(engine, prompts=([1, 2],), max_new_tokens=4):
    results = engine.generate(prompts, max_new_tokens=max_new_tokens)
    with use_platform("native"):
        assert_follows(engine.model, prompts, results)


def test_graphs_outlast_calls_and_in_place_updates_but_not_other_changes(tiny, recorded):
    model = small(tiny)
    engine = Engine(model)
    check(engine)
    model.model.norm.weight.data.mul_(2)
    check(engine)
    assert recorded == [5]
    model.model.norm.variance_epsilon = 9.0
    check(engine)
    model.model.norm.weight.data = model.model.norm.weight.data.flip(0)
    check(engine)
    assert recorded == [5, 2, 2]


def test_a_padded_batch_shares_its_buckets_graph(tiny, recorded):
    check(Engine(small(tiny)), random_prompts(1, 5, 2, 3), [4, 2, 4, 4])
    assert recorded == [2]


def test_running_ahead_with_early_stops_preemption_and_penalties(tiny, recorded):
    model, prompts = small(tiny), random_prompts(3, 2, 4, 1, 6)
    options = {
        "max_new_tokens": 7,
        "temperature": 1.0,
        "seed": 0,
        "repetition_penalty": 1.3,
        "stop_token_ids": range(6),
    }
    with use_platform("native"):
        expected = Engine(model).generate(prompts, **options)
    assert not recorded
    actual = Engine(model, block_size=2, kv_cache_tokens=18, max_batch_tokens=5).generate(prompts, **options)
    assert recorded
    assert any(1 < len(result.token_ids) < 7 for result in expected)
    assert [result.token_ids for result in actual] == [result.token_ids for result in expected]


@pytest.mark.parametrize("block_size", [1, 4])
def test_the_host_refills_the_batch_only_when_its_requests_change(recorded, monkeypatch, block_size):
    scheme = {**ROPE_SCHEMES["longrope"], "original_max_position_embeddings": 6}
    fields = fields_of("qwen2", rope_scaling=scheme)  # Two cache groups, and angles that depend on the length.
    model, prompts = noisy(modelzoo.from_config(fields)), random_prompts(1, 5, 1)
    with use_platform("native"):
        expected = Engine(model).generate(prompts, max_new_tokens=[7, 9, 9])
    fills, finalize = [], RaggedBatch.finalize
    monkeypatch.setattr(RaggedBatch, "finalize", lambda *args: fills.append(finalize(*args)))
    actual = Engine(model, block_size=block_size).generate(prompts, max_new_tokens=[7, 9, 9])
    for ours, truth in zip(actual, expected, strict=True):
        assert ours.token_ids == truth.token_ids and ours.logprobs == pytest.approx(truth.logprobs, abs=1e-4)
    assert len(fills) == 4  # The prefill, the warm-up, the recording, and the step after a request has left.


def test_a_shrinking_batch_keeps_its_graph_until_its_size_has_settled(tiny, recorded, monkeypatch):
    monkeypatch.setattr(runner, "_STEPS_BEFORE_SHRINKING", 2)
    engine, fills, finalize = Engine(small(tiny)), [], RaggedBatch.finalize
    check(engine, random_prompts(1, 2, 1), [3, 4, 9])
    assert recorded == [4, 2]  # None for two rows. The graph for four also served one step of two rows and two of one.
    monkeypatch.setattr(
        RaggedBatch, "finalize", lambda batch, to: fills.append(to and to.tokens) or finalize(batch, to)
    )
    check(engine, random_prompts(1, 2, 1), [3, 4, 9])
    assert fills == [None, 4, 4, 4, 1]  # The last, though its one request goes on as before.


@pytest.mark.parametrize("uses_triton", [True, False])
def test_the_advance_kernel_is_its_reference(tiny, request, uses_triton):
    if uses_triton:
        request.getfixturevalue("triton_platform")
    model, results = small(tiny), []
    for call in (Advance(), partial(native, Advance())):
        torch.manual_seed(0)
        batch = decode_batch(model, [3, 0, 20], pad_to=4)
        report = call(-torch.rand(4, device=DEVICE), torch.arange(5, 9, device=DEVICE), batch)
        results.append(
            (report, batch.token_ids, batch.positions, batch.rope_lengths, batch.cached_lengths, batch.slots)
        )
    assert all(map(torch.equal, *results))
    assert batch.positions.tolist() == [4, 1, 21, 0] and batch.slots[0, 3] == -1


def test_streams_that_take_turns_share_a_graph_but_no_state(tiny, recorded):
    engine, prompts = Engine(small(tiny)), random_prompts(2, 3)
    options = {"max_new_tokens": 7, "temperature": 1.0, "seed": 0, "repetition_penalty": 3.0}
    with use_platform("native"):
        expected = tokens_of(Engine(engine.model).generate(prompts, **options))
    streams, actual = [engine.stream(prompt, **options) for prompt in prompts], [[], []]
    for index in (0, 1, 0, 0, 0, 1, 1, 0, 1, 1, 1, 0, 1, 0):
        actual[index] += next(streams[index]).token_ids
        if len(actual[0]) == 5:
            engine.score([[4, 5]])
    assert actual == expected and recorded


def test_each_set_of_sampling_rules_has_its_own_graph(tiny, recorded):
    engine = Engine(small(tiny))
    for temperature in (0, 9, 0, 1, 2, 3, 0):
        options = {"max_new_tokens": 4, "temperature": temperature, "seed": 0}
        with use_platform("native"):
            expected = tokens_of(Engine(engine.model).generate([1], **options))
        assert tokens_of(engine.generate([1], **options)) == expected
    assert recorded == [7, 3, 3, 3, 3, 3]  # The fifth set made room by dropping the others.


def test_a_subclass_gets_graphs_that_never_go_stale(tiny, recorded, monkeypatch):
    engine = Engine(small(tiny, norm=Scaled))
    check(engine)
    engine.model.model.norm.alpha = 3.0
    check(engine)
    monkeypatch.setitem(SETTINGS, "scale", 0.5)
    check(engine)
    check(engine)
    assert recorded == [2, 2, 5]


def test_a_graph_follows_a_helpers_constructor_and_a_number_in_a_tensor_on_the_host(tiny, recorded, monkeypatch):
    shift = torch.tensor(0.0, device="cpu")

    class Helper:
        def __init__(self, x):
            self.value = x * SETTINGS["scale"] + shift

    class Helped(RMSNorm):
        def forward_native(self, x):
            return Helper(super().forward_native(x)).value

    engine = Engine(small(tiny, norm=Helped))
    for change in (int, partial(monkeypatch.setitem, SETTINGS, "scale", 0.5), partial(shift.data.add_, 1)):
        change()
        check(engine)
    assert len(recorded) == 3


def test_a_patched_built_in_class_counts_as_a_change(tiny, recorded, monkeypatch):
    engine = Engine(small(tiny))
    check(engine)
    monkeypatch.setattr(RMSNorm, "forward", lambda self, x: 2 * self.forward_native(x))
    check(engine)
    monkeypatch.undo()
    check(engine)


@pytest.mark.gpu
def test_device_memory_comes_back_when_the_engine_is_deleted(model):
    def run():
        engine = Engine(model, block_size=1 << 16)
        engine.generate(random_prompts(*[3] * 20), max_new_tokens=6)
        return torch.cuda.memory_reserved()

    run()
    before = torch.cuda.memory_reserved()
    assert all(run() > before + 5e8 for _ in range(4))
    assert torch.cuda.memory_reserved() <= before
