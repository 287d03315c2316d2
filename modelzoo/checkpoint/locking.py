"""Taking turns at a folder, so that neither two saves nor a save and a load give a mixture of two models."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from modelzoo.checkpoint.source import CONFIG, GENERATION_CONFIG, CheckpointError

_LOCK = ".modelzoo.lock"
_MODEL_FILES = (CONFIG, GENERATION_CONFIG, "model*.safetensors*", "pytorch_model*.bin*")

Loaded = TypeVar("Loaded")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system releases the lock of a process that dies."""
    with FileLock(folder / _LOCK):
        try:
            yield
        finally:
            # While it is held, so that a waiter finds its file gone and starts again. Windows removes it on release.
            with suppress(OSError):
                (folder / _LOCK).unlink()


def load_one_version(folder: Path, load: Callable[[], Loaded], *, repeats: bool) -> Loaded:
    """What `load` gives while no save replaces the folder's files.

    Most loads meet no save, and many folders are read-only, so only a second attempt takes the lock.
    """
    loaded = _undisturbed(folder, load)
    if not loaded and repeats and os.access(folder, os.W_OK):
        gc.collect()  # Two models may not fit.
        with locked(folder):
            loaded = _undisturbed(folder, load, has_lock=True)
    if not loaded:
        raise CheckpointError(f"A save into {folder} was under way while it was being loaded. Load it again.")
    return loaded[0]


def _undisturbed(folder: Path, load: Callable[[], Loaded], has_lock: bool = False) -> list[Loaded]:
    """Its result, or nothing if a save got in the way."""
    before = _versions(folder)
    try:
        loaded = load()
    except Exception:
        is_swapping = not has_lock and CONFIG not in before and (folder / _LOCK).exists()
        if is_swapping or _versions(folder) != before:
            return []
        raise
    return [loaded] if _versions(folder) == before else []


def _versions(folder: Path) -> dict[str, tuple[int, int, int]]:
    versions = {}
    for file in (file for pattern in _MODEL_FILES for file in folder.glob(pattern)):
        with suppress(FileNotFoundError):
            status = file.stat()
            versions[file.name] = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return versions
