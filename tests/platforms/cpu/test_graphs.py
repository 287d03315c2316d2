"""Decode steps replayed on the CPU give the bits that running their Python gives."""

import functools
import gc
import math

import pytest
import torch

import modelzoo
from modelzoo import Engine
from modelzoo.conformance.families import FAMILY_OPTIONS
from modelzoo.layers import RMSNorm
from modelzoo.platforms import platform_for
from modelzoo.platforms.cpu import replay
from modelzoo.platforms.cpu.memory import Pool
from tests import families
from tests.support import ROPE_SCHEMES, random_prompts, threads

SAMPLED = {"temperature": 0.9, "top_p": 0.9, "seed": 0, "repetition_penalty": 1.2}


@pytest.fixture
def replays(monkeypatch):
    calls, run = [], replay.Launches.__call__
    monkeypatch.setattr(replay.Launches, "__call__", lambda self: calls.append(run(self)))
    return calls


tiny_model = functools.partial(families.tiny_model, device="cpu")


def assert_same_without_graphs(model, prompts, **options):
    with threads(2), pytest.MonkeyPatch.context() as patch:
        actual = Engine(model, block_size=4).generate(prompts, **options)
        patch.setattr(platform_for(torch.device("cpu")), "graph_recorder", None)
        assert actual == Engine(model, block_size=4).generate(prompts, **options)


@pytest.mark.parametrize("family", FAMILY_OPTIONS)
@pytest.mark.parametrize("options", [{}, SAMPLED], ids=["greedy", "sampled"])
def test_every_family(replays, family, options):
    assert_same_without_graphs(tiny_model(family), random_prompts(1, 9, 30), max_new_tokens=[20, 6, 12], **options)
    assert replays


def test_a_batch_that_takes_pytorchs_products(replays):
    assert_same_without_graphs(tiny_model(), random_prompts(*[2] * 32), max_new_tokens=6)
    assert replays


def test_angles_that_depend_on_the_length(replays):
    assert_same_without_graphs(tiny_model(rope_scaling=ROPE_SCHEMES["longrope"]), random_prompts(25), max_new_tokens=20)
    assert replays


def test_a_block_that_is_not_fused_is_recorded_with_its_pytorch_operators(replays):
    model = tiny_model(parts={"norm": lambda width, **_: torch.nn.RMSNorm(width)})
    assert_same_without_graphs(model, random_prompts(3, 4), max_new_tokens=9)
    assert replays


@pytest.mark.parametrize(
    ("options", "count"),
    [({"dtype": torch.float64}, 2), ({"num_experts": 12, "num_experts_per_tok": 12}, 30)],
    ids=["lengths", "choices"],
)
def test_a_step_that_reads_values_on_the_host_runs_as_python(replays, options, count):
    assert_same_without_graphs(tiny_model("qwen2_moe", **options), random_prompts(*[2] * count), max_new_tokens=6)
    assert not replays


def test_work_outside_pytorch_is_never_recorded(replays):
    class ThroughNumpy(RMSNorm):
        def forward_native(self, x):
            return torch.from_numpy(super().forward_native(x).numpy() * 2)

    model = tiny_model(parts={"norm": ThroughNumpy})
    assert_same_without_graphs(model, random_prompts(3), max_new_tokens=9)
    assert "may compute outside PyTorch" in modelzoo.explain(model).graph_obstacle


def test_no_step_runs_after_a_stop(replays):
    model = tiny_model()
    (whole,) = Engine(model).generate([1, 2], max_new_tokens=9, temperature=9.0, seed=0)
    per_step = len(replays) // 6  # After the prefill, the warm-up and the recording.
    replays.clear()
    Engine(model).generate([1, 2], max_new_tokens=9, temperature=9.0, seed=0, stop_token_ids=[whole.token_ids[5]])
    assert len(replays) == per_step * (whole.token_ids.index(whole.token_ids[5]) - 2)


def test_a_graphs_memory_does_not_grow_with_depth_and_leaves_with_its_engine():
    def blocks():
        return sum(each.size for each in gc.get_objects() if type(each) is Pool)

    gc.collect()
    before, counts = blocks(), []
    for depth in (3, 12):
        engine = Engine(tiny_model(num_hidden_layers=depth))
        engine.generate([1], max_new_tokens=5)
        counts.append(blocks() - before)
        del engine
        assert blocks() == before
    assert counts[0] == counts[1] > 0


HOST_READS = {
    "tensor": lambda row: torch.tensor([row[0]]),
    "legacy constructor": lambda row: torch.Tensor([row[0]]),
    "list of indices": lambda row: row[None][:, [row.argmax()]][0],
    "text": lambda row: "-" in str(row[0]),
    "apply_": lambda row: row.clone().apply_(abs),
    "number": lambda row: math.tanh(row[0]),
}


@pytest.mark.parametrize("read", HOST_READS.values(), ids=list(HOST_READS))
def test_no_value_that_a_part_reads_on_the_host_is_frozen(read):
    class Reads(RMSNorm):
        def forward_native(self, x):
            rows = super().forward_native(x).flatten(0, -2)
            return torch.stack([row + read(row) for row in rows]).view(x.shape)

    model = tiny_model(parts={"model.layers.0.input_layernorm": Reads})
    assert_same_without_graphs(model, random_prompts(3, 2), max_new_tokens=6)


def test_a_parts_operators_give_the_same_bits_in_a_replay(replays):
    class Busy(RMSNorm):
        def forward_native(self, x):
            top = (y := super().forward_native(x)).topk(9)
            shifted = ((y * 99).long() >> 2).to(y) / 25
            return torch.where(y > 0, y, shifted).scatter(-1, top.indices, 1.0) / y.std(-1, keepdim=True)

    assert_same_without_graphs(tiny_model(parts={"norm": Busy}), random_prompts(3, 2), max_new_tokens=6)
    assert replays
