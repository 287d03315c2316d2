"""AMD's aiter library, whose norms the HIP platform runs on request. Only the submodules import it."""

import warnings
from importlib import import_module
from typing import Any

_FUNCTIONS = ("rmsnorm2d_fwd", "rmsnorm2d_fwd_with_add", "layernorm2d_fwd")


def load() -> Any:
    """The module `norms`, or None with a warning. An unrelated package on PyPI has the same name."""
    try:
        library = import_module("aiter")
        for name in _FUNCTIONS:
            getattr(library, name)
    except Exception as error:  # It builds kernels as it is imported, which can fail in any way.
        warnings.warn(f"Triton's norms run in place of aiter's, which need amd-aiter: {error!r}", stacklevel=2)
        return None
    return import_module(f"{__name__}.norms")
