"""Launching compiled kernels on NVIDIA GPUs without Triton's own lookup, which costs more than the launch."""

import copy
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modelzoo.platforms.launching.repeats import ALIGNMENT, Launch, noted

#: Where a compiled kernel's `run` takes the stream: after the grid.
_STREAM = 3


class _Compiled(NamedTuple):
    run: Callable[..., None]
    run_waiting: Callable[..., None]
    #: What `run` takes between the stream and the kernel's arguments: the function, its metadata, and no hooks.
    header: tuple[Any, ...]
    constants: tuple[Any, ...]
    #: Triton unloads the function once nobody holds this.
    owner: object


#: No entry is ever dropped or replaced, since repeats and graphs launch its function too.
_compiled: dict[Hashable, _Compiled] = {}


def launch_directly(
    kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any], waits: bool = False
) -> None:
    """Run `kernel` on the current device. Triton sees, and checks, the first launch of each kind.

    With `waits` it is no dependent launch, whatever `options` say, which spares compiling it again.
    """
    traits: list[Any] = [kernel.fn, *options.items()]
    values = []
    for arg in args:
        if arg is None or type(arg) is float:
            values.append(arg)
            traits.append(arg is None)
        elif isinstance(arg, Tensor):
            values.append(pointer := arg.data_ptr())
            traits += (arg.dtype, arg.get_device(), pointer % ALIGNMENT == 0)
        elif hasattr(arg, "block_shape"):
            values.append(arg)
            traits += (arg.base.dtype, arg.base.get_device(), *arg.block_shape)
        else:
            values.append(arg)
            traits.append((type(arg), arg % ALIGNMENT == 0, arg == 1))
    key, grid = tuple(traits), (*grid, 1, 1)[:3]
    stream, is_done = torch._C._cuda_getCurrentRawStream(args[0].get_device()), False
    if (compiled := _compiled.get(key)) is None:
        built = kernel.warmup(*args, grid=grid, **options) if waits else kernel[grid](*args, **options)
        run_waiting = copy.copy(built.run)  # This loads the function.
        run_waiting.launch_pdl = False
        constants = tuple(options[name] for name in kernel.arg_names[len(args) :])
        header = (built.function, built.packed_metadata, None, None, None)
        compiled = _compiled.setdefault(key, _Compiled(built.run, run_waiting, header, constants, built))
        is_done = not waits
    if not is_done:
        run = compiled.run_waiting if waits else compiled.run
        run(*grid, stream, *compiled.header, *values, *compiled.constants)
    if noted.launches is not None:
        noted.launches.append(_as_launch(compiled.run, [*grid, stream, *compiled.header, *args, *compiled.constants]))


def _as_launch(run: Any, arguments: list[Any]) -> Launch:
    """Where Triton's Python launcher passes arguments flat to its compiled one, that is the call to repeat."""
    inner: list[Any] = []
    probe = copy.copy(run)
    probe.launch = lambda *passed: inner.extend(passed)
    probe(*arguments)
    if any(isinstance(argument, Tensor) for argument in inner):
        run, arguments = run.launch, inner
    tensors = {place: argument for place, argument in enumerate(arguments) if isinstance(argument, Tensor)}
    return Launch(run, [0 if place in tensors else value for place, value in enumerate(arguments)], tensors, _STREAM)
