"""Attention for one query per sequence over the paged cache, in one launch.

A long context is split between programs, and the last of them to finish merges their results. The grid depends on the
number of rows alone and lengths are read on the device, so a graph replays at any length.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modelzoo.platforms.fused import AttentionSpec, NewToken, Pages
from modelzoo.platforms.triton.functions import tanh
from modelzoo.platforms.triton.launch import (
    ceil_div,
    clamp,
    is_last_to_arrive,
    launch,
    operator,
    power_of_two,
    release_dependents,
    unit_stride,
    wait_for_inputs,
)
from modelzoo.platforms.triton.online_softmax import (
    LOG2_E,
    NO_SCORE,
    attend_range,
    fold,
    load_keys_and_values,
    log2_mass,
    log2_scores,
    normalized,
)
from modelzoo.platforms.triton.target import Target, target_of

#: The query heads of one KV head share a matrix tile, which has at least this many rows.
_HEAD_TILE = 16
_MAX_SPLITS = 32
#: Once every multiprocessor has a program, more splits are used only where each still gets this many keys.
_LONG_SHARE = tl.constexpr(256)


@triton.jit
def _prepared(
    heads: tl.tensor,
    mask: tl.tensor,
    features: tl.tensor,
    norm_weight: tl.tensor,
    eps: float,
    cos: tl.tensor,
    sin: tl.tensor,
    NORM_OFFSET: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """Load query or key heads, each normalised and then rotated."""
    own = tl.load(heads + features, mask, other=0.0).to(tl.float32)
    if norm_weight is not None:
        scale = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / HEAD_DIM + eps)
        own *= scale * (tl.load(norm_weight + features, features < HEAD_DIM, other=0.0).to(tl.float32) + NORM_OFFSET)
    if cos is not None:
        if INTERLEAVED:
            pairs, partners, leads = features // 2, features ^ 1, features % 2 == 0
        else:
            pairs, partners, leads = features % PAIRS, (features + PAIRS) % (2 * PAIRS), features < PAIRS
        turns = features < 2 * PAIRS
        other = tl.load(heads + partners, mask, other=0.0).to(tl.float32)
        if norm_weight is not None:
            other *= scale * (tl.load(norm_weight + partners).to(tl.float32) + NORM_OFFSET)
        sines = tl.load(sin + pairs, turns, other=0.0)
        own = own * tl.load(cos + pairs, turns, other=1.0) + other * tl.where(leads, -sines, sines)
    return own.to(heads.dtype.element_ty)


@triton.jit
def _merge(
    partials: tl.tensor,
    log_masses: tl.tensor,
    out: tl.tensor,
    heads: tl.tensor,
    live: tl.tensor,
    used: tl.tensor,
    splits: int,
    HEAD_DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    SPLIT_TILE: tl.constexpr,
) -> None:
    """Average the first `used` partial results of `heads` by their masses, in an order that never varies."""
    features = tl.arange(0, DIM_TILE)
    total = tl.zeros([heads.shape[0], DIM_TILE], tl.float32)
    peak, mass = tl.full([heads.shape[0]], NO_SCORE, tl.float32), tl.zeros([heads.shape[0]], tl.float32)
    for first in tl.range(0, used, SPLIT_TILE, num_stages=1):
        parts = first + tl.arange(0, SPLIT_TILE)[None, :]
        results, written = heads[:, None] * splits + parts, live[:, None] & (parts < used)
        log_mass = tl.load(log_masses + results, written, other=float("-inf"), cache_modifier=".cg")
        readable = written[:, :, None] & (features < HEAD_DIM)
        partial = tl.load(partials + results[:, :, None] * HEAD_DIM + features, readable, 0.0, cache_modifier=".cg")
        new_peak = tl.maximum(peak, tl.max(log_mass, 1))
        weights, decay = tl.exp2(log_mass - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay[:, None] + tl.sum(partial * weights[:, :, None], 1)
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
    tl.store(out + heads[:, None] * HEAD_DIM + features, normalized(total, mass), live[:, None] & (features < HEAD_DIM))


@triton.jit(do_not_specialize=["table_stride", "splits", "first_splits"])
def _decode_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    log_masses: tl.tensor,
    counters: tl.tensor,
    block_tables: tl.tensor,
    sequences: tl.tensor,
    positions: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    q_eps: float,
    k_eps: float,
    table_stride: int,
    splits: int,
    first_splits: int,
    token_stride: int,
    head_stride: int,
    k_stride: int,
    k_head_stride: int,
    v_stride: int,
    v_head_stride: int,
    scale: float,
    SOFT_CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    Q_OFFSET: tl.constexpr,
    K_OFFSET: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    MERGED_HEADS: tl.constexpr,
    SPLIT_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    EARLY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """With `k` and `v`, the row's own token is not cached yet, and nothing that is comes from a running kernel."""
    release_dependents(PDL)
    if k is None:
        wait_for_inputs(PDL)
    kv_head = tl.program_id(0) % KV_HEADS
    row = (tl.program_id(0) // KV_HEADS).to(tl.int64)
    split = tl.program_id(1)
    sequence, position = tl.load(sequences + row).to(tl.int64), tl.load(positions + row)
    cached = tl.where(sequence < 0, 0, position + 1 if k is None else position)
    first = 0 if WINDOW is None else tl.maximum(position + 1 - WINDOW, 0)
    share = tl.maximum(tl.cdiv(cached - first, splits), tl.minimum(tl.cdiv(cached - first, first_splits), _LONG_SHARE))
    share = tl.maximum(tl.cdiv(share, KEY_TILE), 1) * KEY_TILE
    used = tl.maximum(tl.cdiv(cached - first, share), 1)
    if split >= used:
        return
    start = first + split * share
    stop = tl.minimum(start + share, cached)
    keys, values = keys + kv_head * HEAD_DIM, values + kv_head * HEAD_DIM
    STRIDE: tl.constexpr = KV_HEADS * HEAD_DIM
    table = block_tables + sequence * table_stride
    features = tl.arange(0, DIM_TILE)[None, :]
    if EARLY:
        tile = start + tl.arange(0, KEY_TILE)
        written = tile < stop
        early_keys, early_values = load_keys_and_values(
            keys, values, STRIDE, STRIDE, table, tile, written, features, BLOCK_SIZE, HEAD_DIM
        )
        start += KEY_TILE
    if k is not None:
        owns_token = (split == 0) & (sequence >= 0)
        block = tl.load(table + position // BLOCK_SIZE, owns_token, other=0).to(tl.int64)
        wait_for_inputs(PDL)

    members = tl.program_id(2) * HEAD_TILE + tl.arange(0, HEAD_TILE)
    heads = (kv_head * GROUP + members).to(tl.int64)
    mask = (members < GROUP)[:, None] & (features < HEAD_DIM)
    if cos is not None:
        cos, sin = cos + row * PAIRS, sin + row * PAIRS
    q += row * token_stride + heads[:, None] * head_stride
    query = _prepared(q, mask, features, q_norm, q_eps, cos, sin, Q_OFFSET, PAIRS, INTERLEAVED, HEAD_DIM)
    total = tl.zeros([HEAD_TILE, DIM_TILE], tl.float32)
    peak, mass = tl.full([HEAD_TILE], NO_SCORE, tl.float32), tl.zeros([HEAD_TILE], tl.float32)
    if k is not None:
        fits = features < tl.where(owns_token, HEAD_DIM, 0)
        k, v = k + row * k_stride + kv_head * k_head_stride, v + row * v_stride + kv_head * v_head_stride
        key = _prepared(k, fits, features, k_norm, k_eps, cos, sin, K_OFFSET, PAIRS, INTERLEAVED, HEAD_DIM)
        value = tl.load(v + features, fits, other=0.0)
        score = tl.sum(query.to(tl.float32) * key.to(tl.float32), 1) * scale
        if SOFT_CAP is not None:
            score = tanh(score / SOFT_CAP) * SOFT_CAP
        total += value.to(tl.float32)
        peak, mass = tl.where(owns_token, score * LOG2_E, peak), tl.where(owns_token, 1.0, mass)
        if tl.program_id(2) == 0:
            slot = (block * BLOCK_SIZE + position % BLOCK_SIZE) * STRIDE + features
            tl.store(keys + slot, key, fits)
            tl.store(values + slot, value, fits)

    if EARLY:
        scores = tl.where(written[None, :], log2_scores(query, early_keys, scale, SOFT_CAP), float("-inf"))
        total, peak, mass = fold(scores, 1.0, early_values, total, peak, mass)
    if start < stop:
        total, peak, mass = attend_range(
            query, total, peak, mass, keys, values, STRIDE, STRIDE, table, start, stop,
            tl.full([HEAD_TILE], position, tl.int32), None, None, scale, SOFT_CAP, None, True, BLOCK_SIZE, HEAD_DIM,
            KEY_TILE,
        )  # fmt: skip

    heads += row * KV_HEADS * GROUP
    if used == 1:
        tl.store(out + heads[:, None] * HEAD_DIM + features, normalized(total, mass), mask)
    elif partials is not None:
        results = heads * splits + split
        tl.store(partials + results[:, None] * HEAD_DIM + features, normalized(total, mass), mask)
        tl.store(log_masses + results, log2_mass(peak, mass), members < GROUP)
        if is_last_to_arrive(counters + tl.program_id(0) * tl.num_programs(2) + tl.program_id(2), used):
            merged = tl.program_id(2) * HEAD_TILE + tl.arange(0, MERGED_HEADS)
            _merge(
                partials, log_masses, out, (row * KV_HEADS + kv_head) * GROUP + merged, merged < GROUP, used, splits,
                HEAD_DIM, DIM_TILE, SPLIT_TILE,
            )  # fmt: skip


def _tiling(
    target: Target, programs: int, dim_tile: int, itemsize: int, reads_ahead: bool
) -> tuple[dict[str, int], int]:
    """With few programs latency decides, and with many the rate at which they read.

    Also returns how many programs a multiprocessor should have, which splitting the sequences may bring about.
    """
    small_tile, wide_tile = clamp(16384 // (dim_tile * itemsize), 16, 64), min(16384 // dim_tile, 256)
    # A key's address is itself loaded, from the block table, so two tiles in flight take five stages.
    if itemsize > 2 or target.shared_memory < 128 * 1024:
        key_tile, early, warps, stages, residents = small_tile, False, 4, 2, 1
    elif not reads_ahead:
        is_few = programs <= target.multiprocessors
        key_tile, early, warps, stages, residents = (
            (wide_tile, False, 4, 5, 1) if is_few else (wide_tile // 2, False, 4, 3, 4)
        )
    elif programs <= 2 * target.multiprocessors:  # As many keys as the registers hold, fetched before the query exists.
        key_tile, early, warps, stages, residents = wide_tile, True, 4 if dim_tile <= 64 else 8, 1, 2
    else:  # Small tiles let several programs share a multiprocessor and hide each other's loads.
        key_tile, early, warps, stages, residents = small_tile, False, 2 if dim_tile <= 128 else 4, 5, 1
    return {"KEY_TILE": key_tile, "EARLY": early, "num_warps": warps, "num_stages": stages}, residents


def attend_into(
    out: Tensor,
    rows: int,
    q: Tensor,
    new: NewToken | None,
    pages: Pages,
    spec: AttentionSpec,
) -> None:
    """Fill the first `rows` rows of the dense `out`. A row of sequence -1 gives zeros."""
    q, target = unit_stride(q), target_of(q.device)
    _, heads, head_dim = q.shape
    kv_heads = pages.keys.shape[1]
    group, dim_tile = heads // kv_heads, max(16, power_of_two(head_dim))
    head_tiles, merged_heads = ceil_div(group, _HEAD_TILE), min(power_of_two(group), _HEAD_TILE)
    programs = rows * kv_heads * head_tiles
    tiling, residents = _tiling(target, programs, dim_tile, q.itemsize, reads_ahead=new is not None)
    most = _MAX_SPLITS if programs <= len(pages.counters) else 1
    first_splits, splits = (clamp(n * target.multiprocessors // max(programs, 1), 1, most) for n in (1, residents))
    partials = log_masses = None
    if splits > 1:
        partials = q.new_empty((rows, heads, splits, head_dim), dtype=torch.float32)
        log_masses = q.new_empty((rows, heads, splits), dtype=torch.float32)
    k, v, _, q_norm, k_norm, rotary = new or (None,) * 6
    k, v = (None if x is None else unit_stride(x) for x in (k, v))
    strides = [stride for x in (q, k, v) for stride in ((0, 0) if x is None else x.stride()[:2])]
    cos, sin, interleaved = rotary or (None, None, False)
    q_weight, q_eps, q_offset, *_ = q_norm or (None, 0.0, 0.0)
    k_weight, k_eps, k_offset, *_ = k_norm or (None, 0.0, 0.0)
    launch(
        _decode_kernel, (rows * kv_heads, splits, head_tiles),
        q, k, v, pages.keys, pages.values, out, partials, log_masses, pages.counters,
        pages.block_tables, pages.sequences, pages.positions, cos, sin, q_weight, k_weight, q_eps, k_eps,
        pages.block_tables.stride(0), splits, first_splits, *strides, spec.scale,
        SOFT_CAP=spec.soft_cap, WINDOW=spec.window, Q_OFFSET=q_offset, K_OFFSET=k_offset,
        PAIRS=0 if cos is None else cos.shape[-1], INTERLEAVED=interleaved, BLOCK_SIZE=pages.block_size,
        KV_HEADS=kv_heads, GROUP=group, HEAD_DIM=head_dim, DIM_TILE=dim_tile, HEAD_TILE=_HEAD_TILE,
        MERGED_HEADS=merged_heads, SPLIT_TILE=clamp(2048 * tiling["num_warps"] // (merged_heads * dim_tile), 1, 16),
        **tiling,
    )  # fmt: skip


@operator(writes=("out", "counters"))
def decode_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    block_tables: Tensor,
    sequences: Tensor,
    positions: Tensor,
    counters: Tensor,
    block_size: int,
    rows: int,
    spec: AttentionSpec,
) -> None:
    """`attend_into` for queries whose own keys and values are already cached."""
    pages = Pages(keys, values, block_tables, sequences, positions, counters, block_size)
    attend_into(out, rows, q, None, pages, spec)
