"""What every kernel's launch shares: the device's traits, dependent launch, and the way through `torch.compile`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any, ParamSpec

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

P = ParamSpec("P")


@dataclass(frozen=True)
class Target:
    """The traits of a device that tile sizes and launch options depend on. The defaults suit any GPU."""

    multiprocessors: int = 64
    shared_memory: int = 64 * 1024
    #: Programmatic dependent launch, on NVIDIA Hopper and later: a kernel is set up while the one before it runs.
    dependent_launch: bool = False


@cache
def target_of(device: torch.device) -> Target:
    if device.type != "cuda":
        return Target()
    properties: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Target(properties.multi_processor_count)
    return Target(properties.multi_processor_count, properties.shared_memory_per_block_optin, properties.major >= 9)


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, /, *args: object, **options: object) -> None:
    """Run `kernel` on the device of its first argument. Every kernel takes a `PDL` constant for `await_inputs`."""
    if 0 in grid:
        return
    device = first.device
    if target_of(device).dependent_launch:
        options["launch_pdl"] = True
    options["PDL"] = "launch_pdl" in options
    if device.index is None or device.index == torch.accelerator.current_device_index():
        kernel[grid](first, *args, **options)
    else:
        with torch.accelerator.device_index(device.index):
            kernel[grid](first, *args, **options)


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Call before touching memory: under dependent launch, the previous kernel may still be running."""
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


def operator(*, writes: tuple[str, ...]) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Make a launcher that fills the tensors in `writes` one opaque operator to `torch.compile`.

    Eager calls go straight to the function and skip the dispatcher.
    """

    def decorate(function: Callable[P, None]) -> Callable[P, None]:
        registered = torch.library.custom_op(f"modelzoo::{function.__name__.strip('_')}", function, mutates_args=writes)

        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> None:
            (registered if torch.compiler.is_compiling() else function)(*args, **kwargs)

        return call

    return decorate


def unit_stride(tensor: Tensor) -> Tensor:
    """`tensor`, copied only if its last dimension is not dense. Kernels take the other strides as arguments."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def as_rows(tensor: Tensor, trailing: int = 1) -> Tensor:
    """`tensor` with all but its `trailing` last dimensions merged into one: a view wherever the strides allow."""
    if tensor.ndim <= trailing:
        return as_rows(tensor[None], trailing)
    return unit_stride(tensor.flatten(0, -trailing - 1))


# triton.cdiv and triton.next_power_of_2 cost microseconds on the host, being callable from kernels too.
def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
