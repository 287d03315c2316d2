"""Noticing quickly that modules have changed, which a replayed graph or a fused launch would not."""

import operator
from collections.abc import Hashable, Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from modelzoo.layers.dispatch.stock import dict_version, namespaces_of

_guards: Any = torch._C._dynamo.guards


class Snapshot:
    """What some modules and their classes hold, by identity, and where their tensors are. Weights may change in place.

    It is quick enough to check after each token of a stream, and keeps what it saw alive.
    """

    def __init__(
        self,
        modules: Iterable[nn.Module],
        *other_classes: type,
        others: Iterable[dict[str, Any]] = (),
        but_hooks_of: nn.Module | None = None,
    ) -> None:
        self._modules = list(modules)
        classes = {base for cls in {*map(type, self._modules), *other_classes} for base in cls.__mro__}
        own: list[Any] = [
            namespace for m in self._modules for namespace in (vars(m), m._modules, m._parameters, m._buffers)
        ]
        hooked = (m for m in self._modules if m is not but_hooks_of)
        own += [hooks for m in hooked for hooks in (m._forward_hooks, m._forward_pre_hooks)]
        self._empty = [each for each in own if not each]
        self._filled = [*filter(None, own), *others, *namespaces_of(tuple(classes))]
        self._versions = list(map(dict_version, self._filled))
        self._classes, self._contents = list(map(type, self._modules)), self._present_contents()
        #: Parameters, buffers and bare tensors alike.
        self.tensors = list(dict.fromkeys(each for each in self._contents if isinstance(each, Tensor)))
        self._strided = [tensor for tensor in self.tensors if tensor.layout == torch.strided]
        self._addresses, self._layouts = list(map(Tensor.data_ptr, self._strided)), self._present_layouts()
        self._guard = _guards.TensorGuards(*self._strided, dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def is_current(self) -> bool:
        """torch.compile's helpers answer quickly, but also report a value that was put back, or a gradient's switch."""
        if any(self._empty) or list(map(type, self._modules)) != self._classes:
            return False
        if (versions := list(map(dict_version, self._filled))) != self._versions:
            if not _are_identical(self._present_contents(), self._contents):
                return False
            self._versions = versions
        if list(map(Tensor.data_ptr, self._strided)) != self._addresses:
            return False
        return self._guard.check(*self._strided) or self._present_layouts() == self._layouts

    def _present_contents(self) -> list[Any]:
        return [*chain.from_iterable(namespace.values() for namespace in self._filled)]

    def _present_layouts(self) -> list[Hashable]:
        return [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in self._strided]


def _are_identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
