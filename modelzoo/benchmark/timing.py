"""Timers, and the device's measured ceilings."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from modelzoo.platforms import cpu, platform_for


class Timing(NamedTuple):
    label: str
    ours: float
    peers: dict[str, float]
    floor: float | None


def synchronize() -> None:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()


def seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """The median wall-clock time of `work`, after one call to warm up."""
    times = []
    for _ in range(repeats + 1):
        synchronize()
        start = time.perf_counter()
        work()
        synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops: float

    @classmethod
    def measure(cls, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> "Ceilings":
        """A long sum gives the read rate, and a large product the arithmetic rate. A CPU may be faster in fp32."""
        on_cpu, platform = device.type == "cpu", platform_for(device)
        data = torch.rand(min(1 << (28 if on_cpu else 31), platform.free_memory(device) // 8), device=device)
        bandwidth = data.nbytes / seconds(data.sum)
        del data
        size, repeats = (2048, 4) if on_cpu else (8192, 20)

        def product_rate(dtype: torch.dtype) -> float:
            matrix, out = torch.randn(2, size, size, device=device, dtype=dtype)
            return (
                2
                * size**3
                * repeats
                / seconds(lambda: [torch.mm(matrix, matrix.T, out=out) for _ in range(repeats)], 3)
            )

        # Without instructions for them, PyTorch's 16-bit products on a CPU would take minutes.
        dtypes = {dtype} if not on_cpu else {torch.float32, dtype} if cpu.has_product_for(dtype) else {torch.float32}
        flops = max(map(product_rate, dtypes))
        platform.release_memory()
        return cls(bandwidth, flops)

    def least_seconds(self, bytes_moved: float, operations: float = 0) -> float:
        return max(bytes_moved / self.bytes_per_second, operations / self.flops)
