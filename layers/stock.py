"""Whether a module and its class are as the library wrote them."""

from functools import cache
from types import FunctionType, MethodType
from typing import Any

from torch import nn

_TRUSTED = ("modelzoo.", "torch.nn.modules.")
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {"constructor_arguments", "_methods", "generation_config"}


class PatchedClasses:
    """`cls in patched`: whether a class or one of its bases is not as the library wrote it. Each is looked at once."""

    def __init__(self) -> None:
        self._is_trusted = cache(is_trusted_class)

    def __contains__(self, cls: type) -> bool:
        return not all(map(self._is_trusted, cls.__mro__))


def interception(module: nn.Module, patched: PatchedClasses) -> str | None:
    """What may make a call of `module` differ from its class as the library wrote it."""
    if module._forward_hooks or module._forward_pre_hooks:
        return "has a hook"
    if type(module) in patched:
        return "is of a patched class"
    return next((f"has a patched {name}" for name, value in vars(module).items() if callable(value)), None)


def with_user_code(modules: list[nn.Module]) -> list[nn.Module]:
    """The modules that run code from outside the library: subclasses, and patched instances or classes."""
    patched = PatchedClasses()
    known = {cls for cls in set(map(type, modules)) if cls not in patched}
    return [module for module in modules if type(module) not in known or any(map(_is_foreign, settings_of(module)))]


def settings_of(module: nn.Module) -> list[Any]:
    return [value for name, value in vars(module).items() if name not in _BOOKKEEPING]


def is_trusted_class(cls: type) -> bool:
    if cls is nn.Module:  # Libraries add helpers to it, transformers among them. Only the way into `forward` matters.
        return not any(map(_is_foreign, (cls.__call__, cls._call_impl)))
    if cls.__module__.startswith("modelzoo.") and any(_is_borrowed(cls, *member) for member in vars(cls).items()):
        return False
    return cls is object or (cls.__module__.startswith(_TRUSTED) and not any(map(_is_foreign, vars(cls).values())))


def _is_borrowed(cls: type, name: str, member: Any) -> bool:
    """Whether a method was written for another place, as in `Gemma2Block.forward = DecoderBlock.forward`."""
    member = getattr(member, "__func__", member)
    if name.startswith("__annotate") or isinstance(member, type) or not callable(member):
        return False
    sources = (name, "forward_cuda") if name in ("forward_hip", "forward_xpu") else (name,)
    return getattr(member, "__qualname__", None) not in [f"{cls.__qualname__}.{source}" for source in sources]


def _is_foreign(value: Any) -> bool:
    """Whether `value` is code, or an object with code, from outside the library and PyTorch."""
    if isinstance(value, MethodType):
        value = value.__func__
    # A function's globals, unlike its __module__, are not disguised by functools.wraps.
    origin = value.__globals__.get("__name__", "") if isinstance(value, FunctionType) else type(value).__module__
    return origin.partition(".")[0] not in ("modelzoo", "torch", "builtins", "collections")
