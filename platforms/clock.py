"""Timing work on a device by the wall clock, so that Python's share counts."""

import statistics
import time
from collections.abc import Callable

import torch

from modelzoo.platforms.selection import platform_for


def now(device: torch.device) -> float:
    """The time at which the work queued on `device` has ended."""
    if (done := platform_for(device).record_event(device)) is not None:
        done.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], object], device: torch.device, repeats: int = 5, at_least: float = 0) -> float:
    """The median time of `work` after a call to warm up, over so many repeats and so many seconds in all."""
    times: list[float] = []
    while len(times) <= repeats or sum(times[1:]) < at_least:
        start = now(device)
        work()
        times.append(now(device) - start)
    return statistics.median(times[1:])
