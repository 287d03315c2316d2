"""The paged cache of keys and values."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class CachedLayer(Protocol):
    """What the cache reads of an attention layer."""

    num_kv_heads: int
    head_dim: int
    sliding_window: int | None


@dataclass
class LayerCache:
    """One layer's keys and values, `[slots, kv_heads, head_dim]`. Block `b` starts at slot `b * block_size`."""

    keys: Tensor
    values: Tensor
    #: Which of a batch's block tables addresses it.
    group: int


class PagedKVCache:
    """Storage for the given attention layers, in blocks of `block_size` tokens. Slots start unwritten, not zero.

    Layers with the same sliding window form a group, and a sequence has one block table per group. Who owns which
    block is the caller's business.
    """

    def __init__(
        self,
        layers: Iterable[CachedLayer],
        num_blocks: int,
        block_size: int = 16,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if block_size < 1:
            raise ValueError(f"block_size must be at least 1, not {block_size}.")
        layers = list(layers)
        example = torch.empty(0, device=device, dtype=dtype)
        self.device, self.dtype = example.device, example.dtype
        self.block_size = block_size
        #: The sliding window of each group; None for full attention.
        self.windows = list(dict.fromkeys(layer.sliding_window for layer in layers)) or [None]
        #: For each group.
        self.num_blocks = [num_blocks] * len(self.windows)
        self._storage = {layer: [self._allocate(layer, self.windows.index(layer.sliding_window))] for layer in layers}
        self._visits: dict[CachedLayer, int] | None = None

    def __getitem__(self, layer: CachedLayer) -> LayerCache:
        """The storage that `layer` used last."""
        if layer not in self._storage:
            raise ValueError(f"This {type(layer).__name__} is not among the layers that the cache was built for.")
        return self._storage[layer][0 if self._visits is None else self._visits.get(layer, 0)]

    def start_pass(self) -> None:
        """Mark the start of a model's forward pass, so that a layer which runs twice in it gets two caches."""
        self._visits = {}

    def visit(self, layer: CachedLayer) -> LayerCache:
        """The storage for this call of `layer`."""
        latest = self[layer]
        if self._visits is None:
            return latest
        visit = self._visits[layer] = self._visits.get(layer, -1) + 1
        if visit == len(self._storage[layer]):
            self._storage[layer].append(self._allocate(layer, latest.group))
        return self._storage[layer][visit]

    def visits_of(self, layers: Iterable[CachedLayer]) -> list[int | None]:
        """How far this pass has come with each. A replay calls no layer, so it has to set them."""
        return list(map((self._visits or {}).get, layers))

    def set_visits(self, layers: Iterable[CachedLayer], visits: Iterable[int | None]) -> None:
        assert self._visits is not None
        for layer, visit in zip(layers, visits, strict=True):
            self._visits.pop(layer, None) if visit is None else self._visits.update({layer: visit})

    def bytes_per_block(self, group: int) -> int:
        features = sum(cache.keys.shape[1:].numel() for cache in self._caches_of(group))
        return 2 * features * self.block_size * self.dtype.itemsize

    def grow(self, num_blocks: int, group: int = 0) -> None:
        """Extend a group, keeping its contents. Tensors move one at a time, so the peak is barely higher."""
        kept = self.num_blocks[group] * self.block_size

        def extended(old: Tensor) -> Tensor:
            new = old.new_empty((num_blocks * self.block_size, *old.shape[1:]))
            if kept:
                new[:kept] = old[:kept]
            return new

        for cache in self._caches_of(group):
            cache.keys = extended(cache.keys)
            cache.values = extended(cache.values)
        self.num_blocks[group] = num_blocks

    def _caches_of(self, group: int) -> list[LayerCache]:
        return [cache for caches in self._storage.values() for cache in caches if cache.group == group]

    def _allocate(self, layer: CachedLayer, group: int) -> LayerCache:
        shape = (self.num_blocks[group] * self.block_size, layer.num_kv_heads, layer.head_dim)
        keys = torch.empty(shape, device=self.device, dtype=self.dtype)
        return LayerCache(keys, torch.empty_like(keys), group)
