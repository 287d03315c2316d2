"""The user's small layers, such as a norm, compiled to a launch or two in place of one for each operation."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from modelzoo.layers.dispatch import stock

logger = logging.getLogger(__name__)

#: Otherwise Inductor chooses between kernels, which round differently, by timing them.
_OPTIONS = {"deterministic": True, "split_reductions": False, "triton.autotune_pointwise": False}
_compiled: WeakKeyDictionary[type, Callable[..., Any]] = WeakKeyDictionary()


def is_candidate(module: nn.Module) -> bool:
    """A module with children may call the library's kernels, which are better left as they are."""
    return not module._modules and stock.own_code_of(module) is not None and not isinstance(module, nn.Linear)


class Compiler:
    """For modules that are known to be pure. One that fails to compile runs as it is written from then on."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.modules = set(filter(is_candidate, modules))

    def call(self, module: Any, x: Tensor) -> Any:
        if module not in self.modules or type(x) is not Tensor or stock.hook_on(module):
            return module(x)
        if (compiled := _compiled.get(type(module))) is None:
            # PyTorch compiles one code object only a few times.
            compiled = _compiled[type(module)] = _compile(FunctionType(_call.__code__.replace(), globals()))
        rows = x.detach()
        torch._dynamo.maybe_mark_dynamic(rows, 0)
        try:
            return compiled(module, rows)
        except Exception as error:  # If the fault is the module's own, it shows again below.
            logger.info("%s runs uncompiled: %s", type(module).__name__, str(error).partition("\n")[0])
            self.modules -= {each for each in self.modules if type(each) is type(module)}
        return module(x)


@cache
def load() -> None:
    """PyTorch's compiler patches `nn.Module` when it first runs, which later would look like a change to the model."""
    with suppress(Exception):
        torch.compile(lambda: None, backend="eager")()


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, options=_OPTIONS)  # type: ignore[arg-type]


def _call(module: nn.Module, x: Tensor) -> Any:
    return module(x)
