"""The one answer to "is this module as the library wrote it, and if not, why?".

A subclass is stock for as long as it overrides nothing that the library's code uses while it runs.
"""

import gc
import inspect
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from modelzoo.platforms import cpu
from modelzoo.platforms.overrides import override

#: A number that changes whenever the dict does.
dict_version: Callable[[dict[Any, Any]], int] = vars(torch._C._dynamo)["guards"].dict_version

_LIBRARY = ("modelzoo.", "torch.nn.modules.")
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {"constructor_arguments", "_methods", "generation_config"}
#: Of all that `nn.Module` defines, a call goes through only these.
_CALL_PATH = frozenset({"forward", "__call__", "_call_impl", "_compiled_call_impl", "__getattr__", "__getattribute__"})
#: These serve only to build, load or save a model.
_NEVER_IN_A_CALL = frozenset(dir(nn.Module)) - _CALL_PATH | {
    "attention_options", "block_class", "build_decoder", "build_mlp", "build_norm", "config", "initialize",
    "load_weights", "naming", "read_config", "reset_parameters", "save_pretrained", "source_config_class",
    "text_fields", "tie_weights", "__annotate_func__",
}  # fmt: skip


def why_changed(module: nn.Module, apart_from: Collection[str] = ()) -> str | None:
    """What takes part in a call of `module`, beside the library's code, its children and the members named."""
    return why_hooked(module) or own_code_of(module, apart_from)


def why_hooked(module: nn.Module) -> str | None:
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return "has a global hook"
    if torch.is_grad_enabled() and (module._backward_hooks or module._backward_pre_hooks):
        return "has a hook"
    if torch.is_grad_enabled() and torch_module._has_any_global_hook():
        return "has a global hook"
    return hook_on(module)


def hook_on(module: nn.Module) -> str | None:
    return "has a hook" if module._forward_hooks or module._forward_pre_hooks else None


def own_code_of(module: nn.Module, apart_from: Collection[str] = ()) -> str | None:
    """`why_changed`, but for hooks."""
    if torch.compiler.is_compiling():  # The tracer can follow only a rougher look.
        is_patched = "forward" in module.__dict__ or "forward_native" in module.__dict__
        return None if type(module).__module__.startswith(_LIBRARY) and not is_patched else "has code of its own"
    bases = type(module).__mro__
    used, changes = _look_at(bases, tuple(map(dict_version, namespaces_of(bases))))
    for name, change in changes:
        if name not in apart_from:
            return change
    for name, value in vars(module).items():
        if (name in used or name.startswith(_METHODS)) and name not in apart_from and _is_code(value):
            return f"has its own {name}"
    odd = (name for name, tensor in module._parameters.items() if _is_foreign(tensor))
    return next((f"has a {name} of class {type(module._parameters[name]).__name__}" for name in odd), None)


def why_all_changed(device: torch.device) -> str | None:
    """What may make a call of any module on `device` differ from what its class says."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return "a global forward hook is registered"
    if torch._C._len_torch_dispatch_stack() > (cpu.recording.tape is not None):
        return "a dispatch mode is active"
    return "autocast is on" if torch.is_autocast_enabled(device.type) else override()


def holds_user_objects(module: nn.Module) -> bool:
    """Whether its class or an attribute is the user's, though its own call may never use them."""
    return not type(module).__module__.startswith(_LIBRARY) or any(map(_is_foreign, settings_of(module).values()))


def settings_of(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def names_used_by(cls: type) -> frozenset[str]:
    """The members that its bases in the library use while they run."""
    return _look_at(cls.__mro__, tuple(map(dict_version, namespaces_of(cls.__mro__))))[0]


def is_patched(cls: type) -> bool:
    """Whether this is one of the library's classes, and a member has been replaced."""
    if cls is nn.Module:  # Libraries add helpers to it, transformers among them. Only the way into `forward` matters.
        return any(map(_is_foreign, (cls.__call__, cls._call_impl)))
    if cls.__module__.startswith("modelzoo.") and any(_is_borrowed(cls, *member) for member in vars(cls).items()):
        return True
    return cls.__module__.startswith(_LIBRARY) and any(map(_is_foreign, vars(cls).values()))


def is_built_in(method: Any) -> bool:
    return getattr(method, "__globals__", {}).get("__name__", "").startswith("modelzoo.")


def package_of(value: Any) -> str:
    """Where its code is from. A function's globals, unlike its `__module__`, are not disguised by `functools.wraps`."""
    value = value.__func__ if isinstance(value, MethodType) else value
    origin = value.__globals__.get("__name__", "") if isinstance(value, FunctionType) else type(value).__module__
    return origin.partition(".")[0]


def is_replaced(forward_native: Any) -> bool:
    """Whether it was assigned to its class afterwards, as by a monkeypatch."""
    return getattr(forward_native, "as_written", None) is not forward_native


@lru_cache(1024)
def namespaces_of(classes: tuple[type, ...]) -> list[dict[str, Any]]:
    """The dicts themselves, of which `vars` gives only a view."""
    return [gc.get_referents(vars(cls))[0] for cls in classes if cls is not object]


def names_in(member: Any) -> Iterator[str]:
    """The attributes and globals that a method's code names."""
    code = getattr(member, "__code__", member)
    if isinstance(code, CodeType):
        yield from code.co_names
        for constant in code.co_consts:
            yield from names_in(constant)
    for wrapped in filter(None, (getattr(member, name, None) for name in ("fget", "__wrapped__"))):
        yield from names_in(wrapped)


_METHODS = ("forward_", "decline_")


@lru_cache(1024)
def _look_at(bases: tuple[type, ...], versions: tuple[int, ...]) -> tuple[frozenset[str], list[tuple[str, str]]]:
    """The names that the library's classes among `bases` use, and each of those that is changed, with how."""
    ours = [cls for cls in bases if cls.__module__.startswith(_LIBRARY)]
    members = [member for cls in ours if cls is not nn.Module for member in vars(cls).items()]
    used = {each for name, member in members for each in (name, *names_in(member))} - _NEVER_IN_A_CALL | _CALL_PATH
    changes = [("", f"is of the patched class {cls.__name__}") for cls in ours if is_patched(cls)]
    changes += [
        (name, f"is of class {bases[0].__name__}, with its own {name}")
        for cls in bases[:-1]
        if cls not in ours
        for name, member in vars(cls).items()
        if (name in used or name.startswith(_METHODS)) and (_is_code(member) or hasattr(member, "__get__"))
    ]
    return frozenset(used), changes


def _is_borrowed(cls: type, name: str, member: Any) -> bool:
    """Whether a method was written for another place, as in `Gemma2Block.forward = DecoderBlock.forward`."""
    member = getattr(member, "__func__", member)
    if name.startswith("__annotate") or isinstance(member, type) or not callable(member):
        return False
    is_kernel = name.startswith("forward_") and name != "forward_native"  # Classes and platforms share those.
    if not is_kernel and member is getattr(super(cls, cls), name, None):
        return f"def {name}(" in inspect.getsource(cls)  # If not, it was only put back after a patch.
    owner, _, own_name = getattr(member, "__qualname__", "").rpartition(".")
    if is_kernel:
        return not is_built_in(member) or owner not in ("", cls.__qualname__)
    return (owner, own_name) != (cls.__qualname__, name)


def _is_code(value: Any) -> bool:
    return callable(value) or _is_foreign(value)


def _is_foreign(value: Any) -> bool:
    """Whether `value` is code, or an object with code, from outside the library and PyTorch."""
    return package_of(value) not in ("modelzoo", "torch", "builtins", "collections")
