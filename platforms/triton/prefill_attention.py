"""Causal attention for many queries per sequence, over the paged cache or over dense keys and values."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modelzoo.platforms.fused import AttentionSpec
from modelzoo.platforms.switches import switches
from modelzoo.platforms.triton.launch import (
    await_inputs,
    ceil_div,
    launch,
    operator,
    power_of_two,
    tiles_of,
    unit_stride,
)
from modelzoo.platforms.triton.online_softmax import NO_SCORE, attend_range, log2_mass, normalized
from modelzoo.platforms.triton.target import Target, target_of

_MAX_PACKED_HEADS = 8


@triton.jit(do_not_specialize=["first_sequence", "max_new_length", "table_stride"])
def _prefill_kernel(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    log_masses: tl.tensor,
    block_tables: tl.tensor,
    starts: tl.tensor,
    new_lengths: tl.tensor,
    cached_lengths: tl.tensor,
    documents: tl.tensor,
    key_tiles: tl.tensor,
    value_tiles: tl.tensor,
    first_sequence: int,
    max_new_length: int,
    table_stride: int,
    q_token_stride: int,
    q_head_stride: int,
    key_stride: int,
    key_head_stride: int,
    value_stride: int,
    value_head_stride: int,
    scale: float,
    SOFT_CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    ROW_TILE: tl.constexpr,
    PACKED_HEADS: tl.constexpr,
    KEY_TILE: tl.constexpr,
    INVARIANT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    # A tile's rows are a few queries of several heads that share keys. The longest tiles, the last, start first.
    QUERY_TILE: tl.constexpr = ROW_TILE // PACKED_HEADS
    PACKS: tl.constexpr = HEADS // PACKED_HEADS
    tiles = tl.cdiv(max_new_length, QUERY_TILE)
    head = (tl.program_id(0) % PACKS * PACKED_HEADS).to(tl.int64)
    first_query = (tiles - 1 - tl.program_id(0) // PACKS % tiles) * QUERY_TILE
    sequence = (first_sequence + tl.program_id(0) // PACKS // tiles).to(tl.int64)
    keys += head // GROUP * key_head_stride
    values += head // GROUP * value_head_stride
    if starts is None:
        first_row, new_length = sequence * max_new_length, max_new_length
    else:
        first_row, new_length = tl.load(starts + sequence).to(tl.int64), tl.load(new_lengths + sequence)
    if block_tables is None:
        cached_length = 0
        keys += first_row * key_stride
        values += first_row * value_stride
    else:
        cached_length = tl.load(cached_lengths + sequence)
        block_tables += sequence * table_stride
    if first_query >= new_length:
        return

    queries = first_query + tl.arange(0, ROW_TILE) // PACKED_HEADS
    rows, heads = first_row + queries, head + tl.arange(0, ROW_TILE) % PACKED_HEADS
    features = tl.arange(0, DIM_TILE)[None, :]
    live = queries < tl.minimum(first_query + QUERY_TILE, new_length)
    mask = live[:, None] & (features < HEAD_DIM)
    query = tl.load(q + (rows * q_token_stride + heads * q_head_stride)[:, None] + features, mask, other=0.0)
    positions = cached_length + queries
    first_position = cached_length + first_query
    stop = cached_length + tl.minimum(first_query + QUERY_TILE, new_length)
    start = 0 if WINDOW is None else tl.maximum(first_position - WINDOW + 1, 0)

    total = tl.zeros([ROW_TILE, DIM_TILE], tl.float32)
    peak = tl.full([ROW_TILE], NO_SCORE, tl.float32)
    mass = tl.zeros([ROW_TILE], tl.float32)
    query_documents = None
    seen_by_all = None
    oldest = None
    if INVARIANT:  # Key tiles lie at fixed positions, and one that a query cannot see leaves its sums as they are.
        if WINDOW is not None:
            oldest, start = start, start // KEY_TILE * KEY_TILE
    elif documents is not None:
        documents += first_row
        query_documents = tl.maximum(tl.load(documents + queries, live, other=0), 0)
    else:
        # Only the window's far edge and the diagonal need masks; every query sees the tiles between them.
        edge = 0 if WINDOW is None else start + tl.cdiv(tl.maximum(stop - WINDOW - start, 0), KEY_TILE) * KEY_TILE
        diagonal = edge + tl.maximum(first_position - edge, 0) // KEY_TILE * KEY_TILE
        column = head // GROUP * HEAD_DIM
        total, peak, mass = attend_range(
            query, total, peak, mass, keys, values, key_stride, value_stride, block_tables, edge, diagonal,
            positions, None, None, scale, SOFT_CAP, WINDOW, False, BLOCK_SIZE, HEAD_DIM, KEY_TILE,
            None if key_tiles is None else (key_tiles, value_tiles, first_row.to(tl.int32), column.to(tl.int32)),
        )  # fmt: skip
        if WINDOW is None:
            start = diagonal
        else:
            seen_by_all = (edge, diagonal)
    total, peak, mass = attend_range(
        query, total, peak, mass, keys, values, key_stride, value_stride, block_tables, start, stop,
        positions, documents, query_documents, scale, SOFT_CAP, WINDOW, True, BLOCK_SIZE, HEAD_DIM, KEY_TILE,
        None, seen_by_all, oldest,
    )  # fmt: skip
    tl.store(out + (rows * HEADS + heads)[:, None] * HEAD_DIM + features, normalized(total, mass), mask)
    if log_masses is not None:
        tl.store(log_masses + rows * HEADS + heads, log2_mass(peak, mass), live)


def _tiling(target: Target, dim_tile: int, dtype: torch.dtype, is_paged: bool, is_plain: bool) -> dict[str, int]:
    """The largest tiles whose queries and pipelined keys and values fit in shared memory."""
    if target.operand_size(dtype) == 4:  # These products run outside the matrix units.
        return {"ROW_TILE": 32, "KEY_TILE": 32 if dim_tile <= 128 else 16, "num_warps": 8, "num_stages": 1}
    row_bytes = dim_tile * dtype.itemsize
    if is_plain and target.tile_copies and dim_tile <= 128:
        # With registers capped, more programs share a multiprocessor, and one's softmax overlaps another's products.
        rows, registers = (64, 96) if dim_tile <= 64 else (128, 128)
        return {"ROW_TILE": rows, "KEY_TILE": 64, "num_warps": rows // 16, "num_stages": 2, "maxnreg": registers}
    # Through a block table, a key's address is itself loaded, so five stages buffer two tiles and three only one.
    first = (128, 64, 3 if is_paged else 2) if dim_tile > 128 else (128, 64, 5) if is_paged else (64, 64, 3)
    for queries, keys, stages in (first, (128, 64, 2), (64, 32, 2), (32, 32, 1)):
        buffers = max(stages - 2 * is_paged, 1)
        if (queries + 2 * keys * buffers) * row_bytes < 0.9 * target.shared_memory:
            break
    return {"ROW_TILE": queries, "KEY_TILE": keys, "num_warps": 8 if queries == 128 else 4, "num_stages": stages}


def _invariant_tiling(target: Target, dim_tile: int, dtype: torch.dtype) -> dict[str, int]:
    """One tile serves prompts and decoding. It is short, since a decoding sequence fills only a few of its rows."""
    if dtype == torch.float32 or target.shared_memory < 200 * 1024:
        return _tiling(target, dim_tile, dtype, is_paged=True, is_plain=False)
    return {"ROW_TILE": 64, "KEY_TILE": 32, "num_warps": 4, "num_stages": 5}


@operator(writes=("out", "log_masses"))
def prefill_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    block_tables: Tensor | None,
    starts: Tensor | None,
    new_lengths: Tensor | None,
    cached_lengths: Tensor | None,
    documents: Tensor | None,
    log_masses: Tensor | None,
    block_size: int,
    first_sequence: int,
    num_sequences: int,
    max_new_length: int,
    spec: AttentionSpec,
) -> None:
    """Fill the rows of the dense `out` that belong to `num_sequences` sequences from `first_sequence` on.

    `q` is `[tokens, heads, head_dim]`; `keys` and `values` are `[slots, kv_heads, head_dim]`. With no `block_tables`,
    nothing is cached and a token's slot is its row. With no `starts`, every sequence has `max_new_length` tokens.
    """
    q, keys, values = unit_stride(q), unit_stride(keys), unit_stride(values)
    _, heads, head_dim = q.shape
    dim_tile = max(16, power_of_two(head_dim))
    q = -q if spec.scale < 0 else q
    is_dense = block_tables is documents is None and dim_tile == head_dim == keys.stride(1) == values.stride(1)
    is_plain = is_dense and spec.soft_cap is spec.window is None
    group, is_invariant = heads // keys.shape[1], bool(switches.batch_invariant)
    if is_invariant:
        tiling = _invariant_tiling(target_of(q.device), dim_tile, q.dtype)
        packed = max(count for count in range(1, 2 * _MAX_PACKED_HEADS + 1) if group % count == 0)
    else:
        tiling = _tiling(target_of(q.device), dim_tile, q.dtype, block_tables is not None, is_plain)
        packed = min(group & -group, _MAX_PACKED_HEADS)
    tiles = [None, None]
    if is_dense:
        tiles = [tiles_of(stored.flatten(1), [tiling["KEY_TILE"], head_dim]) for stored in (keys, values)]
        tiles = tiles if all(tiles) else [None, None]
    launch(
        _prefill_kernel, (num_sequences * ceil_div(max_new_length, tiling["ROW_TILE"] // packed) * heads // packed,),
        q, keys, values, out, log_masses, block_tables, starts, new_lengths, cached_lengths, documents, *tiles,
        first_sequence, max_new_length, 0 if block_tables is None else block_tables.stride(0),
        *q.stride()[:2], *keys.stride()[:2], *values.stride()[:2], abs(spec.scale),
        SOFT_CAP=spec.soft_cap, WINDOW=spec.window, BLOCK_SIZE=block_size, HEADS=heads, GROUP=group,
        HEAD_DIM=head_dim, DIM_TILE=dim_tile, PACKED_HEADS=packed, INVARIANT=is_invariant, **tiling,
    )  # fmt: skip


def dense_attention(
    q: Tensor, k: Tensor, v: Tensor, documents: Tensor | None, spec: AttentionSpec
) -> tuple[Tensor, Tensor]:
    """Causal attention over `[batch, tokens, heads, head_dim]`, within `documents` if given; -1 there hides a key.

    Also returns each softmax's log2 denominator, for the backward pass.
    """
    out, log_masses = q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=torch.float32)
    prefill_attention(
        q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), out, None, None, None, None,
        None if documents is None else documents.contiguous(), log_masses,
        1, 0, q.shape[0], q.shape[1], spec,
    )  # fmt: skip
    return out, log_masses
