"""Changes to PyTorch's own functions. A kernel calls none of them, so only `forward_native` would follow those."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch._C import _len_torch_function_stack, _pop_torch_function_stack, _push_on_torch_function_stack
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, handle_torch_function

#: The functions with which the layers' reference paths compute.
FUNCTIONAL = ("linear", "embedding", "silu", "gelu", "layer_norm", "dropout", "scaled_dot_product_attention")
TOP_LEVEL = ("rsqrt", "einsum", "tanh", "erf", "addcmul")
#: The default device's mode, and batch invariance, which the kernels heed by themselves.
_HEEDED_MODES = ("torch.utils._device", "modelzoo.platforms.invariance")

_functional, _top_level = itemgetter(*FUNCTIONAL), itemgetter(*TOP_LEVEL)
_OF_FUNCTIONAL, _OF_TORCH = vars(F), vars(torch)
#: The functions when they were last seen, and which of them was patched.
_last_seen: tuple[Any, Any, str | None] = (None, None, None)


def override() -> str | None:
    """What makes PyTorch's functions compute something else in this thread at present, if anything does."""
    global _last_seen
    if is_compiling():  # Layers then become PyTorch's operators or our own.
        return None
    if _len_torch_function_stack() and (modes := function_modes()):
        return f"the mode {type(modes[-1]).__name__} is active"
    seen, functional, top_level = _last_seen, _functional(_OF_FUNCTIONAL), _top_level(_OF_TORCH)
    if functional != seen[0] or top_level != seen[1]:
        names = [*(f"torch.nn.functional.{name}" for name in FUNCTIONAL), *(f"torch.{name}" for name in TOP_LEVEL)]
        patched = (name for name, found in zip(names, functional + top_level, strict=True) if _is_patch(name, found))
        _last_seen = seen = functional, top_level, next((f"{name} is patched" for name in patched), None)
    return seen[2]


def function_modes() -> list[TorchFunctionMode]:
    """The user's, outermost first."""
    return [mode for mode in _get_current_function_mode_stack() if not _is_heeded(mode)]


@contextmanager
def only_modes(modes: Sequence[TorchFunctionMode] = ()) -> Iterator[None]:
    """Within the block, these are the user's function modes."""
    before = _get_current_function_mode_stack()
    try:
        _set_modes([*filter(_is_heeded, before), *modes])
        yield
    finally:
        _set_modes(before)


def dispatching(function: Any) -> Any:
    """For a mode's handler: the function that has come to it.

    PyTorch's Python functions pass themselves on by name. After a monkeypatch, the patch would so be applied twice.
    """
    if _is_foreign(function):
        dispatcher = sys._getframe(2)
        caller = dispatcher.f_back if dispatcher.f_code is handle_torch_function.__code__ else None
        if caller is not None and not caller.f_code.co_freevars:
            return FunctionType(caller.f_code, caller.f_globals)
    return function


def _is_foreign(function: Any) -> bool:
    if isinstance(function, FunctionType):
        return not function.__globals__.get("__name__", "").startswith("torch.")
    return not type(function).__module__.startswith(("builtins", "torch"))


def _is_heeded(mode: TorchFunctionMode) -> bool:
    return type(mode).__module__ in _HEEDED_MODES or getattr(mode, "only_watches", False)


def _set_modes(modes: Sequence[TorchFunctionMode]) -> None:
    while _len_torch_function_stack():
        _pop_torch_function_stack()
    for mode in modes:
        _push_on_torch_function_stack(mode)


def _is_patch(name: str, function: Any) -> bool:
    # A function's globals, unlike its __module__, are not disguised by functools.wraps.
    origin = getattr(function, "__globals__", {}).get("__name__", "")
    is_pytorchs = isinstance(function, BuiltinFunctionType) or origin in ("torch.functional", "torch.nn.functional")
    return not is_pytorchs or function.__name__ != name.rpartition(".")[2]
