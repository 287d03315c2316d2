"""A row's timings, and the device's measured ceilings."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from modelzoo.platforms import cpu, platform_for
from modelzoo.platforms.clock import seconds


class Timing(NamedTuple):
    label: str
    ours: float
    peers: dict[str, float]
    floor: float | None


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops: float

    @classmethod
    def measure(cls, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> "Ceilings":
        """A long sum gives the read rate, and a large product the arithmetic rate. A CPU may be faster in fp32."""
        on_cpu, platform = device.type == "cpu", platform_for(device)
        data = torch.rand(min(1 << (28 if on_cpu else 31), platform.free_memory(device) // 8), device=device)
        bandwidth = data.nbytes / min(seconds(data.sum, device, 1) for _ in range(5))  # A ceiling is the best seen.
        del data
        size, repeats = (2048, 4) if on_cpu else (8192, 20)

        def matmul_rate(dtype: torch.dtype) -> float:
            matrix, out = torch.randn(2, size, size, device=device, dtype=dtype)
            taken = seconds(lambda: [torch.mm(matrix, matrix.T, out=out) for _ in range(repeats)], device, 3)
            return 2 * size**3 * repeats / taken

        # Without instructions for them, PyTorch's 16-bit products on a CPU would take minutes.
        is_usable = not on_cpu or cpu.has_matmul_for(dtype)
        flops = max(map(matmul_rate, {torch.float32 if on_cpu else dtype, dtype if is_usable else torch.float32}))
        platform.release_memory()
        return cls(bandwidth, flops)

    def least_seconds(self, bytes_moved: float, operations: float = 0) -> float:
        return max(bytes_moved / self.bytes_per_second, operations / self.flops)
