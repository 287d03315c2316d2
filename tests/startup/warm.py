"""What the server that forks the tests' processes does first, so that none of them has to."""

import atexit
import gc
from contextlib import suppress
from importlib import import_module

from numba.core.registry import cpu_target

for name in ("modelzoo.runtime", "modelzoo.platforms.cpu.kernels", "torch._dynamo.backends.common", "pytest", "peft"):
    with suppress(ImportError):
        import_module(name)
cpu_target.target_context.refresh()  # Numba imports the rest of itself when it first loads a kernel.

gc.freeze()  # A collection in a forked process would touch every object, and so copy every page.
atexit.register(gc.unfreeze)
