"""Modules that `parts=` can replace."""

from typing import Any, Self

from torch import nn


class Swappable(nn.Module):
    """Remembers its constructor's arguments, so that a replacement can be built with the same ones."""

    #: The `parts=` key that selects every module of this kind. Without one, only a name pattern selects it.
    slot: str | None = None
    constructor_arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        vars(module)["constructor_arguments"] = (args, kwargs)
        return module
