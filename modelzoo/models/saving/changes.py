"""What has been done to a model since it was built, and would be lost if it were saved."""

import dis
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from modelzoo.checkpoint.layout import unwrapped
from modelzoo.checkpoint.reading import listing
from modelzoo.layers import Swappable
from modelzoo.layers.dispatch.stock import is_patched, names_in, package_of
from modelzoo.layers.rope.schemes import RopeScheme
from modelzoo.models.loading.parts import is_within
from modelzoo.models.parallel.gathering import built_class

_NOT_ARITHMETIC = {
    "training", "dropout", "jitter", "gradient_checkpointing", "layer_index", "padding_idx", "slot", "shardable",
    "constructor_arguments",
}  # fmt: skip
_PLAIN = (type(None), int, float, str, tuple, torch.dtype, RopeScheme)
#: Their wrappers and hooks move, cast, shard or compile a model, and leave it the same function.
_TRAINING_LIBRARIES = ("torch", "accelerate", "deepspeed")
_LIBRARY = ("modelzoo.", "torch.")
_ABSENT = object()


@dataclass(frozen=True)
class Record:
    """All of a module that decides what it computes, but for the values in its state dict."""

    cls: type
    shapes: dict[str, torch.Size]
    #: Plain values, functions, and the tensors that no state dict holds.
    settings: dict[str, Any]
    hook_ids: frozenset[int]


def record(model: nn.Module) -> dict[str, Record]:
    """By the module's name."""
    shapes: dict[str, dict[str, torch.Size]] = {}
    for name, tensor in model.state_dict().items():
        owner, _, attribute = unwrapped(name).rpartition(".")
        shapes.setdefault(owner, {})[attribute] = tensor.shape
    return {
        name: Record(
            built_class(module),
            shapes.get(name, {}),
            dict(_settings(module, is_root=not name)),
            frozenset({*module._forward_hooks, *module._forward_pre_hooks}),
        )
        for name, module in modules_of(model).items()
    }


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    """By name, with each module in the place of the wrapper around it."""
    return {unwrapped(name): module for name, module in model.named_modules(remove_duplicate=False)}


def custom_modules(model: nn.Module, built: dict[str, Record], replaced: list[str]) -> dict[str, str]:
    """The class of each module that `parts=` or an assignment has replaced. Raises for any other change."""
    modules, now = modules_of(model), record(model)
    swapped = [name for name in now if name in built and now[name].cls is not built[name].cls]
    _refuse_what_has_a_remedy(modules, built, swapped)
    # Only what `parts=` can put back.
    assigned = [
        name
        for name in swapped
        if name in replaced or (issubclass(built[name].cls, Swappable) and not is_within(name, replaced))
    ]
    kept = [name for name in built | now if not is_within(name, assigned)]
    if differing := [change for name in kept for change in _differences(name, built, now)]:
        _refuse(
            f"The model no longer fits its config, so it would not load as it is now: {listing(differing)}",
            "Build it with overrides= or parts= instead of changing these, and copy the weights over with "
            "load_weights. A tensor that changes belongs in a parameter or a persistent buffer",
        )
    outermost = [name for name in assigned if not is_within(name.rpartition(".")[0], assigned)]
    classes = {name: now[name].cls for name in now if name in replaced or name in outermost}
    return {name: f"{cls.__module__}.{cls.__qualname__}" for name, cls in classes.items()}


def is_for_training(function: Any) -> bool:
    return package_of(getattr(function, "func", function)) in _TRAINING_LIBRARIES


def _settings(module: nn.Module, is_root: bool) -> Iterator[tuple[str, Any]]:
    unsaved = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
    for name, value in (vars(module) | unsaved).items():
        # Trainers keep notes on the model itself, and replace methods such as `to`.
        if name != "forward" and (hasattr(nn.Module, name) or (is_root and name != "config")):
            continue
        if callable(value):
            if not _is_own_method(module, name, value):
                yield name, value
        elif name.startswith("_") or name in _NOT_ARITHMETIC:
            continue
        elif isinstance(value, Tensor):
            yield name, value.detach().clone()
        elif is_root or _is_plain(value):
            yield name, value


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, _PLAIN)


def _is_own_method(module: nn.Module, name: str, value: Any) -> bool:
    """Whether it is only the class's method: put back after a patch, or wrapped for training."""
    while (value := getattr(value, "__func__", value)) is not getattr(type(module), name, None):
        if not is_for_training(value) or not hasattr(value, "__wrapped__"):
            return False
        value = value.__wrapped__
        if getattr(value, "__self__", module) is not module:
            return False
    return getattr(vars(module)[name], "__self__", module) is module


def _refuse_what_has_a_remedy(modules: dict[str, nn.Module], built: dict[str, Record], swapped: list[str]) -> None:
    if adapted := [name for name in swapped if type(modules[name]).__module__.startswith("peft.")]:
        _refuse(
            f"The model holds peft's layers, which no checkpoint has a place for: {listing(adapted)}",
            "Save the adapter with the peft model's save_pretrained, or save what its merge_and_unload() returns",
        )
    if parametrized := [name for name in swapped if parametrize.is_parametrized(modules[name])]:
        _refuse(
            f"These modules are parametrized: {listing(parametrized)}",
            "Make that permanent with torch.nn.utils.parametrize.remove_parametrizations",
        )
    known = {name: (module, built[name]) for name, module in modules.items() if name in built and name not in swapped}
    if pruned := [
        name
        for name, (now, was) in known.items()
        if any(hasattr(now, f"{t}_mask") and t in vars(now) for t in was.shapes)
    ]:
        _refuse(f"These modules are pruned: {listing(pruned)}", "Make that permanent with torch.nn.utils.prune.remove")
    classes = dict.fromkeys(cls for module in modules.values() for cls in built_class(module).__mro__)
    patched = [cls.__name__ for cls in classes if cls.__module__.startswith("modelzoo.") and is_patched(cls)]
    patched += [
        f"{name}.{method}".lstrip(".")
        for name, (module, was) in known.items()
        for method, value in _settings(module, is_root=not name)
        if callable(value) and _shadows(was.cls, method) and not _same(value, was.settings.get(method))
    ]
    if patched:
        _refuse(
            f"A checkpoint holds no code, and these are patched: {listing(patched)}",
            "Undo the patch while you save, or put it in a subclass and pass that in parts=",
        )


def _shadows(cls: type, name: str) -> bool:
    return hasattr(cls, name) or name.startswith("forward_")


def _differences(name: str, built: dict[str, Record], now: dict[str, Record]) -> Iterator[str]:
    if name not in built:
        # A module that nothing calls, such as a loss, does no harm.
        parent = now[name.rpartition(".")[0]].cls
        if now[name].shapes or issubclass(parent, nn.ModuleList | nn.Sequential):
            yield name
        return
    if name not in now or now[name].cls is not built[name].cls:
        yield name or "the model's class"
        return
    was, current = built[name], now[name]
    changed = [key for key in was.shapes | current.shapes if was.shapes.get(key) != current.shapes.get(key)]
    for key in was.settings | current.settings:
        if key in was.settings or _shadows(was.cls, key):
            before = was.settings[key] if key in was.settings else getattr(was.cls, key, None)
            if not _same(current.settings.get(key, _ABSENT), before) and key not in _working_state(was.cls):
                changed.append(key)
    yield from (f"{name}.{key}".lstrip(".") for key in dict.fromkeys(changed))


def _same(now: Any, before: Any) -> bool:
    if not isinstance(now, Tensor) or not isinstance(before, Tensor):
        return not isinstance(now, Tensor) and not isinstance(before, Tensor) and bool(now is before or now == before)
    if before.is_meta:
        return True
    # `model.to` casts buffers, and another device may round a derived value the other way.
    now, before = now.to_dense(), before.to(now.device, now.dtype).to_dense()
    return now.shape == before.shape and torch.allclose(now, before, rtol=1e-6, atol=0, equal_nan=True)


@cache
def _working_state(cls: type) -> set[str]:
    """The attributes that a user's class assigns while it runs, such as caches and counters."""
    methods = [(base, name, f) for base in cls.__mro__ for name, f in vars(base).items() if type(f) is FunctionType]
    reached = {name for _, name, _ in methods if name.startswith("forward") or name == "cos_sin"}
    while more := {used for _, name, f in methods if name in reached for used in names_in(f)} - reached:
        reached |= more
    own = [f for base, name, f in methods if name in reached and not base.__module__.startswith(_LIBRARY)]
    return {step.argval for f in own for step in dis.get_instructions(inspect.unwrap(f)) if step.opname == "STORE_ATTR"}


def _refuse(cause: str, remedy: str) -> None:
    raise ValueError(f"{cause}. {remedy}. torch.save(model.state_dict(), file) keeps the tensors as they are.")
