"""A set of kernels imports its compiler or its vendor's library only when a layer first runs one of them."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any


def submodules_of(package: str) -> Callable[[str], Any]:
    """A package's `__getattr__`. An import statement in each call would cost a microsecond."""

    def imported(name: str) -> Any:
        if name.startswith("_") or find_spec(f"{package}.{name}") is None:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return import_module(f"{package}.{name}")

    return imported
