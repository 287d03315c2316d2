"""The gradient of every norm. It recomputes the row's statistics, so the forward pass saves nothing extra."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modelzoo.platforms.fused import NormSpec
from modelzoo.platforms.triton.launch import await_inputs, ceil_div, clamp, launch, operator, power_of_two
from modelzoo.platforms.triton.norm import load_sum
from modelzoo.platforms.triton.target import target_of


@triton.jit(do_not_specialize=["num_rows"])
def _norm_backward_kernel(
    grad: tl.tensor,
    sum_grad: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    addition: tl.tensor,
    weight: tl.tensor,
    x_grad: tl.tensor,
    weight_grads: tl.tensor,
    num_rows: int,
    eps: float,
    WIDTH: tl.constexpr,
    VARIANCE_WIDTH: tl.constexpr,
    CENTER: tl.constexpr,
    WEIGHT_OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    columns = tl.arange(0, TILE)[None, :]
    gain = 1.0
    if weight is not None:
        gain = tl.load(weight + columns, columns < WIDTH, other=0.0).to(tl.float32) + WEIGHT_OFFSET
    weight_grad = tl.zeros([ROWS, TILE], tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(num_rows, ROWS), tl.num_programs(0)):
        rows = tile * ROWS + tl.arange(0, ROWS).to(tl.int64)[:, None]
        offsets, mask = rows * WIDTH + columns, (rows < num_rows) & (columns < WIDTH)
        values = load_sum(x, residual, addition, offsets, mask)
        incoming = tl.load(grad + offsets, mask, other=0.0).to(tl.float32)
        if CENTER:
            values -= tl.sum(values, 1, keep_dims=True) / WIDTH
        measured = tl.where(columns < VARIANCE_WIDTH, values, 0.0)
        scale = tl.rsqrt(tl.sum(measured * measured, 1, keep_dims=True) / VARIANCE_WIDTH + eps)
        scale = tl.where(rows < num_rows, scale, 0.0)
        weight_grad += incoming * values * scale
        incoming *= gain
        along = tl.sum(incoming * values, 1, keep_dims=True) * scale * scale / VARIANCE_WIDTH
        outgoing = (incoming - measured * along) * scale
        if CENTER:
            outgoing -= tl.sum(outgoing, 1, keep_dims=True) / WIDTH
        if sum_grad is not None:
            outgoing += tl.load(sum_grad + offsets, mask, other=0.0).to(tl.float32)
        tl.store(x_grad + offsets, outgoing, mask)
    if weight_grads is not None:
        tl.store(weight_grads + tl.program_id(0) * WIDTH + columns, tl.sum(weight_grad, 0)[None, :], columns < WIDTH)


@operator(writes=("x_grad", "weight_grad"))
def _normalize_backward(
    grad: Tensor,
    sum_grad: Tensor | None,
    x: Tensor,
    residual: Tensor | None,
    addition: Tensor | None,
    weight: Tensor | None,
    x_grad: Tensor,
    weight_grad: Tensor | None,
    spec: NormSpec,
) -> None:
    width = x.shape[-1]
    num_rows, tile = x.numel() // width, power_of_two(width)
    rows = max(1, 2048 // tile)
    # Each program sums the weight's gradient over its own rows, which unlike atomics gives the same bits every time.
    programs = min(ceil_div(num_rows, rows), 4 * target_of(x.device).multiprocessors)
    shares = None if weight_grad is None else x.new_empty((programs, width), dtype=torch.float32)
    dense = [None if tensor is None else tensor.contiguous() for tensor in (sum_grad, x, residual, addition, weight)]
    launch(
        _norm_backward_kernel, (programs,), grad.contiguous(), *dense, x_grad, shares, num_rows, spec.eps,
        WIDTH=width, VARIANCE_WIDTH=spec.variance_width or width, CENTER=spec.center, WEIGHT_OFFSET=spec.weight_offset,
        ROWS=rows, TILE=tile, num_warps=clamp(tile // 256, 8, 16), num_stages=1,
    )  # fmt: skip
    if weight_grad is not None and shares is not None:
        weight_grad.copy_(shares.sum(0))


def normalize_backward(
    grad: Tensor,
    sum_grad: Tensor | None,
    x: Tensor,
    residual: Tensor | None,
    addition: Tensor | None,
    weight: Tensor | None,
    spec: NormSpec,
) -> tuple[Tensor, Tensor | None]:
    """The gradient of the summed input, which each of its terms shares, and that of the weight."""
    mixed = any(term is not None and term.dtype != x.dtype for term in (residual, addition))
    x_grad = x.new_empty(x.shape, dtype=torch.float32 if mixed else x.dtype)
    weight_grad = None if weight is None else weight.new_empty(weight.shape)
    _normalize_backward(grad, sum_grad, x, residual, addition, weight, x_grad, weight_grad, spec)
    return x_grad, weight_grad
