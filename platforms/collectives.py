"""Summing and gathering plain tensors over the ranks of a group."""

from __future__ import annotations

import atexit
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from modelzoo.platforms.switches import switches

#: How long a rank waits for the others within a step.
TIMEOUT = timedelta(minutes=2)
#: Between steps, a rank may have to wait while another downloads or saves a checkpoint.
_HOST_TIMEOUT = timedelta(minutes=30)
_host_groups: WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = WeakKeyDictionary()
# Dropping a group joins its threads. One that is still freeing a tensor when Python shuts down aborts the process.
atexit.register(_host_groups.clear)


class CollectiveError(RuntimeError, ConnectionError):
    """The ranks could not exchange something."""


@contextmanager
def naming_failures() -> Iterator[None]:
    try:
        yield
    except (CollectiveError, torch.OutOfMemoryError):
        raise
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0]
        raise CollectiveError(f"A collective failed, as when another rank ends or stops answering: {reason}") from error


def host_group(group: dist.ProcessGroup, timeout: timedelta = _HOST_TIMEOUT) -> dist.ProcessGroup:
    """The same ranks over gloo, which waits for no device and notices at once when a process ends."""
    if group not in _host_groups:
        ranks = dist.get_process_group_ranks(group)
        with naming_failures():
            _host_groups[group] = dist.new_group(ranks, timeout, "gloo", use_local_synchronization=True)
    return _host_groups[group]


def sum_into(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """The sum of every rank's `x`, written over it if it is dense: gloo would corrupt the neighbours of a view."""
    x = x.contiguous()
    if switches.batch_invariant and group.size() > 2:
        # A back end orders a sum by the size of the message, and by each element's place in it.
        first, *others = gather(x, group)
        return x.copy_(sum(others, first if x.itemsize > 2 else first.float()))
    with naming_failures():
        dist.all_reduce(x, group=group)
    return x


def gather(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Every rank's `x`, stacked."""
    out = x.new_empty(group.size() * x.numel())
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    with naming_failures():
        all_gather(out, x.contiguous().view(-1), group=group)
    return out.view(group.size(), *x.shape)


def gather_columns(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Every rank's `x`, joined along the last dimension."""
    return gather(x, group).movedim(0, -2).flatten(-2)


def backend_of(group: dist.ProcessGroup, device: torch.device) -> str | None:
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    return backends.get(device.type)


def wait_for(event: torch.Event, group: dist.ProcessGroup) -> None:
    """PyTorch does not watch the collectives in a replayed graph, which would wait for a lost rank for ever."""
    deadline = time.monotonic() + TIMEOUT.total_seconds()
    while not event.query():
        if time.monotonic() > deadline:
            group.abort()
            raise CollectiveError(f"A step has not ended in {TIMEOUT.total_seconds():g} s: another rank has stopped.")
        time.sleep(0)
