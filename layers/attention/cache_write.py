"""The layer that writes to the cache, and the cache as kernels read it."""

import torch
from torch import Tensor, nn

from modelzoo.layers.dispatch.op import KernelOp
from modelzoo.layers.dispatch.stock import why_changed
from modelzoo.layers.state.batch import RaggedBatch
from modelzoo.layers.state.kv_cache import LayerCache
from modelzoo.platforms import ascend, cpu, triton
from modelzoo.platforms.ascend.step import why_unprepared
from modelzoo.platforms.fused import AttentionSpec, Pages

#: Queries, keys, values, the output, and the block tables unless a token's slot is its row.
_Operands = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]


def pages_of(cache: LayerCache, batch: RaggedBatch) -> Pages:
    rows = (batch.token_to_sequence, batch.positions, batch.counters)
    return Pages(cache.keys, cache.values, batch.block_tables[cache.group], *rows, batch.cache.block_size)


def prefill(operands: _Operands, batch: RaggedBatch, sequences: range, longest: int, spec: AttentionSpec) -> None:
    if sequences:
        arguments = (*operands, batch.starts, batch.new_lengths, batch.cached_lengths, None, None)
        size = batch.cache.block_size
        triton.prefill_attention.prefill_attention(*arguments, size, sequences[0], len(sequences), longest, spec)


class CacheWrite(KernelOp):
    """Stores a step's keys and values, `[tokens, kv_heads, head_dim]`, in place. Padding rows write nothing."""

    def forward_native(self, k: Tensor, v: Tensor, cache: LayerCache, batch: RaggedBatch) -> None:
        real = batch.num_tokens
        slots = batch.slots[cache.group, :real].long()
        cache.keys[slots] = k[:real].to(cache.keys.dtype)
        cache.values[slots] = v[:real].to(cache.values.dtype)

    def forward_cuda(self, k: Tensor, v: Tensor, cache: LayerCache, batch: RaggedBatch) -> None:
        triton.cache.write_cache(k, v, cache.keys, cache.values, batch.group_slots[cache.group])

    def decline_npu(self, k: Tensor, v: Tensor, cache: LayerCache, batch: RaggedBatch) -> str | None:
        if reason := super().decline_npu(k, v, cache.keys) or _mismatch(k, v, cache, batch):
            return reason
        return why_unprepared(batch) or (None if batch.num_tokens else "the batch has no tokens")

    def forward_npu(self, k: Tensor, v: Tensor, cache: LayerCache, batch: RaggedBatch) -> None:
        slots = batch.platform_data.slots[cache.group]
        ascend.attention.write_cache(k, v, cache.keys, cache.values, slots, batch.cache.block_size)

    def decline_cpu(self, k: Tensor, v: Tensor, cache: LayerCache, batch: RaggedBatch) -> str | None:
        if not cache.keys.is_cpu or cache.keys.dtype not in cpu.DTYPES:
            return "the CPU kernels do not take the cache"
        return _mismatch(k, v, cache, batch) or cpu.why_unusable(k, v)

    def forward_cpu(self, k: Tensor, v: Tensor, cache: LayerCache, batch: RaggedBatch) -> None:
        cpu.kernels.copy_heads((None, k, v), (None, cache.keys, cache.values), batch.group_slots[cache.group])


def stores_as_given(writer: nn.Module) -> bool:
    """Whether the cache is sure to hold exactly the keys and values that `writer` was given."""
    return isinstance(writer, CacheWrite) and not torch.compiler.is_compiling() and why_changed(writer) is None


def _mismatch(k: Tensor, v: Tensor, cache: LayerCache, batch: RaggedBatch) -> str | None:
    _, heads, head_dim = cache.keys.shape
    fits = k.shape == v.shape == (batch.token_ids.numel(), heads, head_dim)
    return None if fits else "the inputs do not match the cache"
