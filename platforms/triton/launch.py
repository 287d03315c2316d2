"""What every kernel's launch shares: dependent launch, tiles, and the way through `torch.compile`."""

import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, ParamSpec

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from modelzoo.platforms.launching.tracing import is_traced
from modelzoo.platforms.triton.direct import launch_directly
from modelzoo.platforms.triton.target import target_of

with suppress(ImportError):  # Another vendor's build of Triton may lack them, and never compiles a call of them.
    from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

P = ParamSpec("P")


class _Fence(threading.local):
    is_up = False


_fence = _Fence()


def fence() -> None:
    """The next launch is an ordinary one: it starts, and lets later ones start, only once all earlier work is done."""
    _fence.is_up = True


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, /, *args: object, **options: object) -> None:
    """Run `kernel` on the device of its first argument. Every kernel takes a `PDL` constant for `await_inputs`."""
    if 0 in grid:
        return
    device = first.device
    if device.index is not None and device.index != torch.accelerator.current_device_index():
        with torch.accelerator.device_index(device.index):
            return launch(kernel, grid, first, *args, **options)
    target = target_of(device)
    options["PDL"] = target.dependent_launch
    options["enable_fp_fusion"] = True  # Triton has announced that it will stop doing so by default.
    waits, _fence.is_up = _fence.is_up, False
    if target.dependent_launch:
        options["launch_pdl"] = target.direct_launch or not waits
    if target.direct_launch:
        launch_directly(kernel, grid, (first, *args), options, waits)
    else:
        kernel[grid](first, *args, **target.fitted(options))


@triton.jit
def release_dependents(PDL: tl.constexpr) -> None:
    """Let the next kernel start, once every program of this one has."""
    if PDL:
        gdc_launch_dependents()


@triton.jit
def wait_for_inputs(PDL: tl.constexpr) -> None:
    """Until this returns, any number of earlier kernels may still run: write nothing, and read nothing of theirs."""
    if PDL:
        gdc_wait()


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """How a kernel starts if it has nothing to read ahead."""
    release_dependents(PDL)
    wait_for_inputs(PDL)


@triton.jit
def is_last_to_arrive(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """True in the last of so many programs to get here, which sees what they all stored. `counter` returns to 0."""
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    tl.store(counter, 0, is_last)
    return is_last


def operator(*, writes: tuple[str, ...]) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Make a launcher that fills the tensors in `writes` one opaque operator to `torch.compile` and tracers.

    Eager calls go straight to the function and skip the dispatcher. The last argument may be a record of numbers.
    """

    def decorate(function: Callable[P, None]) -> Callable[P, None]:
        flat = _with_record_spread(function)
        registered = torch.library.custom_op(f"modelzoo::{function.__name__.strip('_')}", flat, mutates_args=writes)

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> None:
            if not is_traced():
                return function(*args, **kwargs)
            return registered(*args, **kwargs) if flat is function else registered(*args[:-1], *args[-1])

        return call

    return decorate


def _with_record_spread(function: Any) -> Any:
    """An operator's schema has no records."""
    signature = inspect.signature(function)
    *leading, last = signature.parameters.values()
    if not hasattr(record := last.annotation, "_fields"):
        return function

    def spread(*args: Any) -> None:
        function(*args[: len(leading)], record(*args[len(leading) :]))

    fields = [last.replace(name=name, annotation=kind) for name, kind in record.__annotations__.items()]
    vars(spread)["__signature__"] = signature.replace(parameters=[*leading, *fields])
    return spread


def tiles_of(tensor: Tensor, tile: list[int]) -> TensorDescriptor | None:
    """A 16-bit tensor as the copy engine's tiles, which read zeros past its edges. None if the engine cannot take it.

    Kernels that use them count on Hopper's shared memory.
    """
    target, strides = target_of(tensor.device), tensor.stride()
    if not target.tile_copies or target.shared_memory < 227 * 1024 or tensor.itemsize != 2 or not tensor.numel():
        return None
    if strides[-1] != 1 or tensor.data_ptr() % 16 or any(stride % 8 or not stride for stride in strides[:-1]):
        return None
    return TensorDescriptor(tensor, list(tensor.shape), list(strides), tile)


def unit_stride(tensor: Tensor) -> Tensor:
    """`tensor`, copied only if its last dimension is not dense. Kernels take the other strides as arguments."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def predictable(tensor: Tensor) -> Tensor:
    """`tensor`, dense and aligned. Triton lays a sum out by what it knows of strides and addresses."""
    if not tensor.is_contiguous() or tensor.data_ptr() % 16:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return tensor.view(-1).view(tensor.shape)  # The stride of a dimension of one element can be anything.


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
