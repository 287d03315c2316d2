"""Timers, and the device's measured ceilings."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch


class Timing(NamedTuple):
    label: str
    ours: float
    peers: dict[str, float]
    floor: float | None


def synchronize() -> None:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()


def seconds(work: Callable[[], object], repeats: int = 5, *, warm_up: bool = True) -> float:
    """The median wall-clock time of `work`."""
    times = []
    for _ in range(repeats + warm_up):
        synchronize()
        start = time.perf_counter()
        work()
        synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_up:])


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
class Ceilings:
    bytes_per_second: float
    flops: float

    @classmethod
    def measure(cls, device: torch.device) -> "Ceilings":
        """A long sum gives the read rate, and a large product in the faster of bf16 and fp32 the arithmetic rate."""
        on_cpu = device.type == "cpu"
        data = torch.rand(1 << (28 if on_cpu else 31), device=device)
        bandwidth = data.nbytes / seconds(data.sum)
        size, repeats = (2048, 4) if on_cpu else (8192, 20)

        def product_rate(dtype: torch.dtype) -> float:
            matrix = torch.randn(size, size, device=device, dtype=dtype)
            return 2 * size**3 * repeats / seconds(lambda: [matrix @ matrix.T for _ in range(repeats)], 3)

        return cls(bandwidth, max(map(product_rate, [torch.bfloat16, torch.float32] if on_cpu else [torch.bfloat16])))

    def least_seconds(self, bytes_moved: float, operations: float = 0) -> float:
        return max(bytes_moved / self.bytes_per_second, operations / self.flops)
