"""Looking a model over, once per call, for what a replayed graph or a fused plan would skip or freeze."""

import contextlib
import operator
import pickle
import random
from collections import deque
from collections.abc import Hashable, Iterable, Mapping
from itertools import chain, islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from modelzoo.layers.stock import is_trusted_class, settings_of

_ITEMS_COMPARED = 64
_PLACE = (Tensor.data_ptr, Tensor.stride, operator.attrgetter("dtype", "shape"))
_SCALARS = (bool, int, float, str, type(None))


class Snapshot:
    """What some modules and their classes hold, by identity, and where their tensors are. Weights may change in place.

    It is quick enough to check at every call, and keeps what it saw alive.
    """

    def __init__(self, modules: Iterable[nn.Module], *other_classes: type) -> None:
        self._modules = list(modules)
        classes = {base for cls in {*map(type, self._modules), *other_classes} for base in cls.__mro__}
        namespaces: list[Mapping[Any, Any]] = [vars(cls) for cls in classes - {object}]
        for m in self._modules:
            namespaces += (vars(m), m._modules, m._parameters, m._buffers, m._forward_hooks, m._forward_pre_hooks)
        self._views = [namespace.values() for namespace in namespaces]
        self._contents = self._present_contents()
        #: Parameters, buffers and bare tensors alike.
        self.tensors = list(dict.fromkeys(value for value in self._contents if isinstance(value, Tensor)))
        self._strided = [tensor for tensor in self.tensors if tensor.layout == torch.strided]
        self._places = self._present_places()

    def is_current(self) -> bool:
        contents = self._present_contents()
        same = len(contents) == len(self._contents) and all(map(operator.is_, contents, self._contents))
        return same and self._present_places() == self._places

    def _present_contents(self) -> list[Any]:
        return [*map(type, self._modules), *chain.from_iterable(self._views)]

    def _present_places(self) -> list[Hashable]:
        return [*chain.from_iterable(map(read, self._strided) for read in _PLACE)]


def global_interception(device: torch.device) -> str | None:
    """What may make a call of any module on `device` differ from what its class says."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return "a global forward hook is registered"
    return "autocast is on" if torch.is_autocast_enabled(device.type) else None


def python_state(modules: list[nn.Module]) -> Hashable:
    """Changes when running `modules` has left a trace on the host: a count, a saved tensor, a random draw."""
    if not modules:
        return None
    generators = random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().numpy().tobytes()
    return generators, python_values(modules)


def python_values(modules: list[nn.Module]) -> Hashable:
    """The modules' attributes, and the variables that their own classes name, a few levels deep."""
    classes = {cls: None for module in modules for cls in type(module).__mro__}
    values = [value for module in modules for value in (*settings_of(module), *module._buffers.values())]
    members = [member for cls in classes if not is_trusted_class(cls) for member in vars(cls).values()]
    values += members + [
        value for member in members if isinstance(member, FunctionType) for value in _reachable(member)
    ]
    return tuple(_summary(value, 3) for value in values)


def _reachable(function: FunctionType) -> list[Any]:
    """The globals and enclosing variables that `function` names."""
    values = [function.__globals__.get(name) for name in function.__code__.co_names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Not assigned yet.
            values.append(cell.cell_contents)
    return values


def _summary(value: Any, depth: int) -> Hashable:
    if isinstance(value, _SCALARS):
        return value if value == value else "nan"
    if isinstance(value, Tensor):
        # A graph repeats in-place work on the device, but not on the host.
        on_host = value.is_cpu and depth > 0 and not value.is_inference()
        place = (value.data_ptr(), value.stride()) if value.layout == torch.strided else id(value)
        return place, value.dtype, value.shape, on_host and value._version
    if depth == 0 or isinstance(value, nn.Module | type | ModuleType):
        return id(value)
    if isinstance(value, dict | list | tuple | set | deque):
        items = value.values() if isinstance(value, dict) else value
        return len(value), tuple(_summary(item, depth - 1) for item in islice(items, _ITEMS_COMPARED))
    attributes = getattr(value, "__dict__", None)
    return id(value), isinstance(attributes, dict) and _summary(attributes, depth)
