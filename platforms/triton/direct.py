"""Launching compiled kernels on NVIDIA GPUs without Triton's own lookup, which costs more than the launch."""

import threading
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

Launcher = TypeVar("Launcher", bound=Callable[..., tuple[Tensor, ...]])

#: Triton compiles for whether each pointer and integer is a multiple of this.
_ALIGNMENT = 16
_MAX_REPEATS = 1024
#: A compiled kernel's `run`, and its arguments with tensors in place of pointers.
_Launch = tuple[Callable[..., None], list[Any]]


class _Compiled(NamedTuple):
    run: Callable[..., None]
    #: What `run` takes between the stream and the kernel's arguments: the function, its metadata, and no hooks.
    header: tuple[Any, ...]
    constants: tuple[Any, ...]


class _Repeat(NamedTuple):
    """A launch that needs only new pointers."""

    device: int
    run: Callable[..., None]
    #: Everything that `run` takes. The stream comes fourth, after the grid.
    arguments: list[Any]
    #: Each pointer's place in `arguments`, and in the launcher's inputs followed by its outputs.
    pointers: list[tuple[int, int]]
    #: The shape, strides and dtype of each.
    outputs: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]


class _Recording(threading.local):
    #: While it is a list, each launch adds itself.
    launches: list[_Launch] | None = None


_compiled: dict[Hashable, _Compiled] = {}
_recording = _Recording()


def launch_directly(kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> None:
    """Run `kernel` on the current device. Triton sees, and checks, the first launch of each kind."""
    traits: list[Any] = [kernel.fn, *options.items()]
    values = []
    for arg in args:
        if isinstance(arg, Tensor):
            values.append(pointer := arg.data_ptr())
            traits += (arg.dtype, arg.get_device(), pointer % _ALIGNMENT == 0)
        else:
            values.append(arg)
            traits.append((arg % _ALIGNMENT == 0, arg == 1) if type(arg) is int else type(arg))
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
        _recording.launches.append((compiled.run, [*grid, stream, *compiled.header, *args, *compiled.constants]))


def repeatable(tensors: int) -> Callable[[Launcher], Launcher]:
    """For inputs laid out as in an earlier call, skip a launcher's Python and repeat its launch with new pointers.

    The launcher takes so many tensors (or None) and then hashable settings, by position. It returns new tensors, which
    only its launch writes. A call that copies an input or launches twice is never repeated.
    """

    def decorate(launcher: Launcher) -> Launcher:
        repeats: dict[Hashable, _Repeat | None] = {}

        @wraps(launcher)
        def call(*args: Any) -> tuple[Tensor, ...]:
            if torch.compiler.is_compiling() or not args[0].is_cuda:
                return launcher(*args)
            key, pointers = args[tensors:], []
            for x in args[:tensors]:
                if x is None:
                    pointers.append(0)
                    key += (None,)
                else:
                    pointers.append(pointer := x.data_ptr())
                    key += (x.shape, x.stride(), x.dtype, x.get_device(), pointer % _ALIGNMENT)
            repeat = repeats.get(key)
            if repeat is None or repeat.device != torch._C._cuda_getDevice():
                return launcher(*args) if key in repeats else learn(key, args, pointers)
            device, run, arguments, places, layouts = repeat
            outputs = ()
            for layout in layouts:
                output = _empty_strided(*layout)
                pointers.append(output.data_ptr())
                outputs += (output,)  # type: ignore[assignment]
            arguments = arguments.copy()
            arguments[3] = torch._C._cuda_getCurrentRawStream(device)
            for place, source in places:
                arguments[place] = pointers[source]
            run(*arguments)
            return outputs

        def learn(key: Hashable, args: tuple[Any, ...], pointers: list[int]) -> tuple[Tensor, ...]:
            launches: list[_Launch] = []
            _recording.launches = launches
            try:
                outputs = launcher(*args)
            finally:
                _recording.launches = None
            pointers += [output.data_ptr() for output in outputs]
            # Where two inputs are one tensor, nothing shows which of them a pointer came from.
            if len(set(pointers) - {0}) == len(pointers) - pointers.count(0):
                if len(repeats) == _MAX_REPEATS:
                    repeats.clear()
                repeats[key] = _as_repeat(launches[0], pointers, outputs) if len(launches) == 1 else None
            return outputs

        return cast(Launcher, call)

    return decorate


def _as_repeat(launch: _Launch, pointers: list[int], outputs: tuple[Tensor, ...]) -> _Repeat | None:
    run, arguments = launch
    used = {place: arg.data_ptr() for place, arg in enumerate(arguments) if isinstance(arg, Tensor)}
    if 0 in used.values() or not set(used.values()) <= set(pointers):
        return None
    return _Repeat(
        outputs[0].get_device(),
        run,
        [None if place in used else arg for place, arg in enumerate(arguments)],
        [(place, pointers.index(pointer)) for place, pointer in used.items()],
        [(tuple(output.shape), output.stride(), output.dtype) for output in outputs],
    )


#: torch.compile's own allocator, on the current device: half the cost of `torch.empty_like`.
_empty_strided = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
