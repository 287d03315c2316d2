"""Importing PyTorch and transformers, which is most of the time to a first token."""

import gc
from importlib import import_module
from types import ModuleType


def import_heavy(name: str) -> ModuleType:
    """Import with the garbage collector paused: it would walk the new objects again and again, to free almost none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return import_module(name)
    finally:
        if was_enabled:
            gc.enable()
