"""Repeating a recorded launch on other tensors of the same layout, with none of the Python that prepared it."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

#: Triton compiles for whether each pointer and integer is a multiple of this.
ALIGNMENT = 16
#: torch.compile's own helpers. They check and allocate tensors in a fraction of the time that Python needs.
_guards: Any = torch._C._dynamo.guards


class Launch(NamedTuple):
    run: Callable[..., object]
    #: All that `run` takes, but with each pointer's own value left out of it.
    arguments: list[Any]
    #: By their places among the arguments.
    tensors: dict[int, Tensor]
    #: On CUDA, the place of the stream.
    stream: int | None = None


class _Recording(threading.local):
    launches: list[Launch] | None = None


noted = _Recording()


@contextmanager
def noted_launches() -> Iterator[list[Launch]]:
    noted.launches = []
    try:
        yield noted.launches
    finally:
        noted.launches = None


def repeat_of(launch: Launch, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Callable[..., Any] | None:
    """A function that launches the same on other inputs, into new outputs, or returns None if they are not alike.

    There is none if the launch read a copy of an input, or if it is unclear which input a pointer came from.
    """
    run, template, tensors, stream = launch
    pointers = [tensor.data_ptr() for tensor in (*inputs, *outputs)]
    used = {place: tensor.data_ptr() for place, tensor in tensors.items()}
    if sorted(used.values()) != sorted(set(pointers)) or len(used) != len(pointers):
        return None
    if any(pointer % ALIGNMENT for pointer in pointers):
        return None
    places = sorted(used, key=lambda place: pointers.index(used[place]))
    input_places = tuple(zip(range(len(inputs)), places, strict=False))
    layouts = [(p, tuple(t.shape), t.stride(), t.dtype) for p, t in zip(places[len(inputs) :], outputs, strict=True)]
    are_alike = _guards.TensorGuards(*inputs, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    device, allocate = (
        inputs[0].get_device(),
        _guards._empty_strided_cpu if stream is None else _guards._empty_strided_cuda,
    )
    if stream is not None:
        current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream

    def repeat(tensors: tuple[Tensor, ...]) -> list[Tensor] | None:
        if not are_alike(*tensors):
            return None
        arguments, results = template.copy(), []
        if stream is not None:
            if current_device() != device:
                return None
            arguments[stream] = current_stream(device)
        for index, place in input_places:
            if (pointer := tensors[index].data_ptr()) % ALIGNMENT:
                return None
            arguments[place] += pointer
        for place, shape, strides, dtype in layouts:
            results.append(result := allocate(shape, strides, dtype))
            arguments[place] += result.data_ptr()
        run(*arguments)
        return results

    return repeat
