"""Split-KV attention for one query per sequence over the paged cache.

The grids depend on the number of rows alone and lengths are read on the device, so a graph replays at any length.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modelzoo.platforms.triton.launch import (
    Target,
    await_inputs,
    ceil_div,
    clamp,
    launch,
    operator,
    power_of_two,
    target_of,
    unit_stride,
)
from modelzoo.platforms.triton.online_softmax import NO_SCORE, attend_range, log2_mass, normalized

#: The query heads of one KV head share a matrix tile, which has at least this many rows.
_HEAD_TILE = 16
_MAX_SPLITS = 32


@triton.jit(do_not_specialize=["table_stride", "splits"])
def _decode_kernel(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    log_masses: tl.tensor,
    block_tables: tl.tensor,
    sequences: tl.tensor,
    positions: tl.tensor,
    table_stride: int,
    splits: int,
    q_token_stride: int,
    q_head_stride: int,
    scale: float,
    SOFT_CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    kv_head = tl.program_id(0) % KV_HEADS
    row = (tl.program_id(0) // KV_HEADS).to(tl.int64)
    split = tl.program_id(1)
    members = tl.program_id(2) * HEAD_TILE + tl.arange(0, HEAD_TILE)
    heads = (kv_head * GROUP + members).to(tl.int64)
    features = tl.arange(0, DIM_TILE)[None, :]
    mask = (members < GROUP)[:, None] & (features < HEAD_DIM)
    query = tl.load(q + row * q_token_stride + heads[:, None] * q_head_stride + features, mask, other=0.0)

    sequence, position = tl.load(sequences + row).to(tl.int64), tl.load(positions + row)
    length = tl.where(sequence < 0, 0, position + 1)
    first = 0 if WINDOW is None else tl.maximum(length - WINDOW, 0)
    share = tl.cdiv(length - first, splits * KEY_TILE) * KEY_TILE
    start = first + split * share
    total, peak, mass = attend_range(
        query, tl.zeros([HEAD_TILE, DIM_TILE], tl.float32), tl.full([HEAD_TILE], NO_SCORE, tl.float32),
        tl.zeros([HEAD_TILE], tl.float32), keys + kv_head * HEAD_DIM, values + kv_head * HEAD_DIM,
        KV_HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM, block_tables + sequence * table_stride,
        start, tl.minimum(start + share, length), tl.full([HEAD_TILE], position, tl.int32), None, None,
        scale, SOFT_CAP, None, True, BLOCK_SIZE, HEAD_DIM, KEY_TILE,
    )  # fmt: skip

    results = (row * KV_HEADS * GROUP + heads) * splits + split
    tl.store(out + results[:, None] * HEAD_DIM + features, normalized(total, mass), mask)
    if log_masses is not None:
        tl.store(log_masses + results, log2_mass(peak, mass), members < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _merge_kernel(
    partials: tl.tensor,
    log_masses: tl.tensor,
    out: tl.tensor,
    splits: int,
    HEAD_DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    SPLIT_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    head = tl.program_id(0).to(tl.int64)
    parts = tl.arange(0, SPLIT_TILE)
    features = tl.arange(0, DIM_TILE)
    log_mass = tl.load(log_masses + head * splits + parts, parts < splits, other=float("-inf"))
    mask = (parts < splits)[:, None] & (features < HEAD_DIM)[None, :]
    partial = tl.load(partials + (head * splits + parts)[:, None] * HEAD_DIM + features[None, :], mask, other=0.0)
    weights = tl.exp2(log_mass - tl.max(log_mass))
    tl.store(
        out + head * HEAD_DIM + features, tl.sum(partial * weights[:, None], 0) / tl.sum(weights), features < HEAD_DIM
    )


def _tiling(target: Target, dim_tile: int, dtype: torch.dtype) -> dict[str, int]:
    """Key tiles small enough that several programs share a multiprocessor and hide each other's loads."""
    key_tile = clamp(16384 // (dim_tile * dtype.itemsize), 16, 64)
    if dtype == torch.float32 or target.shared_memory < 128 * 1024:
        return {"KEY_TILE": key_tile, "num_warps": 4, "num_stages": 2}
    # A key's address is itself loaded, from the block table, so two tiles in flight take five stages.
    return {"KEY_TILE": key_tile, "num_warps": 2 if dim_tile <= 128 else 4, "num_stages": 5}


def _splits(target: Target, programs: int) -> int:
    """Into how many parts to cut each sequence, so that a small batch still fills the device."""
    return clamp(ceil_div(target.multiprocessors * 15 // 16, max(programs, 1)), 1, _MAX_SPLITS)


@operator(writes=("out",))
def decode_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    block_tables: Tensor,
    sequences: Tensor,
    positions: Tensor,
    block_size: int,
    rows: int,
    scale: float,
    soft_cap: float | None,
    window: int | None,
) -> None:
    """Fill the first `rows` rows of the dense `out`: row `i` attends to sequence `sequences[i]` up to `positions[i]`.

    `keys` and `values` are dense `[slots, kv_heads, head_dim]`. A row of sequence -1 gives zeros.
    """
    q, target = unit_stride(q), target_of(q.device)
    _, heads, head_dim = q.shape
    kv_heads = keys.shape[1]
    dim_tile = max(16, power_of_two(head_dim))
    head_tiles = ceil_div(heads // kv_heads, _HEAD_TILE)
    splits = _splits(target, rows * kv_heads * head_tiles)
    partials, log_masses = out, None
    if splits > 1:
        partials = q.new_empty((rows, heads, splits, head_dim), dtype=torch.float32)
        log_masses = q.new_empty((rows, heads, splits), dtype=torch.float32)
    launch(
        _decode_kernel, (rows * kv_heads, splits, head_tiles),
        q, keys, values, partials, log_masses, block_tables, sequences, positions,
        block_tables.stride(0), splits, *q.stride()[:2], scale,
        SOFT_CAP=soft_cap, WINDOW=window, BLOCK_SIZE=block_size, KV_HEADS=kv_heads, GROUP=heads // kv_heads,
        HEAD_DIM=head_dim, DIM_TILE=dim_tile, HEAD_TILE=_HEAD_TILE, **_tiling(target, dim_tile, q.dtype),
    )  # fmt: skip
    if splits > 1:
        launch(
            _merge_kernel, (rows * heads,), partials, log_masses, out, splits,
            HEAD_DIM=head_dim, DIM_TILE=dim_tile, SPLIT_TILE=_MAX_SPLITS, num_warps=2,
        )  # fmt: skip
