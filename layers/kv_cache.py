"""The paged cache of keys and values, and the layer that writes to it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from modelzoo.layers.gradients import is_intercepted
from modelzoo.layers.op import KernelOp
from modelzoo.platforms import cpu
from modelzoo.platforms.ascend.step import why_unprepared
from modelzoo.platforms.fused import Pages

if TYPE_CHECKING:
    from modelzoo.layers.attention import Attention
    from modelzoo.layers.batch import RaggedBatch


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
        layers: Iterable[Attention],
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
        self._visits: dict[Attention, int] | None = None

    def __getitem__(self, layer: Attention) -> LayerCache:
        """The storage that `layer` used last."""
        if layer not in self._storage:
            raise ValueError(f"This {type(layer).__name__} is not among the layers that the cache was built for.")
        return self._storage[layer][0 if self._visits is None else self._visits.get(layer, 0)]

    def start_pass(self) -> None:
        """Mark the start of a model's forward pass, so that a layer which runs twice in it gets two caches."""
        self._visits = {}

    def visit(self, layer: Attention) -> LayerCache:
        """The storage for this call of `layer`."""
        latest = self[layer]
        if self._visits is None:
            return latest
        visit = self._visits[layer] = self._visits.get(layer, -1) + 1
        if visit == len(self._storage[layer]):
            self._storage[layer].append(self._allocate(layer, latest.group))
        return self._storage[layer][visit]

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

    def _allocate(self, layer: Attention, group: int) -> LayerCache:
        shape = (self.num_blocks[group] * self.block_size, layer.num_kv_heads, layer.head_dim)
        keys = torch.empty(shape, device=self.device, dtype=self.dtype)
        return LayerCache(keys, torch.empty_like(keys), group)


def pages_of(cache: LayerCache, batch: RaggedBatch) -> Pages:
    rows = (batch.token_to_sequence, batch.positions, batch.counters)
    return Pages(cache.keys, cache.values, batch.block_tables[cache.group], *rows, batch.cache.block_size)


class CacheWrite(KernelOp):
    """Stores a step's keys and values, `[tokens, kv_heads, head_dim]`, in place. Padding rows write nothing."""

    def forward_native(self, k: Tensor, v: Tensor, cache: LayerCache, batch: RaggedBatch) -> None:
        real = batch.num_tokens
        slots = batch.slots[cache.group, :real].long()
        cache.keys[slots] = k[:real].to(cache.keys.dtype)
        cache.values[slots] = v[:real].to(cache.values.dtype)

    def forward_cuda(self, k: Tensor, v: Tensor, cache: LayerCache, batch: RaggedBatch) -> None:
        from modelzoo.platforms.triton.cache import write_cache

        write_cache(k, v, cache.keys, cache.values, batch.group_slots[cache.group])

    forward_hip = forward_xpu = forward_cuda

    def decline_npu(self, k: Tensor, v: Tensor, cache: LayerCache, batch: RaggedBatch) -> str | None:
        if reason := super().decline_npu(k, v, cache.keys) or _mismatch(k, v, cache, batch):
            return reason
        return why_unprepared(batch) or (None if batch.num_tokens else "the batch has no tokens")

    def forward_npu(self, k: Tensor, v: Tensor, cache: LayerCache, batch: RaggedBatch) -> None:
        from modelzoo.platforms.ascend.attention import write_cache

        write_cache(k, v, cache.keys, cache.values, batch.platform_data.slots[cache.group], batch.cache.block_size)

    def decline_cpu(self, k: Tensor, v: Tensor, cache: LayerCache, batch: RaggedBatch) -> str | None:
        if not cache.keys.is_cpu or cache.keys.dtype not in cpu.DTYPES:
            return "the CPU kernels do not take the cache"
        return _mismatch(k, v, cache, batch) or cpu.why_unusable(k, v)

    def forward_cpu(self, k: Tensor, v: Tensor, cache: LayerCache, batch: RaggedBatch) -> None:
        cpu.kernels.copy_heads((None, k, v), (None, cache.keys, cache.values), batch.group_slots[cache.group])


_WRITING_METHODS = {name: getattr(CacheWrite, name) for name in ("forward", *vars(CacheWrite)) if "forward" in name}


def stores_as_given(writer: nn.Module) -> bool:
    """Whether the cache is sure to hold exactly the keys and values that `writer` was given."""
    if type(writer) is not CacheWrite or is_intercepted(writer):
        return False
    return all(
        name not in writer.__dict__ and getattr(CacheWrite, name) is own for name, own in _WRITING_METHODS.items()
    )


def _mismatch(k: Tensor, v: Tensor, cache: LayerCache, batch: RaggedBatch) -> str | None:
    _, heads, head_dim = cache.keys.shape
    fits = k.shape == v.shape == (batch.token_ids.numel(), heads, head_dim)
    return None if fits else "the inputs do not match the cache"
