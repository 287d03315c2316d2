"""Attention over the paged cache, a query at a time. Where queries are few, threads divide each one's keys."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from modelzoo.platforms.cpu.dots import LINE_TILE, ROW_TILE, deal, dots, four_up_to
from modelzoo.platforms.cpu.functions import NO_SCORE, exp, soft_capped
from modelzoo.platforms.cpu.launch import Data, Floats, Ints, Kernel, Longs, Typed, empty, helper
from modelzoo.platforms.cpu.rows import allocate, fill, narrow, padded, release, total, widen
from modelzoo.platforms.cpu.simd import (
    add_outer,
    address_of,
    as_int64,
    full,
    largest,
    load,
    load_pair,
    load_repeated,
    multiply_add,
    past,
    prefetch,
    store,
    store_parts,
    where_less,
)
from modelzoo.platforms.cpu.vectors import LANES
from modelzoo.platforms.fused import AttentionSpec, Pages
from modelzoo.platforms.switches import switches

_KEY_TILE = 32
#: A head's working memory holds a tile of scores, then these, and last its query. The sum is of weighted values.
_MASS, _DECAY, _PEAK, _SUM = _KEY_TILE, _KEY_TILE + LANES, _KEY_TILE + 2 * LANES, _KEY_TILE + 3 * LANES
#: With this many pieces for each thread, sequences of unlike lengths still share out evenly.
_PIECES_PER_THREAD = 4


@helper
def _fold_scores(head: Floats, count: int, scale: float, soft_cap: float) -> None:
    """Turn a tile of products into weights, and bring the head's running softmax up to date."""
    peaks = full(head[_PEAK])
    for at in range(0, _KEY_TILE, LANES):
        scores = load(head, at) * scale
        store(head, at, soft_capped(scores, soft_cap) if soft_cap else scores)
    for at in range(count, _KEY_TILE):
        head[at] = -np.inf
    for at in range(0, _KEY_TILE, LANES):
        peaks = where_less(peaks, load(head, at), load(head, at), peaks)
    peak = largest(peaks)
    decay = exp(full(head[_PEAK] - peak))
    mass = load(head, _MASS) * decay
    for at in range(0, _KEY_TILE, LANES):
        weights = exp(load(head, at) - peak)
        store(head, at, weights)
        mass += weights
    store(head, _MASS, mass)
    store(head, _DECAY, decay)
    head[_PEAK] = peak


@helper
def _score(work: Floats, heads: Any, keys: Typed, places: Longs, count: int, head_dim: int, to_values: int) -> None:
    for key in range(0, count, LINE_TILE):
        lines = (places[key], places[key + 1], places[key + 2], places[key + 3])[:LINE_TILE]
        store_parts(
            work, heads, key, dots(past(work, _SUM + padded(head_dim)), heads, keys, lines, head_dim, to_values)
        )


@helper
def _add_values(work: Floats, heads: Any, keys: Typed, values: Typed, places: Longs, count: int, head_dim: int) -> None:
    decays = load_repeated(work, heads, _DECAY)
    for at in range(0, head_dim, 2 * LANES):
        low, high = load_pair(work, heads, _SUM + at)
        low, high, left = low * decays, high * decays, head_dim - at
        for key in range(count):
            prefetch(keys, (places[_KEY_TILE + key],), at)
            weights, start = load_repeated(work, heads, key), places[key] + at
            if left >= 2 * LANES:
                first, second = load(values, start), load(values, start + LANES)
            else:
                first, second = load(values, start, left), load(values, start + LANES, max(left - LANES, 0))
            low, high = add_outer(weights, first, low), add_outer(weights, second, high)
        store_parts(work, heads, _SUM + at, low)
        store_parts(work, heads, _SUM + at + LANES, high)


@Kernel
def _decode_attention_kernel(
    first: int, stop: int, q: Typed, keys: Typed, values: Typed, out: Data, log_masses: Floats, block_tables: Ints,
    sequences: Ints, positions: Ints, workers: int, rows: int, splits: int, table_stride: int, block_size: int,
    kv_heads: int, group: int, head_dim: int, window: int, scale: float, soft_cap: float,
) -> None:  # fmt: skip
    """`out` has a row for each piece: one split of one query's keys. Each task takes its turn at the pieces."""
    heads, width = kv_heads * group, padded(head_dim)
    stride = _SUM + 2 * width
    work = allocate(heads * stride + 4 * _KEY_TILE)
    places = as_int64(past(work, heads * stride))
    to_values = (address_of(values) - address_of(keys)) // (address_of(past(keys, 1)) - address_of(keys))
    for piece in range(rows * splits):
        if not first <= piece % workers < stop:
            continue
        row = piece // splits
        table, length = past(block_tables, sequences[row] * table_stride), (positions[row] + 1) * (sequences[row] >= 0)
        oldest = max(length - window, 0) if window else 0
        share = (length - oldest + splits * LINE_TILE - 1) // (splits * LINE_TILE) * LINE_TILE
        begin = oldest + piece % splits * share
        end = min(begin + share, length)
        for head in range(heads):
            fill(past(work, head * stride), _SUM + width, 0.0)
            work[head * stride + _PEAK] = NO_SCORE
            deal(q, (row * heads + head) * head_dim, head_dim, past(work, head * stride + _SUM + width))

        for start in range(begin, end, _KEY_TILE):
            count, block, within = min(_KEY_TILE, end - start), start // block_size, start % block_size
            # The next tile's places are for reading ahead. Past the end they repeat the last: other slots may hold NaN.
            for key in range(2 * _KEY_TILE):
                places[key] = (table[block] * block_size + within) * kv_heads * head_dim
                if start + key + 1 < end:
                    block, within = (block + 1, 0) if within + 1 == block_size else (block, within + 1)
            for kv_head in range(kv_heads):
                k, v, last = past(keys, kv_head * head_dim), past(values, kv_head * head_dim), (kv_head + 1) * group - 1
                for head in range(kv_head * group, last + 1, ROW_TILE):
                    if head == last:
                        _score(work, (head * stride,), k, places, count, head_dim, to_values)
                    else:
                        _score(work, four_up_to(head, 1, last, stride), k, places, count, head_dim, to_values)
                    for member in range(head, min(head + ROW_TILE, last + 1)):
                        _fold_scores(past(work, member * stride), count, scale, soft_cap)
                    _add_values(work, four_up_to(head, 1, last, stride), k, v, places, count, head_dim)

        for head in range(heads):
            mass, sums = total(load(work, head * stride + _MASS)), past(work, head * stride + _SUM)
            for at in range(0, head_dim, LANES):
                store(sums, at, load(sums, at) * (1 / mass if mass else 0.0))
            narrow(sums, head_dim, out, (piece * heads + head) * head_dim)
            if splits > 1:
                log_masses[piece * heads + head] = work[head * stride + _PEAK] + np.log(mass) if mass else NO_SCORE
    release(work)


@Kernel
def _merge_kernel(
    first: int, stop: int, partials: Data, log_masses: Floats, out: Data, splits: int, heads: int, head_dim: int
) -> None:
    sums = allocate(2 * padded(head_dim))
    partial = past(sums, padded(head_dim))
    for task in range(first, stop):
        pieces = range(task // heads * splits * heads + task % heads, (task // heads + 1) * splits * heads, heads)
        peak, mass = np.float32(NO_SCORE), np.float32(0)
        for piece in pieces:
            peak = max(peak, log_masses[piece])
        fill(sums, head_dim, 0.0)
        for piece in pieces:
            weight = np.exp(log_masses[piece] - peak)
            mass += weight
            widen(partials, piece * head_dim, head_dim, partial, False)
            for at in range(0, head_dim, LANES):
                store(sums, at, multiply_add(load(partial, at), weight, load(sums, at)))
        for at in range(0, head_dim, LANES):
            store(sums, at, load(sums, at) / mass)
        narrow(sums, head_dim, out, task * head_dim)
    release(sums)


def decode_attention(out: Tensor, q: Tensor, pages: Pages, spec: AttentionSpec) -> Tensor:
    """Fill the first rows of the dense `out`. The queries' own keys are already cached. Sequence -1 gives zeros."""
    q, (rows, heads, head_dim), threads = q.contiguous(), q.shape, torch.get_num_threads()
    kv_heads, splits = pages.keys.shape[1], min(threads, -(-_PIECES_PER_THREAD * threads // max(rows, 1)))
    splits, partials, log_masses = 1 if switches.batch_invariant else splits, out, None
    if splits > 1:
        partials = empty(q, (rows, splits, heads, head_dim), torch.float32)
        log_masses = empty(partials, (rows, splits, heads))
    tables = (pages.block_tables, pages.sequences, pages.positions)
    _decode_attention_kernel.launch(
        threads, pages.keys.numel(), (q, pages.keys, pages.values, partials, log_masses, *tables),
        threads, rows, splits, pages.block_tables.stride(0), pages.block_size,
        kv_heads, heads // kv_heads, head_dim, spec.window or 0, spec.scale, spec.soft_cap or 0.0,
    )  # fmt: skip
    if splits > 1:
        _merge_kernel.launch(rows * heads, 8 * splits * head_dim, (partials, log_masses, out), splits, heads, head_dim)
    return out
