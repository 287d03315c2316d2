"""Places where Python keeps values, each of which can be read, compared and put back."""

import ctypes
import operator
import pickle
import random
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import CellType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

SCALARS = (bool, int, float, complex, str, bytes, type(None))
ABSENT = object()


class Place(NamedTuple):
    """Somewhere that values are kept."""

    read: Callable[[], list[Any]]
    write: Callable[[list[Any]], object]


class Values:
    """What some places hold now."""

    def __init__(self, places: Iterable[Place]) -> None:
        self._held = [(place, place.read()) for place in places]

    def are_current(self) -> bool:
        return all(_are_same(place.read(), held) for place, held in self._held)

    def restore(self) -> None:
        for place, held in self._held:
            if not _are_same(place.read(), held):
                place.write(held)


def _are_same(now: list[Any], held: list[Any]) -> bool:
    if len(now) != len(held):
        return False
    return all(map(operator.is_, now, held)) or all(
        a is b or (type(a) is type(b) and isinstance(a, SCALARS) and a == b) for a, b in zip(now, held, strict=True)
    )


def in_namespace(items: dict[Any, Any], names: Iterable[str] | None = None) -> Place:
    """All of a dict, or only these keys."""
    return _mapping(items, names, items.__setitem__, items.__delitem__)


def in_class(cls: type) -> Place:
    return _mapping(vars(cls), None, partial(setattr, cls), partial(delattr, cls))


def _mapping(items: Mapping[Any, Any], names: Iterable[str] | None, put: Any, drop: Any) -> Place:
    def read() -> list[Any]:
        if names is None:
            return [*items, *items.values()]
        return [*names, *(items.get(name, ABSENT) for name in names)]

    def write(held: list[Any]) -> None:
        wanted = dict(zip(held[: len(held) // 2], held[len(held) // 2 :], strict=True))
        for key in [*wanted, *(() if names is not None else items.keys() - wanted.keys())]:
            if (value := wanted.get(key, ABSENT)) is not items.get(key, ABSENT):
                drop(key) if value is ABSENT else put(key, value)

    return Place(read, write)


def in_collection(items: Any) -> Place:
    def write(held: list[Any]) -> None:
        items.clear()
        items.update(held) if isinstance(items, set) else items.extend(held)

    return Place(lambda: [*items], write)


def in_array(array: np.ndarray) -> Place:
    def write(held: list[Any]) -> None:
        array[...] = np.frombuffer(held[0], array.dtype).reshape(array.shape)

    return Place(lambda: [array.tobytes()], write)


def in_generator(get: Callable[[], Any], put: Callable[[Any], object]) -> Place:
    def read() -> list[Any]:
        state = get()
        return [pickle.dumps((isinstance(state, Tensor), state.numpy() if isinstance(state, Tensor) else state))]

    def write(held: list[Any]) -> None:
        is_tensor, state = pickle.loads(held[0])
        put(torch.from_numpy(state.copy()) if is_tensor else state)

    return Place(read, write)


def state_of_generator(value: Any) -> Place | None:
    if isinstance(value, torch.Generator | np.random.RandomState):
        return in_generator(value.get_state, value.set_state)
    if isinstance(value, np.random.Generator):
        return in_generator(lambda: value.bit_generator.state, partial(setattr, value.bit_generator, "state"))
    return in_generator(value.getstate, value.setstate) if type(value) is random.Random else None


def contents_of(cell: CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # Not assigned yet.
        return [ABSENT]


def address_of(tensor: Tensor) -> list[Any]:
    """A graph repeats in-place work on the device, but freezes a number that it is given from the host."""
    if tensor.layout != torch.strided:
        return []
    is_number = tensor.is_cpu and tensor.numel() == 1 and type(tensor) in (Tensor, nn.Parameter)
    edits = tensor._version if tensor.is_cpu and not tensor.is_inference() else 0
    value = ctypes.string_at(tensor.data_ptr(), tensor.itemsize) if is_number else None
    return [tensor.data_ptr(), edits, value, str(tensor.dtype), *tensor.shape, *tensor.stride()]
