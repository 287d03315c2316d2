"""Looking a model over, for what a replayed graph or a fused plan would skip or freeze."""

import operator
from collections.abc import Hashable, Iterable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from modelzoo.platforms import cpu
from modelzoo.platforms.overrides import override

_PLACE = (Tensor.data_ptr, Tensor.stride, operator.attrgetter("dtype", "shape"))


class Snapshot:
    """What some modules and their classes hold, by identity, and where their tensors are. Weights may change in place.

    It is quick enough to check whenever the caller has run, and keeps what it saw alive.
    """

    def __init__(
        self, modules: Iterable[nn.Module], *other_classes: type, others: Iterable[Mapping[str, Any]] = ()
    ) -> None:
        self._modules = list(modules)
        classes = {base for cls in {*map(type, self._modules), *other_classes} for base in cls.__mro__}
        namespaces: list[Mapping[Any, Any]] = [*others, *(vars(cls) for cls in classes - {object})]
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
    if torch._C._len_torch_dispatch_stack() > (cpu.recording.tape is not None):
        return "a dispatch mode is active"
    return "autocast is on" if torch.is_autocast_enabled(device.type) else override()
