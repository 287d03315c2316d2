"""Attention in separate stages, over columns that each pair one query with one cache slot."""

import triton
import triton.language as tl
from torch import Tensor

from modelzoo.platforms.triton.launch import await_inputs, ceil_div, launch, operator, power_of_two, unit_stride

_TILE_ELEMENTS = 8192
_SOFTMAX_TILE = 1024


@triton.jit(do_not_specialize=["num_columns"])
def _scores_kernel(
    q: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    queries: tl.tensor,
    slots: tl.tensor,
    num_columns: int,
    q_token_stride: int,
    q_head_stride: int,
    key_stride: int,
    key_head_stride: int,
    scale: float,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    columns = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    kv_head = tl.program_id(1).to(tl.int64)
    live = columns < num_columns
    features = tl.arange(0, DIM_TILE)[None, :]
    mask = live[:, None] & (features < HEAD_DIM)
    row = tl.load(queries + columns, live, other=0).to(tl.int64)[:, None]
    slot = tl.load(slots + columns, live, other=0).to(tl.int64)[:, None]
    key = tl.load(keys + slot * key_stride + kv_head * key_head_stride + features, mask, other=0.0).to(tl.float32)
    for member in range(GROUP):
        head = kv_head * GROUP + member
        query = tl.load(q + row * q_token_stride + head * q_head_stride + features, mask, other=0.0).to(tl.float32)
        tl.store(out + head * num_columns + columns, tl.sum(query * key, 1) * scale, live)


@triton.jit(do_not_specialize=["num_columns"])
def _softmax_kernel(
    scores: tl.tensor, out: tl.tensor, starts: tl.tensor, num_columns: int, TILE: tl.constexpr, PDL: tl.constexpr
) -> None:
    await_inputs(PDL)
    start, stop = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    lanes = tl.arange(0, TILE)
    offsets = tl.program_id(1).to(tl.int64) * num_columns + lanes
    # The lowest finite value, not -inf: a lane whose scores are all -inf must not give NaN.
    peaks = tl.full([TILE], -3.4028234663852886e38, tl.float32)
    masses = tl.zeros([TILE], tl.float32)
    for first in range(start, stop, TILE):
        score = tl.load(scores + first + offsets, first + lanes < stop, other=float("-inf")).to(tl.float32)
        new_peaks = tl.maximum(peaks, score)
        masses = masses * tl.exp(peaks - new_peaks) + tl.exp(score - new_peaks)
        peaks = new_peaks
    peak = tl.max(peaks)
    mass = tl.sum(masses * tl.exp(peaks - peak))
    for first in range(start, stop, TILE):
        score = tl.load(scores + first + offsets, first + lanes < stop, other=float("-inf")).to(tl.float32)
        tl.store(out + first + offsets, tl.exp(score - peak) / mass, first + lanes < stop)


@triton.jit(do_not_specialize=["num_columns"])
def _values_kernel(
    probabilities: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    num_columns: int,
    value_stride: int,
    value_head_stride: int,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    start, stop = tl.load(starts + row), tl.load(starts + row + 1)
    features = tl.arange(0, DIM_TILE)
    values += head // GROUP * value_head_stride + features[None, :]
    total = tl.zeros([TILE, DIM_TILE], tl.float32)
    for first in range(start, stop, TILE):
        columns = first + tl.arange(0, TILE)
        live = columns < stop
        weight = tl.load(probabilities + head * num_columns + columns, live, other=0.0).to(tl.float32)
        slot = tl.load(slots + columns, live, other=0).to(tl.int64)
        value = tl.load(values + slot[:, None] * value_stride, live[:, None] & (features < HEAD_DIM), other=0.0)
        total += weight[:, None] * value.to(tl.float32)
    tl.store(out + (row * HEADS + head) * HEAD_DIM + features, tl.sum(total, 0), features < HEAD_DIM)


def _tiling(heads: int, cache: Tensor) -> dict[str, int]:
    _, kv_heads, head_dim = cache.shape
    dim_tile = power_of_two(head_dim)
    tile = max(1, _TILE_ELEMENTS // dim_tile)
    return {"GROUP": heads // kv_heads, "HEAD_DIM": head_dim, "DIM_TILE": dim_tile, "TILE": tile}


@operator(writes=("out",))
def token_scores(q: Tensor, keys: Tensor, out: Tensor, queries: Tensor, slots: Tensor, scale: float) -> None:
    """`out[h, c]` is `scale` times the product of `q[queries[c], h]` and its key in `keys[slots[c]]`."""
    q, keys = unit_stride(q), unit_stride(keys)
    heads, columns = out.shape
    tiling = _tiling(heads, keys)
    launch(
        _scores_kernel, (ceil_div(columns, tiling["TILE"]), keys.shape[1]),
        q, keys, out, queries.contiguous(), slots.contiguous(), columns, *q.stride()[:2], *keys.stride()[:2], scale,
        **tiling,
    )  # fmt: skip


@operator(writes=("out",))
def token_softmax(scores: Tensor, out: Tensor, starts: Tensor) -> None:
    """A softmax of each head over each range of columns from `starts[i]` to `starts[i + 1]`."""
    heads, columns = scores.shape
    grid = (len(starts) - 1, heads)
    launch(_softmax_kernel, grid, scores.contiguous(), out, starts.contiguous(), columns, TILE=_SOFTMAX_TILE)


@operator(writes=("out",))
def token_values(probabilities: Tensor, values: Tensor, out: Tensor, starts: Tensor, slots: Tensor) -> None:
    """`out[i, h]` sums `probabilities[h, c]` times the value in `values[slots[c]]` over query `i`'s columns."""
    values = unit_stride(values)
    heads, columns = probabilities.shape
    launch(
        _values_kernel, (out.shape[0], heads),
        probabilities.contiguous(), values, out, starts.contiguous(), slots.contiguous(), columns,
        *values.stride()[:2], HEADS=heads, **_tiling(heads, values),
    )  # fmt: skip
