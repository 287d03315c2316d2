"""Run by each process that the tests start. Collecting garbage is a third of the time that imports and exits take."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
