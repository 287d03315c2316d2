"""What `modelzoo bench` counts and prints. No test depends on a speed."""

import re

import pytest

import modelzoo
from modelzoo.cli import main
from modelzoo.throughput import engine_seconds
from modelzoo.throughput.floor import floor_seconds
from modelzoo.throughput.timing import Ceilings
from modelzoo.throughput.workloads import KINDS, Workload
from tests.families import fields_of
from tests.support import TINY

BYTES_ONLY, OPERATIONS_ONLY = Ceilings(1, float("inf")), Ceilings(float("inf"), 1)


@pytest.fixture
def clock(monkeypatch):
    """Each piece of work runs once, and takes the next of these times."""
    times = []
    monkeypatch.setattr("modelzoo.throughput.seconds", lambda work, *_: (work(), times.pop(0))[1])
    return times


def test_the_report(capsys, clock):
    clock += [0.3, 0.1, 0.1, 0.4, 0.2]
    workloads = [word for kind in KINDS for word in ("--workload", kind)]
    sizes = "--prompts", "3", "--prompt-tokens", "20", "--new-tokens", "16"
    assert main(["bench", "model=tiny-qwen2-moe", "sampling.top_p=0.9", *workloads, *sizes]) == 0
    out = capsys.readouterr().out
    assert re.search(r"Reading: [\d,]+ GB/s", out)
    rows = re.findall(r"^\| (\w+): 3 x 20 tokens(, 16 new)? \| (\d+) \| [\d,]+ \| \d+% \|$", out, re.MULTILINE)
    assert [row[::2] for row in rows] == [("decode", "240"), ("prefill", "600"), ("offline", "120"), ("scoring", "300")]


def test_a_decode_that_the_prefill_drowns_is_refused(clock):
    clock += [1.0, 1.01]
    with pytest.raises(ValueError, match="Raise --new-tokens"):
        engine_seconds(modelzoo.from_config(TINY), Workload("decode", [200], 2))


@pytest.mark.parametrize("kind", KINDS)
def test_standard_workloads_are_cut_to_a_short_context(kind):
    workload = Workload.standard(kind, on_cpu=False).resized(64, None, None, None)
    assert max(workload.prompt_lengths) + workload.new_tokens == 64


def test_a_size_that_cannot_fit_is_refused(capsys):
    assert main(["bench", "model=tiny-llama", "--prompt-tokens", "600"]) == 1
    assert "--prompt-tokens is 600, and the limit is" in capsys.readouterr().err


def test_the_floor_of_a_decode_step_is_the_bytes_that_it_reads():
    model = modelzoo.from_config(TINY, device="meta", dtype="bfloat16")
    block = 48 * (64 + 32 + 32) + 64 * 48 + 3 * 48 * 72 + 2 * 48
    cache = 2 * 2 * 32 * 11
    assert floor_seconds(Workload("decode", [10], 2), model, BYTES_ONLY) == 2 * (2 * block + 101 * 48 + cache)


def test_the_floor_counts_only_the_chosen_experts():
    def floor(ceilings, experts):
        model = modelzoo.from_config(fields_of("mixtral", num_local_experts=experts), device="meta")
        return floor_seconds(Workload("decode", [10], 2), model, ceilings)

    routers = 2 * 8 * 48
    assert floor(BYTES_ONLY, 16) - floor(BYTES_ONLY, 8) == pytest.approx(4 * routers)
    assert floor(OPERATIONS_ONLY, 16) - floor(OPERATIONS_ONLY, 8) == pytest.approx(2 * routers)
