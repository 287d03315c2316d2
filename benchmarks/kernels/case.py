"""One row of the kernel table: the same inputs for every contender, a check of their results, and their times."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modelzoo.platforms.clock import seconds
from modelzoo.throughput.timing import Ceilings, Timing

HAS_FLASHINFER, HAS_LIGER = (find_spec(name) is not None for name in ("flashinfer", "liger_kernel"))
#: The default while layers and inputs are made, but not during calls, which a default device slows.
DEVICE = torch.device("cuda")
#: Inputs rotate through about this much memory, so that the L2 cache does not serve them.
_ROTATED_BYTES = 256 << 20
_MAX_CALLS = 64
_MAX_RELATIVE_ERROR = 0.02

Call = Callable[[], Any]


class Contender(NamedTuple):
    #: From a case's inputs, the call to time. Plans and changes of layout come before it.
    prepare: Callable[..., Call]
    waits_for_device: bool = False
    gives_same_result: bool = True


def calling(function: Callable[..., Any], **traits: bool) -> Contender:
    return Contender(lambda *inputs: partial(function, *inputs), **traits)


def compiled(function: Callable[..., Any]) -> dict[str, Contender]:
    return {"torch.compile": calling(torch.compile(function, dynamic=False))}


def random(*shape: int) -> Tensor:
    return torch.randn(*shape, dtype=torch.bfloat16)


def microseconds_in_graph(calls: Sequence[Callable[[], object]], at_least: int = 64) -> float:
    """The time per call when `calls`, which should not share inputs, are replayed in turn from a CUDA graph."""
    calls = list(calls) * -(-at_least // len(calls))
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times = []
    for _ in range(7):
        graph.replay()  # Keeps the device busy while the host queues the timed replay.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times) * 1000 / len(calls)


@dataclass(frozen=True)
class Case:
    label: str
    make_inputs: Callable[[], Sequence[Any]]
    ours: Contender
    peers: dict[str, Contender]
    bytes_read: float
    bytes_written: float = 0
    operations: float = 0
    #: Time the host's part of a call, not the device's.
    eager: bool = False

    def time(self, ceilings: Ceilings, with_peers: bool) -> Timing:
        torch.compiler.reset()
        peers = self.peers if with_peers else {}
        expected = self._result(self.ours)
        for name, peer in peers.items():
            error = (self._result(peer) - expected).norm() / expected.norm() if peer.gives_same_result else 0
            if not error < _MAX_RELATIVE_ERROR:
                raise ArithmeticError(f"{self.label}: {name} computes something else.")
        # A graph reuses the outputs' memory, so small ones never leave the cache.
        moved = self.bytes_read + (self.bytes_written if self.bytes_written > _ROTATED_BYTES / 4 else 0)
        floor = 1e6 * ceilings.least_seconds(moved, self.operations)
        with DEVICE:
            inputs = [self.make_inputs() for _ in range(min(int(_ROTATED_BYTES / self.bytes_read) + 2, _MAX_CALLS))]
        measure = partial(self._microseconds, inputs, _MAX_CALLS if floor < 50 else 8)
        times = {name: measure(peer) for name, peer in peers.items()}
        return Timing(self.label, measure(self.ours), times, floor if floor > 5 else None)

    def _result(self, contender: Contender) -> Tensor:
        torch.manual_seed(0)
        with DEVICE:
            call = contender.prepare(*self.make_inputs())
        result = call()
        return (result if isinstance(result, Tensor) else result[0]).flatten().float()

    def _microseconds(self, inputs: list[Sequence[Any]], at_least: int, contender: Contender) -> float:
        with DEVICE:
            calls = [contender.prepare(*arguments) for arguments in inputs]
        if not (self.eager or contender.waits_for_device):
            return microseconds_in_graph(calls, at_least)
        calls = calls[:1] * 1000 if self.eager else calls
        return 1e6 * seconds(lambda: sum(call() is None for call in calls), DEVICE) / len(calls)
