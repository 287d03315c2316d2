"""Attention over the paged cache for runs of queries. Each lane is one query head, so no sum crosses lanes."""

import numpy as np
import torch
from torch import Tensor

from modelzoo.platforms.cpu.dots import LINE_TILE, ROW_TILE
from modelzoo.platforms.cpu.functions import NO_SCORE, exp, soft_capped
from modelzoo.platforms.cpu.launch import Data, Floats, Ints, Kernel, helper, routine
from modelzoo.platforms.cpu.rows import allocate, fill, narrow, padded, release, widen
from modelzoo.platforms.cpu.simd import add_outer, load, load_parts, load_repeated, past, store, where_less, zeros_for
from modelzoo.platforms.cpu.vectors import LANES
from modelzoo.platforms.fused import AttentionSpec, Pages

#: So many query heads, of neighbouring tokens, make a tile. Its matrices are stored with this as their last dimension.
_WIDTH = LINE_TILE * LANES
_ROW_PARTS, _TILE_PARTS = (tuple(range(0, rows * _WIDTH, LANES)) for rows in (1, ROW_TILE))
_KEY_TILE = 64


@routine
def _gather(
    cache: Data, table: Ints, start: int, count: int, block_size: int, heads: int, head: int, head_dim: int, out: Floats
) -> None:
    block, within = divmod(start, block_size)
    for key in range(count):
        slot = table[block] * block_size + within
        widen(cache, (slot * heads + head) * head_dim, head_dim, past(out, key * padded(head_dim)), False)
        block, within = (block + 1, 0) if within + 1 == block_size else (block, within + 1)


@routine
def _multiply(
    left: Floats, row_stride: int, step: int, right: Floats, count: int, out: Floats, rows: int, adds: bool
) -> None:
    """`out[i] = sum(left[i * row_stride + j * step] * right[j])`, for whole row tiles of `i`."""
    for row in range(0, rows, ROW_TILE):
        starts = (row * row_stride, (row + 1) * row_stride, (row + 2) * row_stride, (row + 3) * row_stride)
        sums = load_parts(out, _TILE_PARTS, row * _WIDTH) if adds else zeros_for(_TILE_PARTS)
        for inner in range(count):
            sums = add_outer(
                load_repeated(left, starts, inner * step), load_parts(right, _ROW_PARTS, inner * _WIDTH), sums
            )
        store(out, row * _WIDTH, sums)


@helper
def _fold_scores(
    scores: Floats, count: int, state: Floats, sums: Floats, head_dim: int, first_key: int, window: int, soft_cap: float
) -> None:
    """Turn a tile of scores into weights. `state` holds each lane's position, peak and mass."""
    for at in range(0, _WIDTH, LANES):
        ages, old_peak = load(state, at) - first_key, load(state, _WIDTH + at)
        peak = old_peak
        for key in range(count):
            score = load(scores, key * _WIDTH + at)
            score = soft_capped(score, soft_cap) if soft_cap else score
            score = where_less(ages, key, -np.inf, where_less(ages, key + window, score, -np.inf) if window else score)
            store(scores, key * _WIDTH + at, score)
            peak = where_less(peak, score, score, peak)
        decay = exp(old_peak - peak)
        mass = load(state, 2 * _WIDTH + at) * decay
        for place in range(at, count * _WIDTH, _WIDTH):
            weights = exp(load(scores, place) - peak)
            store(scores, place, weights)
            mass += weights
        store(state, _WIDTH + at, peak)
        store(state, 2 * _WIDTH + at, mass)
        for place in range(at, head_dim * _WIDTH, _WIDTH):
            store(sums, place, load(sums, place) * decay)


@Kernel
def _prefill_attention_kernel(
    first: int, stop: int, q: Data, keys: Data, values: Data, out: Data, block_tables: Ints, sequences: Ints,
    positions: Ints, workers: int, first_row: int, rows: int, table_stride: int, block_size: int, kv_heads: int,
    group: int, head_dim: int, window: int, scale: float, soft_cap: float,
) -> None:  # fmt: skip
    """The tasks take the tiles in turn."""
    stride = padded(head_dim)
    queries = allocate((2 * stride + _KEY_TILE + 3) * _WIDTH + _KEY_TILE * stride)
    sums, scores = past(queries, stride * _WIDTH), past(queries, 2 * stride * _WIDTH)
    state, cached = past(scores, _KEY_TILE * _WIDTH), past(scores, (_KEY_TILE + 3) * _WIDTH)
    fill(cached, _KEY_TILE * stride, 0.0)
    turn, run_stop = -1, first_row
    while run_stop < rows:
        run_start, table = run_stop, past(block_tables, sequences[run_stop] * table_stride)
        while run_stop < rows and sequences[run_stop] == sequences[run_start]:
            run_stop += 1
        # Tiles of one head follow one another, so that its keys stay in the cache.
        for kv_head in range(kv_heads):
            for begin in range(run_start * group, run_stop * group, _WIDTH):
                turn += 1
                if not first <= turn % workers < stop:
                    continue
                live = min(_WIDTH, run_stop * group - begin)
                for lane in range(_WIDTH):
                    row, member = divmod(begin + min(lane, live - 1), group)
                    widen(q, ((row * kv_heads + kv_head) * group + member) * head_dim, head_dim, cached, False)
                    for feature in range(head_dim):
                        queries[feature * _WIDTH + lane] = cached[feature] * scale
                    # Positions count from the tile's first, so that floats hold the near ones exactly.
                    state[lane] = positions[row] - positions[begin // group]
                    state[_WIDTH + lane], state[2 * _WIDTH + lane] = NO_SCORE, 0
                fill(sums, stride * _WIDTH, 0.0)
                origin, end = positions[begin // group], positions[(begin + live - 1) // group] + 1
                for start in range(max(origin + 1 - window, 0) if window else 0, end, _KEY_TILE):
                    count = min(_KEY_TILE, end - start)
                    _gather(keys, table, start, count, block_size, kv_heads, kv_head, head_dim, cached)
                    _multiply(cached, stride, 1, queries, head_dim, scores, count, False)
                    _fold_scores(scores, count, state, sums, head_dim, start - origin, window, soft_cap)
                    _gather(values, table, start, count, block_size, kv_heads, kv_head, head_dim, cached)
                    _multiply(cached, 1, stride, scores, count, sums, head_dim, True)
                for lane in range(live):
                    row, member = divmod(begin + lane, group)
                    share = 1 / state[2 * _WIDTH + lane]
                    for feature in range(head_dim):
                        cached[feature] = sums[feature * _WIDTH + lane] * share
                    narrow(cached, head_dim, out, ((row * kv_heads + kv_head) * group + member) * head_dim)
    release(queries)


def prefill_attention(out: Tensor, rows: range, q: Tensor, pages: Pages, spec: AttentionSpec) -> None:
    """Fill these `rows` of the dense `out`. None is padding, and their own keys and values are already cached."""
    q, (_, heads, head_dim), kv_heads, threads = q.contiguous(), q.shape, pages.keys.shape[1], torch.get_num_threads()
    _prefill_attention_kernel.launch(
        threads, len(rows) * pages.keys.numel(),
        (q, pages.keys, pages.values, out, pages.block_tables, pages.sequences, pages.positions),
        threads, rows.start, rows.stop, pages.block_tables.stride(0), pages.block_size, kv_heads, heads // kv_heads,
        head_dim, spec.window or 0, spec.scale, spec.soft_cap or 0.0,
    )  # fmt: skip
