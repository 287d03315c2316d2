"""`parts=`: replacing a built model's modules by slot or by name."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from pkgutil import resolve_name

from torch import nn

from modelzoo.layers import Attention, MultiPlatformOp, Swappable, TokenAttention
from modelzoo.layers.dispatch.op import KernelOp
from modelzoo.models.loading.storage import defer_like

Part = Callable[..., nn.Module]
#: A class, a factory, or the dotted name of either.
Parts = Mapping[str, Part | str]


def apply_parts(model: nn.Module, parts: Parts, *, defers_matrices: bool = False) -> list[str]:
    """Replace the modules that `parts` selects, outermost first, and return their names.

    Only the model's own modules are candidates, never those that a part adds, so a part may wrap its built-in.
    With `defers_matrices`, a part gives up the storage of each matrix for which its built-in had none.
    """
    factories = {key: _resolved(key, part) for key, part in parts.items()}
    stock = {name: (type(module), _slot(name, module)) for name, module in model.named_modules() if name}
    replaced: dict[str, str] = {}
    matched = set()
    for name, (builtin, slot) in stock.items():
        module = _submodule(model, name)
        if type(module) is not builtin or not isinstance(module, Swappable):
            continue  # An enclosing part has put something of its own here.
        # A `*` also matches dots, but `model.layers.*` means the blocks and not everything inside them.
        enclosing = {key for outer, key in replaced.items() if name.startswith(f"{outer}.")}
        keys = [key for key in factories if key not in enclosing and (key == slot or fnmatchcase(name, key))]
        if keys:
            matched.update(keys)
            key = max(reversed(keys), key=lambda key: (key == name, key != slot))
            model.set_submodule(name, part := _build(key, factories[key], name, module))
            if defers_matrices:
                defer_like(part, module)
            replaced[name] = key
    for key in factories:
        if key not in matched:
            slots = ", ".join(sorted({slot for _, slot in stock.values() if slot}))
            raise ValueError(
                f"The parts key '{key}' matches no replaceable module. Use a name pattern or one of: {slots}."
            )
    return list(replaced)


def is_within(name: str, modules: Mapping[str, object] | list[str]) -> bool:
    """Whether `name` is one of `modules`, or something inside one."""
    return any(name == module or name.startswith(f"{module}.") for module in modules)


def _slot(name: str, module: nn.Module) -> str | None:
    return "qk_norm" if name.endswith((".q_norm", ".k_norm")) else getattr(module, "slot", None)


def _resolved(key: str, part: Part | str) -> Part:
    if isinstance(part, str):
        try:
            part = resolve_name(part)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"The part '{part}' for '{key}' could not be imported: {error}") from error
    if isinstance(part, nn.Module) or not callable(part):
        raise TypeError(f"The part for '{key}' must be a class or a factory, not a {type(part).__name__} instance.")
    return part


def _submodule(model: nn.Module, name: str) -> nn.Module | None:
    try:
        return model.get_submodule(name)
    except AttributeError:
        return None


def _build(key: str, part: Part, name: str, builtin: Swappable) -> nn.Module:
    if isinstance(part, type) and (other := _other_builtin(part, type(builtin))):
        raise TypeError(
            f"The part {part.__name__} derives from {other.__name__}, but {name} is a {type(builtin).__name__}, "
            f"whose arithmetic would be lost. Subclass {type(builtin).__name__}, or pass a factory if you mean it."
        )
    args, kwargs = builtin.constructor_arguments
    try:
        module = part(*args, **kwargs)
    except TypeError as error:
        arguments = ", ".join([*map(repr, args), *(f"{keyword}={value!r}" for keyword, value in kwargs.items())])
        raise TypeError(f"The part for '{key}' could not be built for {name} from ({arguments}): {error}") from error
    if not isinstance(module, nn.Module):
        raise TypeError(f"The part for '{key}' returned a {type(module).__name__}, not an nn.Module.")
    return module


def _other_builtin(part: type, replaced: type) -> type | None:
    """The library class that `part` takes its arithmetic from, if that is not the class it replaces."""
    nearest = next((base for base in part.__mro__ if base.__module__.startswith("modelzoo.")), None)
    if nearest in (None, Swappable, MultiPlatformOp, KernelOp):
        return None
    nearest = Attention if nearest is TokenAttention else nearest  # The same arithmetic, in stages.
    # `replaced` may be a user's own class, from their family, which then has library classes among its bases.
    return None if nearest is replaced or (issubclass(part, replaced) and nearest in replaced.__mro__) else nearest
