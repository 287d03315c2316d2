"""Model families by `model_type`."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from modelzoo.checkpoint import CheckpointError
from modelzoo.models.causal_lm import CausalLM

Family = TypeVar("Family", bound=type[CausalLM])

_families: dict[str, type[CausalLM]] = {}


def register_family(model_type: str) -> Callable[[Family], Family]:
    """A class decorator: build configs with this `model_type` as this `CausalLM` subclass."""

    def register(family: Family) -> Family:
        taken = _families.get(model_type, family)
        # The same name may come again, as when a notebook cell runs twice.
        if (taken.__module__, taken.__qualname__) != (family.__module__, family.__qualname__):
            raise ValueError(f"The model_type '{model_type}' already belongs to {taken.__qualname__}.")
        _families[model_type] = family
        return family

    return register


def family_for(fields: Mapping[str, Any]) -> type[CausalLM]:
    family = _families.get(fields["model_type"])
    if family is None:
        supported = ", ".join(sorted(_families))
        raise CheckpointError(f"Unknown architecture: model_type is '{fields['model_type']}'. Supported: {supported}.")
    # Classifiers and models with their own code reuse a model_type, but compute something else.
    named = fields.get("architectures") or [family.__name__]
    if not {name.lower() for name in named} & {base.__name__.lower() for base in family.__mro__}:
        raise CheckpointError(f"Unknown architecture: the config names {', '.join(named)}, not {family.__name__}.")
    return family
