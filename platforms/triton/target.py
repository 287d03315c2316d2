"""The traits of a GPU that tile sizes and launch options depend on."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton

#: Kernels count their warps as if each had so many lanes.
_LANES = 32
#: A compute unit runs four waves side by side, so a program should keep as many.
_MIN_WARPS = 4


@dataclass(frozen=True)
class Target:
    """The defaults suit any GPU."""

    multiprocessors: int = 64
    shared_memory: int = 64 * 1024
    lanes: int = _LANES
    #: The deepest pipeline of loads. Only NVIDIA's copies to shared memory bypass the registers.
    max_stages: int | None = 2
    #: The narrowest result of `tl.dot`. Intel's compiler refuses fewer than 16 columns.
    min_dot_columns: int = 16
    #: Whether `tl.dot` multiplies 16-bit operands as they are. Before NVIDIA Ampere, Triton widens them to fp32.
    narrow_matmuls: bool = True
    #: Programmatic dependent launch, on NVIDIA Hopper and later: a kernel is set up while the one before it runs.
    dependent_launch: bool = False
    #: Whether a copy engine moves whole tiles to and from shared memory, as on NVIDIA Hopper and later.
    tile_copies: bool = False
    #: Whether a 16-bit product has the same bits from tiles of any shape, as it has been seen to on Hopper.
    uniform_matmuls: bool = False
    #: On NVIDIA, where `launch_directly` knows everything that Triton compiles a kernel for.
    direct_launch: bool = False

    @classmethod
    def nvidia(cls, properties: Any) -> "Target":
        is_hopper = properties.major >= 9
        return cls(
            properties.multi_processor_count,
            properties.shared_memory_per_block_optin,
            max_stages=None,
            min_dot_columns=8,
            narrow_matmuls=properties.major >= 8,
            dependent_launch=is_hopper,
            tile_copies=is_hopper,
            uniform_matmuls=properties.major == 9,
            direct_launch=not triton.knobs.runtime.interpret,
        )

    @classmethod
    def amd(cls, properties: Any) -> "Target":
        return cls(properties.multi_processor_count, lanes=properties.warp_size, min_dot_columns=8)

    @classmethod
    def intel(cls, properties: Any) -> "Target":
        return cls(properties.gpu_subslice_count)

    def operand_size(self, dtype: torch.dtype) -> int:
        """The bytes of shared memory that each value takes on its way into `tl.dot`."""
        return dtype.itemsize if self.narrow_matmuls else 4

    def fitted(self, options: dict[str, Any]) -> dict[str, Any]:
        """A launch's options, with its threads regrouped into this GPU's warps, and a pipeline that it can hold."""
        if (warps := options.get("num_warps", 0)) > _MIN_WARPS:
            options["num_warps"] = max(warps * _LANES // self.lanes, _MIN_WARPS)
        if self.max_stages is not None:
            options["num_stages"] = min(options.get("num_stages", self.max_stages), self.max_stages)
        return options


@cache
def target_of(device: torch.device) -> Target:
    return _detect(device)


def _detect(device: torch.device) -> Target:
    if device.type == "xpu":
        return Target.intel(torch.xpu.get_device_properties(device))
    if device.type == "cuda":
        return (Target.amd if torch.version.hip else Target.nvidia)(torch.cuda.get_device_properties(device))
    return Target()
