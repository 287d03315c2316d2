"""The inner loop that prefill and decode attention share: a tile of queries against a range of keys."""

import triton
import triton.language as tl

from modelzoo.platforms.triton.functions import tanh

LOG2_E = tl.constexpr(1.4426950408889634)
#: The running maximum of a row that has seen no key. It is finite so that differences never give NaN.
NO_SCORE = tl.constexpr(-1e30)
_LARGEST_QUICK_CAP = tl.constexpr(128.0)


@triton.jit
def log2_scores(q: tl.tensor, k: tl.tensor, scale: float, SOFT_CAP: tl.constexpr) -> tl.tensor:
    """Scaled and capped scores, as exponents of 2."""
    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    if SOFT_CAP is None:
        scores *= scale * LOG2_E
    elif q.dtype.primitive_bitwidth == 16 and SOFT_CAP <= _LARGEST_QUICK_CAP:
        # tanh(x) = 1 - 2 / (1 + exp(2x)). Its error grows with the cap, and here stays far below the inputs' own.
        growth = tl.exp2(scores * (scale * (2 * LOG2_E / SOFT_CAP)))
        scores = SOFT_CAP * LOG2_E - tl.fdiv(tl.full([], 2 * SOFT_CAP * LOG2_E, tl.float32), growth + 1)
    else:
        scores = tanh(scores * (scale / SOFT_CAP)) * (SOFT_CAP * LOG2_E)
    return scores


@triton.jit
def sees(query_positions: tl.tensor, key_positions: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    distance = query_positions[:, None] - key_positions[None, :]
    visible = distance >= 0
    if WINDOW is not None:
        visible &= distance < WINDOW
    return visible


@triton.jit
def load_keys_and_values(
    keys: tl.tensor,
    values: tl.tensor,
    key_stride: int,
    value_stride: int,
    block_table: tl.tensor,
    key_positions: tl.tensor,
    written: tl.tensor,
    features: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`keys` and `values` point at one head of slot 0. With no `block_table`, a key's slot is its position."""
    if block_table is None:
        slots = key_positions.to(tl.int64)
    else:
        blocks = tl.load(block_table + key_positions // BLOCK_SIZE, written, other=0)
        slots = blocks.to(tl.int64) * BLOCK_SIZE + key_positions % BLOCK_SIZE
    # An unwritten slot may hold NaN, which a zero weight would not cancel, so it is never read.
    readable = written[:, None] & (features < HEAD_DIM)
    k = tl.load(keys + slots[:, None] * key_stride + features, readable, other=0.0)
    return k, tl.load(values + slots[:, None] * value_stride + features, readable, other=0.0)


@triton.jit
def fold(
    scores: tl.tensor, factor: float, v: tl.tensor, total: tl.tensor, peak: tl.tensor, mass: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add a tile of `scores * factor` to a running softmax, kept in base 2. `factor` is not negative.

    Per query row, `peak` is the largest score so far, `mass` the sum of weights relative to it, and `total` the
    weighted sum of values.
    """
    new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
    weights = tl.exp2(scores * factor - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    mass = mass * decay + tl.sum(weights, 1)
    return tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee"), new_peak, mass


@triton.jit
def attend_range(
    q: tl.tensor,
    total: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_stride: int,
    value_stride: int,
    block_table: tl.tensor,
    start: int,
    stop: int,
    positions: tl.tensor,
    key_documents: tl.tensor,
    query_documents: tl.tensor,
    scale: float,
    SOFT_CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    MASKED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    KEY_TILE: tl.constexpr,
    tiles: tl.tensor = None,
    gap: tl.tensor = None,
    oldest: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`fold` in the keys at `start` to `stop`. Without `MASKED`, these must be whole tiles that every query sees.

    Such a range may be read through `tiles`: those of the keys and the values, and the row and column of position 0.
    A `gap`, the start and the stop of some whole tiles, is left out. Keys before `oldest` are not read.
    """
    features = tl.arange(0, q.shape[1])[None, :]
    for visited in range(start, stop if gap is None else stop - (gap[1] - gap[0]), KEY_TILE):
        tile_start = visited if gap is None else tl.where(visited < gap[0], visited, visited + gap[1] - gap[0])
        key_positions = tile_start + tl.arange(0, KEY_TILE)
        written = key_positions < stop if MASKED else tl.full([KEY_TILE], True, tl.int1)
        if oldest is not None:
            written &= key_positions >= oldest
        if tiles is None:
            k, v = load_keys_and_values(
                keys, values, key_stride, value_stride, block_table, key_positions, written, features, BLOCK_SIZE,
                HEAD_DIM,
            )  # fmt: skip
        else:
            k, v = tiles[0].load([tiles[2] + tile_start, tiles[3]]), tiles[1].load([tiles[2] + tile_start, tiles[3]])
        if MASKED or SOFT_CAP is not None:
            scores, factor = log2_scores(q, k, scale, SOFT_CAP), 1.0
        else:  # Scaling and subtracting the peak are then one instruction.
            scores, factor = tl.dot(q, tl.trans(k), input_precision="ieee"), scale * LOG2_E
        if MASKED:
            visible = written[None, :] & sees(positions, key_positions, WINDOW)
            if key_documents is not None:
                visible &= query_documents[:, None] == tl.load(key_documents + key_positions, written)[None, :]
            scores = tl.where(visible, scores, float("-inf"))
        total, peak, mass = fold(scores, factor, v, total, peak, mass)
    return total, peak, mass


@triton.jit
def normalized(total: tl.tensor, mass: tl.tensor) -> tl.tensor:
    """The attention output; zeros for a row that saw no key."""
    return total * (1 / tl.where(mass == 0, 1.0, mass))[:, None]


@triton.jit
def log2_mass(peak: tl.tensor, mass: tl.tensor) -> tl.tensor:
    """The logarithm of the softmax's denominator."""
    return peak + tl.log2(tl.where(mass == 0, 1.0, mass))
