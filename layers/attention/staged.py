"""Attention in public stages, for subclasses that read or edit the attention weights."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modelzoo.layers.activation import soft_capped
from modelzoo.layers.attention.causal import Attention, Batch, check_inputs, update_cache
from modelzoo.layers.attention.slot_table import SlotTable
from modelzoo.layers.dispatch.op import KernelOp, widen
from modelzoo.layers.state.batch import RaggedBatch
from modelzoo.platforms import triton

#: A prompt has quadratically many columns, so queries go through the stages in slices of about this many.
_COLUMNS_PER_SLICE = 1 << 17


class TokenAttention(Attention):
    """`Attention` as three methods over a `SlotTable`: `scores`, `probabilities` and `weighted_values`.

    Override any of them to read or edit the weights. The override applies to every query: in decode, in prefill, and
    with no cache. Each stage that it calls through `super()` still runs its own kernel.
    """

    #: The number of columns changes with every step.
    capturable = False
    delegates = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.score_stage = TokenScores()
        self.softmax_stage = TokenSoftmax()
        self.value_stage = TokenValues()

    def scores(self, q: Tensor, keys: Tensor, table: SlotTable) -> Tensor:
        """Scaled and capped scores in fp32, `[heads, cached tokens]`, of `q` `[queries, heads, head_dim]`."""
        return soft_capped(self.score_stage(q, keys, table, self.scale), self.soft_cap)

    def probabilities(self, scores: Tensor, table: SlotTable) -> Tensor:
        """The softmax over each query's columns."""
        return self.softmax_stage(scores, table)

    def weighted_values(self, probabilities: Tensor, values: Tensor, table: SlotTable) -> Tensor:
        """Each query's sum of values times their probabilities, `[queries, heads, head_dim]`."""
        return self.value_stage(probabilities, values, table)

    def forward_native(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch = None) -> Tensor:
        check_inputs(self, q, k, v, batch)
        if isinstance(batch, RaggedBatch):
            cache = update_cache(self, k, v, batch)
            keys, values, dropout = cache.keys, cache.values, 0.0
            tables = _paged_tables(batch, cache.group, self.sliding_window)
        else:
            keys, values, dropout = k.flatten(0, 1), v.flatten(0, 1), self.dropout if self.training else 0.0
            tables = _dense_tables(q, None if batch is None else batch.documents, self.sliding_window)
        queries = q.flatten(0, -3)
        out = queries.new_zeros(queries.shape)
        for rows, table in tables:
            probabilities = self.probabilities(self.scores(queries[rows], keys, table), table)
            out[rows] = self.weighted_values(F.dropout(probabilities, dropout), values, table)
        return out.view(q.shape)

    def _why_not_fused(self, kernels: Any) -> str | None:
        return "runs in stages"


class TokenScores(KernelOp):
    """The scaled product of each column's query and key. `keys` is `[slots, kv_heads, head_dim]`."""

    def forward_native(self, q: Tensor, keys: Tensor, table: SlotTable, scale: float) -> Tensor:
        _check_queries(q, keys, table)
        grouped = widen(q).unflatten(1, (keys.shape[1], -1))[table.queries]
        return (grouped * keys[table.slots, :, None]).sum(-1).flatten(1).T * scale

    def forward_cuda(self, q: Tensor, keys: Tensor, table: SlotTable, scale: float) -> Tensor:
        _check_queries(q, keys, table)
        out = q.new_empty((q.shape[1], table.slots.shape[0]), dtype=torch.float32)
        triton.token_attention.token_scores(q, keys, out, table.queries, table.slots, scale)
        return out


class TokenSoftmax(KernelOp):
    """The softmax, in fp32, of each head over each query's columns."""

    def forward_native(self, scores: Tensor, table: SlotTable) -> Tensor:
        _check_columns(scores, table)
        scores = widen(scores)
        peaks = scores.new_full((scores.shape[0], table.num_queries), -torch.inf)
        peaks = peaks.scatter_reduce(1, table.queries.expand_as(scores), scores.detach(), "amax")
        weights = (scores - peaks[:, table.queries]).exp()
        return weights / table.sum_per_query(weights)

    def forward_cuda(self, scores: Tensor, table: SlotTable) -> Tensor:
        _check_columns(scores, table)
        out = scores.new_empty(scores.shape, dtype=torch.float32)
        triton.token_attention.token_softmax(scores, out, table.starts)
        return out


class TokenValues(KernelOp):
    """Each query's weighted sum of values, in their dtype. `values` is `[slots, kv_heads, head_dim]`."""

    def forward_native(self, probabilities: Tensor, values: Tensor, table: SlotTable) -> Tensor:
        _check_columns(probabilities, table, values.shape[1])
        weights = widen(probabilities).T.unflatten(1, (values.shape[1], -1))
        terms = (weights[..., None] * values[table.slots, :, None]).flatten(1, 2)
        return terms.new_zeros(table.num_queries, *terms.shape[1:]).index_add(0, table.queries, terms).to(values.dtype)

    def forward_cuda(self, probabilities: Tensor, values: Tensor, table: SlotTable) -> Tensor:
        _check_columns(probabilities, table, values.shape[1])
        out = values.new_empty((table.num_queries, probabilities.shape[0], values.shape[2]))
        triton.token_attention.token_values(probabilities, values, out, table.starts, table.slots)
        return out


def _check_queries(q: Tensor, keys: Tensor, table: SlotTable) -> None:
    if q.ndim != 3 or q.shape[0] != table.num_queries or q.shape[1] % keys.shape[1] or q.shape[2] != keys.shape[2]:
        raise ValueError(
            f"q of shape {tuple(q.shape)} does not fit {table.num_queries} queries and keys of {tuple(keys.shape)}."
        )


def _check_columns(weights: Tensor, table: SlotTable, kv_heads: int = 1) -> None:
    if weights.ndim != 2 or weights.shape[1] != table.slots.shape[0] or weights.shape[0] % kv_heads:
        raise ValueError(f"Attention weights must be [heads, {table.slots.shape[0]}], not {tuple(weights.shape)}.")


def _paged_tables(batch: RaggedBatch, group: int, window: int | None) -> Iterator[tuple[slice, SlotTable]]:
    spans = batch.sequences
    if not spans:
        return
    positions = [position for span in spans for position in range(span.cached_length, span.length)]
    lengths = (batch.cached_lengths + batch.new_lengths).long()
    origins = (lengths.cumsum(0) - lengths)[batch.token_to_sequence[: len(positions)]]
    slots = torch.cat(batch.context_slots(group))
    query_positions = batch.positions[: len(positions)].long()
    yield from _sliced(slots, origins, query_positions, window, positions)


def _dense_tables(q: Tensor, documents: Tensor | None, window: int | None) -> Iterator[tuple[slice, SlotTable]]:
    sequences, tokens = q.shape[:2]
    rows = torch.arange(sequences * tokens, device=q.device)
    bounds = list(range(tokens)) * sequences
    if documents is None:
        yield from _sliced(rows, rows - rows % max(tokens, 1), rows % max(tokens, 1), window, bounds)
        return
    # Sorting rows by (sequence, document) makes each query's keys one range, with the padding set apart.
    total = sequences * tokens
    owners = rows // max(tokens, 1) * (documents.amax() + 2) + 1
    key_order, slots = ((owners + documents.flatten()) * total + rows).sort()
    base = (owners + documents.flatten().clamp(min=0)) * total
    origins = torch.searchsorted(key_order, base)
    positions = torch.searchsorted(key_order, base + rows, right=True) - origins - 1
    oldest = base if window is None else base + (rows - window + 1).clamp(min=0)
    counts = origins + positions + 1 - torch.searchsorted(key_order, oldest)
    yield from _sliced(slots, origins, positions, window, bounds, counts=counts)


def _sliced(
    slots: Tensor,
    origins: Tensor,
    positions: Tensor,
    window: int | None,
    host_positions: list[int],
    counts: Tensor | None = None,
) -> Iterator[tuple[slice, SlotTable]]:
    """Tables for runs of queries, where query `i` is at `slots[origins[i] + positions[i]]`.

    `host_positions` are the positions, or only upper bounds on them where the caller gives each query's `counts`.
    """
    exact = counts is None
    if counts is None:
        counts = positions + 1 if window is None else (positions + 1).clamp(max=window)
    first = origins + positions + 1 - counts
    start = columns = 0
    for index, position in enumerate(host_positions):
        columns += position + 1 if window is None else min(position + 1, window)
        if columns >= _COLUMNS_PER_SLICE or index == len(host_positions) - 1:
            rows = slice(start, index + 1)
            table = SlotTable.of_ranges(slots, first[rows], counts[rows], positions[rows], columns if exact else None)
            yield rows, table
            start, columns = index + 1, 0
