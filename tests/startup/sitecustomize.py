"""Run by each process that the tests start. Collecting garbage is a third of the time that imports take."""

import gc

gc.set_threshold(100_000)
