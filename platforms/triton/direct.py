"""Launching compiled kernels on NVIDIA GPUs without Triton's own lookup, which costs more than the launch."""

import copy
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

#: Triton compiles for whether each pointer and integer is a multiple of this.
_ALIGNMENT = 16
#: Where a compiled kernel's `run` takes the stream: after the grid.
_STREAM = 3
#: torch.compile's own helpers. They check and allocate tensors in a fraction of the time that Python needs.
_guards: Any = torch._C._dynamo.guards


class _Compiled(NamedTuple):
    run: Callable[..., None]
    #: What `run` takes between the stream and the kernel's arguments: the function, its metadata, and no hooks.
    header: tuple[Any, ...]
    constants: tuple[Any, ...]


class Launch(NamedTuple):
    run: Callable[..., None]
    #: All that `run` takes, with tensors in place of pointers.
    arguments: list[Any]


class _Recording(threading.local):
    launches: list[Launch] | None = None


_compiled: dict[Hashable, _Compiled] = {}
_recording = _Recording()


def launch_directly(kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> None:
    """Run `kernel` on the current device. Triton sees, and checks, the first launch of each kind."""
    traits: list[Any] = [kernel.fn, *options.items()]
    values = []
    for arg in args:
        if arg is None or type(arg) is float:
            values.append(arg)
            traits.append(arg is None)
        elif isinstance(arg, Tensor):
            values.append(pointer := arg.data_ptr())
            traits += (arg.dtype, arg.get_device(), pointer % _ALIGNMENT == 0)
        elif hasattr(arg, "block_shape"):
            values.append(arg)
            traits += (arg.base.dtype, arg.base.get_device(), *arg.block_shape)
        else:
            values.append(arg)
            traits.append((type(arg), arg % _ALIGNMENT == 0, arg == 1))
    key, grid = tuple(traits), (*grid, 1, 1)[:3]
    stream = torch._C._cuda_getCurrentRawStream(args[0].get_device())
    if (compiled := _compiled.get(key)) is None:
        built = kernel[grid](*args, **options)
        constants = tuple(options[name] for name in kernel.arg_names[len(args) :])
        header = (built.function, built.packed_metadata, None, None, None)
        compiled = _compiled[key] = _Compiled(built.run, header, constants)
    else:
        compiled.run(*grid, stream, *compiled.header, *values, *compiled.constants)
    if _recording.launches is not None:
        _recording.launches.append(Launch(compiled.run, [*grid, stream, *compiled.header, *args, *compiled.constants]))


@contextmanager
def recorded_launches() -> Iterator[list[Launch]]:
    _recording.launches = []
    try:
        yield _recording.launches
    finally:
        _recording.launches = None


def repeat_of(launch: Launch, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Callable[..., Any] | None:
    """A function that launches the same on other inputs, into new outputs, or returns None if they are not alike.

    There is none if the launch read a copy of an input, or if it is unclear which input a pointer came from.
    """
    launch = _unwrapped(launch)
    pointers = [tensor.data_ptr() for tensor in (*inputs, *outputs)]
    used = {place: arg.data_ptr() for place, arg in enumerate(launch.arguments) if isinstance(arg, Tensor)}
    if sorted(used.values()) != sorted(set(pointers)) or len(used) != len(pointers):
        return None
    if any(pointer % _ALIGNMENT for pointer in pointers):
        return None
    places = sorted(used, key=lambda place: pointers.index(used[place]))
    input_places = tuple(zip(range(len(inputs)), places, strict=False))
    layouts = [(p, tuple(t.shape), t.stride(), t.dtype) for p, t in zip(places[len(inputs) :], outputs, strict=True)]
    template = [None if place in used else arg for place, arg in enumerate(launch.arguments)]
    are_alike = _guards.TensorGuards(*inputs, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    device, run, allocate = inputs[0].get_device(), launch.run, _guards._empty_strided_cuda
    current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream

    def repeat(tensors: tuple[Tensor, ...]) -> list[Tensor] | None:
        if not are_alike(*tensors) or current_device() != device:
            return None
        arguments, results = template.copy(), []
        for index, place in input_places:
            arguments[place] = pointer = tensors[index].data_ptr()
            if pointer % _ALIGNMENT:
                return None
        for place, shape, strides, dtype in layouts:
            results.append(result := allocate(shape, strides, dtype))
            arguments[place] = result.data_ptr()
        arguments[_STREAM] = current_stream(device)
        run(*arguments)
        return results

    return repeat


def _unwrapped(launch: Launch) -> Launch:
    """The call that Triton's Python launcher makes to its compiled one, in the versions that pass arguments flat."""
    probe: Any = copy.copy(launch.run)
    inner = Launch(probe.launch, [])
    probe.launch = lambda *arguments: inner.arguments.extend(arguments)
    probe(*launch.arguments)
    return inner if any(isinstance(argument, Tensor) for argument in inner.arguments) else launch
