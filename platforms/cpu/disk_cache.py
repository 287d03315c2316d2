"""Keeping compiled kernels on disk. A cache that is damaged or cannot be written costs only the time to compile."""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba.core import caching, ccallback, serialize, sigutils


def cached_cfunc(function: Callable[..., None], signature: Any) -> Any:
    """`numba.cfunc(signature, cache=True)`, which would trust whatever its files hold."""
    compiled = ccallback.CFunc(function, sigutils.normalize_signature(signature), locals={}, options={})
    with suppress(RuntimeError):  # No folder can be written to.
        compiled._cache = _Cache(function)
    compiled.compile()
    return compiled


class _Checksummed(caching.CompileResultCacheImpl):
    """Damage within the machine code would unpickle, and then crash or compute something else."""

    def reduce(self, result: Any) -> tuple[bytes, bytes]:
        content = serialize.dumps(super().reduce(result))
        return hashlib.sha256(content).digest(), content

    def rebuild(self, context: Any, stored: tuple[bytes, bytes]) -> Any:
        digest, content = stored
        return super().rebuild(context, pickle.loads(content)) if hashlib.sha256(content).digest() == digest else None


class _Cache(caching.FunctionCache):
    _impl_class = _Checksummed

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # Unpickling damaged bytes can raise anything.
            with suppress(OSError):
                self.flush()  # Saving reads the index too.
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):  # A full disk, or a damaged index that could not be replaced.
            super().save_overload(signature, result)
