"""How much of the host's memory this process may use. Linux grants more, and then kills the process that touches it."""

import math
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def capacity() -> float:
    return min(psutil.virtual_memory().total, _container_limit()) + psutil.swap_memory().total


def free_bytes() -> int:
    available, limit = psutil.virtual_memory().available, _container_limit()
    if limit == math.inf:
        return available
    # Cached files count as used too, but give way.
    used = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
    return min(available, max(int(limit) - int(used["anon"]) - int(used["shmem"]), 0))


def _container_limit() -> float:
    file = _CGROUP / "memory.max"
    return float(file.read_text().replace("max", "inf")) if file.exists() else math.inf
