"""Joining the other processes that run a model, and what they settle between them on the host."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist

from modelzoo.platforms import collectives
from modelzoo.platforms.selection import platform_for

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")


def join(size: int, device: torch.device) -> tuple[dist.ProcessGroup, torch.device]:
    """The launcher's group, which must have `size` ranks, and this rank's own device of that type."""
    started = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if started != size:
        advice = (
            "pass mesh= to say which belong together" if started > size else f"use torchrun --nproc-per-node {size}"
        )
        raise ValueError(f"tensor_parallel={size} needs {size} processes, and {started} were started: {advice}.")
    if device.type not in ("cpu", "meta"):
        device = _own_device(device)
    if not dist.is_initialized():
        dist.init_process_group(platform_for(device).distributed_backend, timeout=collectives.TIMEOUT)
        atexit.register(_leave)
    assert dist.group.WORLD is not None
    return dist.group.WORLD, device


def group_of_mesh(mesh: DeviceMesh) -> dist.ProcessGroup:
    if not hasattr(mesh, "get_group"):
        raise TypeError(f"mesh must be a DeviceMesh, not a {type(mesh).__name__}.")
    if mesh.ndim > 1 and "tp" not in (mesh.mesh_dim_names or ()):
        raise ValueError(f"A mesh of {mesh.ndim} dimensions needs one named 'tp'. Or pass that dimension alone.")
    return mesh.get_group("tp" if mesh.ndim > 1 else None)


def exchange(group: dist.ProcessGroup, topic: str, value: T) -> list[T]:
    """Every rank's `value`."""
    messages: list[Any] = [None] * group.size()
    with torch.device("cpu"), collectives.naming_failures():
        dist.all_gather_object(messages, (topic, value), collectives.host_group(group))
    if len(topics := dict.fromkeys(topic for topic, _ in messages)) > 1:
        raise RuntimeError(f"The ranks must make the same calls, but they have come to: {'; '.join(topics)}.")
    return [value for _, value in messages]


def agree(group: dist.ProcessGroup, topic: str, value: object) -> None:
    """Raise on every rank unless all have the same `value`. Their sums would mix unrelated tokens."""
    first, *others = exchange(group, topic, value)
    if differing := [rank for rank, other in enumerate(others, 1) if other != first]:
        raise ValueError(f"Ranks 0 and {differing[0]} differ in {topic}. Every rank of a model must be given the same.")


def run_on_first(group: dist.ProcessGroup, topic: str, action: Callable[[], T]) -> T | None:
    """Rank 0 acts and gets the result, while the others wait. Its error is raised on all."""
    try:
        result = action() if group.rank() == 0 else None
    except Exception as error:
        is_plain = type(error).__module__ == "builtins"  # Others may not survive pickling.
        exchange(group, topic, error if is_plain else RuntimeError(f"Rank 0 failed at {topic}: {error}"))
        raise
    if (failure := exchange(group, topic, None)[0]) is not None:
        raise failure
    return result


def share_random_state(group: dist.ProcessGroup, device: torch.device) -> None:
    """Give every rank the state of rank 0's generators, so that what they compute side by side stays equal."""
    module = None if device.type in ("cpu", "meta") else torch.get_device_module(device)
    states = torch.get_rng_state(), None if module is None else module.get_rng_state(device)
    on_host, on_device = exchange(group, "the random state", states)[0]
    torch.set_rng_state(on_host)
    if module is not None:
        module.set_rng_state(on_device, device)


def _own_device(device: torch.device) -> torch.device:
    module = torch.get_device_module(device)
    if device.index is None and "LOCAL_RANK" in os.environ:
        index, count = int(os.environ["LOCAL_RANK"]), module.device_count()
        if (local := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > count > 0 and not dist.is_initialized():
            raise ValueError(f"This machine runs {local} ranks and has {count} of the {device.type} devices they need.")
        device = torch.device(device.type, index % count)
    if device.index is not None:
        module.set_device(device)
    return device


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
