"""Batch-invariant attention: prompts, their chunks, decoded tokens and calls with no cache share one kernel."""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from modelzoo.layers.attention.cache_write import pages_of, prefill
from modelzoo.layers.dispatch.gradients import is_tracked, with_gradient_of
from modelzoo.layers.state.batch import RaggedBatch
from modelzoo.layers.state.kv_cache import CachedLayer, LayerCache, PagedKVCache
from modelzoo.platforms import batch_invariant, platform_for
from modelzoo.platforms.fused import AttentionSpec
from modelzoo.platforms.invariance import invariant_kernels


def attend_cached(spec: AttentionSpec, q: Tensor, cache: LayerCache, batch: RaggedBatch) -> Tensor:
    """The queries' own keys and values are already in the cache."""
    kernels, head_dim = invariant_kernels(q.device), q.shape[-1]
    if q.dtype not in kernels.DTYPES or q.dtype != cache.keys.dtype or head_dim > kernels.MAX_HEAD_DIM:
        raise ValueError(f"There is no batch-invariant kernel for heads of {head_dim} features in {q.dtype}.")
    if "forward_cpu" in platform_for(q.device).methods:
        return kernels.attend(q, None, pages_of(cache, batch), spec)
    out = q.new_zeros(q.shape) if batch.is_decode or batch.num_tokens < len(q) else q.new_empty(q.shape)
    paged = (q, cache.keys, cache.values, out, batch.block_tables[cache.group])
    # Decoding sequences have a launch of their own only to spare each of them the longest prompt's idle programs.
    decodes = len(batch.starts) if batch.is_decode else batch.num_decodes
    prefill(paged, batch, range(decodes), 1, spec)
    if not batch.is_decode:
        prefill(paged, batch, range(decodes, batch.num_sequences), batch.max_new_length, spec)
    return out


def attend_dense(
    layer: CachedLayer,
    spec: AttentionSpec,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    documents: Tensor | None,
    ordinary: Callable[[], Tensor],
) -> Tensor:
    """Each document becomes a sequence of a scratch cache. `ordinary` gives the gradient, and the padding's rows."""
    rows, lengths = _rows_by_document(q, documents, layer.sliding_window)
    out = None
    if is_tracked(q, k, v) or not 0 < len(rows) == q.shape[0] * q.shape[1]:
        with batch_invariant(False):
            out = ordinary()
        if not lengths:
            return out
    with torch.no_grad():
        queries, keys, values = (x.flatten(0, 1)[rows] for x in (q, k, v))
        batch = _scratch_batch(layer, lengths, q)
        cache, slots = batch.cache[layer], batch.slots[0].long()
        cache.keys[slots], cache.values[slots] = keys.to(q.dtype), values.to(q.dtype)
        exact = (
            q.new_empty(q.shape) if out is None else out.to(q.dtype, memory_format=torch.contiguous_format, copy=True)
        )
        exact.flatten(0, 1)[rows] = attend_cached(spec, queries, cache, batch)
    return exact if out is None else with_gradient_of(out, exact)


def _rows_by_document(q: Tensor, documents: Tensor | None, window: int | None) -> tuple[Tensor, list[int]]:
    """The flattened rows that are not padding, document by document, and each document's length."""
    sequences, tokens = q.shape[:2]
    rows = torch.arange(sequences * tokens, device=q.device)
    if documents is None or not len(rows):
        return rows, [tokens] * sequences if tokens else []
    rows = rows[documents.flatten() >= 0]
    owners, order = (rows // tokens * (documents.amax() + 1) + documents.flatten()[rows]).sort(stable=True)
    rows = rows[order]
    if window is not None and window < tokens and ((rows.diff() > 1) & (owners.diff() == 0)).any():
        raise ValueError(
            "Padding inside a sequence takes up room in a sliding window, so it cannot be batch-invariant."
        )
    return rows, owners.unique_consecutive(return_counts=True)[1].tolist()


def _scratch_batch(layer: CachedLayer, lengths: list[int], like: Tensor) -> RaggedBatch:
    cache = PagedKVCache([layer], 0, device=like.device, dtype=like.dtype)
    bounds = [0, *accumulate(-(-length // cache.block_size) for length in lengths)]
    cache.grow(bounds[-1])
    batch = RaggedBatch(cache, sum(lengths), len(lengths), max(lengths))
    for length, first, stop in zip(lengths, bounds, bounds[1:], strict=False):
        batch.insert_sequence([0] * length, [range(first, stop)])
    batch.finalize()
    return batch
