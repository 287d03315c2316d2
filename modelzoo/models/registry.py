"""Model families by `model_type`."""

from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from typing import Any, TypeVar

from modelzoo.checkpoint import CheckpointError
from modelzoo.models.causal_lm import CausalLM

ENTRY_POINT_GROUP = "modelzoo.families"

Family = TypeVar("Family", bound=type[CausalLM])

_families: dict[str, tuple[type[CausalLM], str]] = {}


def register_family(model_type: str, *, architecture: str | None = None) -> Callable[[Family], Family]:
    """A class decorator: build configs with this `model_type` as this `CausalLM` subclass.

    `architecture` is the name that such configs list under `architectures`, if it is not the class's own.
    """

    def register(family: Family) -> Family:
        if not (isinstance(family, type) and issubclass(family, CausalLM)):
            raise TypeError(f"The family for '{model_type}' must be a subclass of modelzoo.models.CausalLM.")
        taken = _families.get(model_type, (family,))[0]
        # The same name may come again, as when a notebook cell runs twice.
        if (taken.__module__, taken.__qualname__) != (family.__module__, family.__qualname__):
            raise ValueError(f"The model_type '{model_type}' already belongs to {taken.__qualname__}.")
        _families[model_type] = family, architecture or family.__name__
        return family

    return register


def family_for(fields: Mapping[str, Any]) -> type[CausalLM]:
    model_type = fields["model_type"]
    if model_type not in _families:
        _load_plugin(model_type)
    family, architecture = _families[model_type]
    # Classifiers and models with their own code reuse a model_type, but compute something else.
    named = fields.get("architectures") or [architecture]
    if not {name.lower() for name in named} & {architecture.lower(), family.__name__.lower()}:
        raise CheckpointError(f"Unknown architecture: the config names {', '.join(named)}, not {architecture}.")
    return family


def _load_plugin(model_type: str) -> None:
    """Import the installed package, if any, whose entry point is named after `model_type`."""
    plugins = entry_points(group=ENTRY_POINT_GROUP)
    if model_type not in plugins.names:
        supported = ", ".join(sorted({*_families, *plugins.names}))
        raise CheckpointError(f"Unknown architecture: model_type is '{model_type}'. Supported: {supported}.")
    loaded = plugins[model_type].load()
    if model_type not in _families:
        register_family(model_type)(loaded)
