"""Model families by `model_type`."""

from collections.abc import Callable, Iterator, Mapping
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


def family_for(fields: Mapping[str, Any], has_code: Callable[[str], bool] | None = None) -> type[CausalLM]:
    """`has_code` says whether the checkpoint has a class that its `auto_map` names."""
    model_type = fields["model_type"]
    if model_type not in _families:
        _load_plugin(model_type)
    family, architecture = _families[model_type]
    # Classifiers and models with their own code reuse a model_type, but compute something else.
    named = fields.get("architectures") or [architecture]
    if not {name.removeprefix("FSDP").lower() for name in named} & _class_names(family, architecture):
        raise CheckpointError(
            f"Unknown architecture: the config names {', '.join(named)}, not {architecture}. If that computes the "
            f"same, pass overrides={{'architectures': ['{architecture}']}}."
        )
    # A user's family may well be a port of such code.
    if has_code and family.__module__.startswith("modelzoo.") and (own := next(filter(has_code, _code(fields)), None)):
        raise CheckpointError(
            f"The checkpoint's model is its own code, {own}, which is never run. If that computes what {architecture} "
            "does, or your parts= make up the difference, pass overrides={'auto_map': None}."
        )
    return family


def _class_names(family: type[CausalLM], architecture: str) -> set[str]:
    """Those of the language model and of its decoder, which is all of it if the head is tied."""
    stems = (architecture.partition("For")[0], family.source_config_class.__name__.removesuffix("Config"))
    return {name.lower() for name in (architecture, family.__name__, *(f"{stem}Model" for stem in stems))}


def _code(fields: Mapping[str, Any]) -> Iterator[str]:
    """The classes in `auto_map` that may have saved the checkpoint."""
    named = [name.removeprefix("FSDP") for name in fields.get("architectures") or ()]
    for auto_class, reference in (fields.get("auto_map") or {}).items():
        if auto_class.startswith("AutoModel") and (not named or reference.rpartition(".")[2] in named):
            yield reference


def _load_plugin(model_type: str) -> None:
    """Import the installed package, if any, whose entry point is named after `model_type`."""
    plugins = entry_points(group=ENTRY_POINT_GROUP)
    if model_type not in plugins.names:
        supported = ", ".join(sorted({*_families, *plugins.names}))
        raise CheckpointError(f"Unknown architecture: model_type is '{model_type}'. Supported: {supported}.")
    loaded = plugins[model_type].load()
    if model_type not in _families:
        register_family(model_type)(loaded)
