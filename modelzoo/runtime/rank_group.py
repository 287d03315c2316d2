"""Keeping the engines of a split model in step. Each rank schedules for itself, from facts that all have agreed on."""

from __future__ import annotations

import io
import pickle
import socket
from collections.abc import Iterable
from hashlib import blake2b
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

from modelzoo.layers.parallel import ParallelLayer
from modelzoo.platforms import platform_for, ranks
from modelzoo.platforms.collectives import backend_of, wait_for

T = TypeVar("T")


def group_of(modules: Iterable[nn.Module]) -> dist.ProcessGroup | None:
    return next((module.group for module in modules if isinstance(module, ParallelLayer)), None)


class RankGroup:
    """With no group there are none, and nothing is exchanged."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.is_first = group is None or group.rank() == 0

    def agree(self, topic: str, value: object) -> None:
        if self.group is not None:
            ranks.agree(self.group, topic, _digest(value))

    def are_alike(self, topic: str, value: object) -> bool:
        return self.group is None or len(set(ranks.exchange(self.group, topic, _digest(value)))) == 1

    def every(self, topic: str, value: T) -> list[T]:
        return [value] if self.group is None else ranks.exchange(self.group, topic, value)

    def any(self, topic: str, value: bool) -> bool:
        return any(self.every(topic, value))

    def first(self, topic: str, value: T) -> T:
        """Rank 0's."""
        return self.every(topic, value)[0]

    def free_memory(self, device: torch.device) -> int:
        """The least that any rank has. Only over gloo can several share one device."""
        free = platform_for(device).free_memory(device)
        if self.group is None:
            return free
        place = (socket.gethostname(), device.index) if backend_of(self.group, device) == "gloo" else self.group.rank()
        places, amounts = zip(*ranks.exchange(self.group, "sizing the cache", (place, free)), strict=True)
        return min(amount // places.count(place) for place, amount in zip(places, amounts, strict=True))

    def wait_for(self, event: torch.Event) -> None:
        if self.group is None:
            event.synchronize()
        else:
            wait_for(event, self.group)


def _digest(value: object) -> bytes:
    pickler = pickle.Pickler(pickled := io.BytesIO())
    pickler.fast = True  # Otherwise equal values would differ by which of their parts are one object.
    pickler.dump(value)
    return blake2b(pickled.getbuffer()).digest()
