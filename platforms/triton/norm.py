"""One kernel for every norm: RMS or centred, with an optional residual sum before it."""

import triton
import triton.language as tl
from torch import Tensor

from modelzoo.platforms.fused import Norm, NormSpec
from modelzoo.platforms.switches import switches
from modelzoo.platforms.triton.launch import (
    as_rows,
    ceil_div,
    clamp,
    launch,
    operator,
    power_of_two,
    predictable,
    release_dependents,
    wait_for_inputs,
)

#: Wider rows do not fit in registers, and are read once per pass.
_MAX_TILE_WIDTH = 16384


@triton.jit
def load_sum(x: tl.tensor, residual: tl.tensor, addition: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    total = tl.load(x + columns, mask, other=0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + columns, mask, other=0.0).to(tl.float32)
    if addition is not None:
        total += tl.load(addition + columns, mask, other=0.0).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["num_rows"])
def _norm_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    addition: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    sum_out: tl.tensor,
    skip: tl.tensor,
    num_rows: int,
    x_outer_stride: int,
    x_inner_stride: int,
    residual_stride: int,
    addition_stride: int,
    eps: float,
    INNER_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    VARIANCE_WIDTH: tl.constexpr,
    CENTER: tl.constexpr,
    WEIGHT_OFFSET: tl.constexpr,
    ROUND_FIRST: tl.constexpr,
    WEIGHT_READY: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_dependents(PDL)
    lanes = tl.arange(0, TILE)[None, :]
    ONE_TILE: tl.constexpr = WIDTH <= TILE
    if not WEIGHT_READY:
        wait_for_inputs(PDL)
    if weight is not None and ONE_TILE:
        weights = tl.load(weight + lanes, lanes < WIDTH)
    if WEIGHT_READY:
        wait_for_inputs(PDL)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live = rows < num_rows
    x += rows // INNER_ROWS * x_outer_stride + rows % INNER_ROWS * x_inner_stride
    if residual is not None:
        residual += rows * residual_stride
    if addition is not None:
        addition += rows * addition_stride
    if ONE_TILE:
        values = load_sum(x, residual, addition, lanes, live & (lanes < WIDTH))

    mean = tl.zeros([ROWS, 1], tl.float32)
    if CENTER:
        for start in tl.static_range(0, WIDTH, TILE):
            if not ONE_TILE:
                values = load_sum(x, residual, addition, start + lanes, live & (start + lanes < WIDTH))
            mean += tl.sum(values, 1, keep_dims=True)
        mean /= WIDTH

    squares = tl.zeros([ROWS, 1], tl.float32)
    for start in tl.static_range(0, VARIANCE_WIDTH, TILE):
        if not ONE_TILE:
            values = load_sum(x, residual, addition, start + lanes, live & (start + lanes < WIDTH))
        deviations = tl.where(start + lanes < VARIANCE_WIDTH, values - mean, 0.0)
        squares += tl.sum(deviations * deviations, 1, keep_dims=True)
    scale = tl.rsqrt(squares / VARIANCE_WIDTH + eps)

    for start in tl.static_range(0, WIDTH, TILE):
        columns = start + lanes
        mask = live & (columns < WIDTH)
        if not ONE_TILE:
            values = load_sum(x, residual, addition, columns, mask)
        result = (values - mean) * scale
        if ROUND_FIRST:
            result = result.to(out.dtype.element_ty).to(tl.float32)
        if weight is not None:
            if not ONE_TILE:
                weights = tl.load(weight + columns, columns < WIDTH)
            result *= weights.to(tl.float32) + WEIGHT_OFFSET
        if bias is not None:
            result += tl.load(bias + columns, columns < WIDTH).to(tl.float32)
        if skip is not None:
            result += tl.load(skip + rows * WIDTH + columns, mask).to(tl.float32)
        if sum_out is not None:
            tl.store(sum_out + rows * WIDTH + columns, values, mask)
        tl.store(out + rows * WIDTH + columns, result, mask)


@operator(writes=("out", "sum_out"))
def _normalize(
    x: Tensor,
    residual: Tensor | None,
    addition: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
    sum_out: Tensor | None,
    skip: Tensor | None,
    weight_ready: bool,
    spec: NormSpec,
) -> None:
    """`skip` is added last. `weight_ready` promises that no queued work is changing the weight."""
    width = x.shape[-1]
    if switches.batch_invariant:
        x, residual, addition = predictable(x), *(t if t is None else predictable(t) for t in (residual, addition))
    if x.ndim > 2 and x.stride(-3) != x.shape[-2] * x.stride(-2):
        x = as_rows(x, 2)  # Heads split out of a packed projection: two row strides spare a copy.
        inner_rows = x.shape[1]
    else:
        x, inner_rows = as_rows(x), 1
    residual = None if residual is None else as_rows(residual)
    addition = None if addition is None else as_rows(addition)
    num_rows = x.shape[0] * inner_rows
    tile = min(power_of_two(width), _MAX_TILE_WIDTH)
    rows = max(1, 1024 // tile)
    launch(
        _norm_kernel, (ceil_div(num_rows, rows),),
        x, residual, addition, weight, bias, out, sum_out, skip, num_rows, x.stride(0), x.stride(-2),
        0 if residual is None else residual.stride(0), 0 if addition is None else addition.stride(0), spec.eps,
        INNER_ROWS=inner_rows, WIDTH=width, VARIANCE_WIDTH=spec.variance_width or width, CENTER=spec.center,
        WEIGHT_OFFSET=spec.weight_offset, ROUND_FIRST=spec.round_first, WEIGHT_READY=weight_ready,
        ROWS=rows, TILE=tile, num_warps=clamp(tile // 512, 4, 16),
    )  # fmt: skip


def normalize(
    x: Tensor,
    residual: Tensor | None,
    addition: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    spec: NormSpec,
    out: Tensor | None,
) -> tuple[Tensor, ...]:
    """Normalise `(x + residual) + addition` over its last dimension. Returns that, and the sum if there is one.

    `out` is used where its layout and dtype allow; otherwise the result is a new tensor.
    """
    out_dtype, out = spec.out_dtype or x.dtype, None if switches.batch_invariant else out
    if out is None or out.shape != x.shape or out.dtype != out_dtype or not out.is_contiguous():
        out = x.new_empty(x.shape, dtype=out_dtype)
    sum_out = None if residual is None else x.new_empty(x.shape, dtype=spec.sum_dtype or out_dtype)
    weight = None if weight is None else weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    _normalize(x, residual, addition, weight, bias, out, sum_out, None, False, spec)
    return (out,) if sum_out is None else (out, sum_out)


def normed(x: Tensor, norm: Norm) -> Tensor:
    return add_normed(None, x, norm)


def add_normed(residual: Tensor | None, x: Tensor, norm: Norm) -> Tensor:
    """For fused steps, whose weights no queued work is changing."""
    norm.check(x, residual)
    out, skip = x.new_empty(x.shape), None if residual is None else residual.contiguous()
    spec = NormSpec(x.shape[-1], norm.eps, center=norm.center, weight_offset=norm.weight_offset)
    _normalize(x, None, None, norm.weight, norm.bias, out, None, skip, True, spec)
    return out
