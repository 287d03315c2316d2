"""A token's log-probability and the likeliest token, from one read of the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modelzoo.platforms.switches import switches
from modelzoo.platforms.triton.launch import (
    await_inputs,
    ceil_div,
    launch,
    operator,
    power_of_two,
    predictable,
    unit_stride,
)

_TILE = 4096


@triton.jit
def _logit_of(row: tl.tensor, target: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """NaN for a target outside the row, since raising would mean waiting for the device."""
    return tl.load(row + target, (target >= 0) & (target < WIDTH), other=float("nan")).to(tl.float32)


@triton.jit
def _tile_statistics_kernel(
    logits: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    winners: tl.tensor,
    row_stride: int,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    TILES: tl.constexpr = (WIDTH + TILE - 1) // TILE
    program = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)
    values = tl.load(logits + program // TILES * row_stride + columns, columns < WIDTH, other=float("-inf"))
    values = values.to(tl.float32)
    peak = tl.max(values)
    tl.store(peaks + program, peak)
    tl.store(masses + program, tl.sum(tl.exp(values - tl.where(peak == float("-inf"), 0.0, peak))))
    tl.store(winners + program, tl.min(tl.where(values == peak, columns, WIDTH - 1)))


@triton.jit
def _logprob_kernel(
    logits: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    winners: tl.tensor,
    targets: tl.tensor,
    logprobs: tl.tensor,
    likeliest: tl.tensor,
    row_stride: int,
    WIDTH: tl.constexpr,
    TILES: tl.constexpr,
    LANES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    live = tl.arange(0, LANES) < TILES
    tiles = row * TILES + tl.arange(0, LANES)
    tile_peaks = tl.load(peaks + tiles, live, other=float("-inf"))
    peak = tl.max(tile_peaks)
    logprob = -tl.log(tl.sum(tl.load(masses + tiles, live, other=0.0) * tl.exp(tile_peaks - peak)))
    if targets is not None:
        logprob += _logit_of(logits + row * row_stride, tl.load(targets + row), WIDTH) - peak
    tl.store(logprobs + row, logprob)
    tl.store(likeliest + row, tl.min(tl.load(winners + tiles, live & (tile_peaks == peak), other=WIDTH - 1)))


@triton.jit
def _logprob_backward_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    logprobs: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    row_stride: int,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    TILES: tl.constexpr = (WIDTH + TILE - 1) // TILE
    row = (tl.program_id(0) // TILES).to(tl.int64)
    columns = tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)
    target, incoming = tl.load(targets + row), tl.load(grad + row)
    logits += row * row_stride
    above_target = tl.load(logits + columns, columns < WIDTH).to(tl.float32) - _logit_of(logits, target, WIDTH)
    outgoing = incoming * ((columns == target).to(tl.float32) - tl.exp(above_target + tl.load(logprobs + row)))
    # An ignored row may have a target of logit -inf, and its gradient is zero all the same.
    tl.store(out + row * WIDTH + columns, tl.where(incoming == 0, 0.0, outgoing), columns < WIDTH)


@operator(writes=("out",))
def token_logprobs_backward(grad: Tensor, logits: Tensor, targets: Tensor, logprobs: Tensor, out: Tensor) -> None:
    logits = unit_stride(logits)
    rows, width = logits.shape
    launch(
        _logprob_backward_kernel, (rows * ceil_div(width, _TILE),),
        logits, targets.contiguous(), logprobs, grad.contiguous(), out, logits.stride(0), WIDTH=width, TILE=_TILE,
    )  # fmt: skip


@operator(writes=("logprobs", "likeliest"))
def _token_logprobs(logits: Tensor, targets: Tensor | None, logprobs: Tensor, likeliest: Tensor) -> None:
    logits = predictable(logits) if switches.batch_invariant else unit_stride(logits)
    rows, width = logits.shape
    tiles = ceil_div(width, _TILE)
    peaks, masses = (logits.new_empty(rows * tiles, dtype=torch.float32) for _ in range(2))
    statistics = (peaks, masses, logits.new_empty(rows * tiles, dtype=torch.int32))
    launch(_tile_statistics_kernel, (rows * tiles,), logits, *statistics, logits.stride(0), WIDTH=width, TILE=_TILE)
    launch(
        _logprob_kernel, (rows,), logits, *statistics, targets, logprobs, likeliest, logits.stride(0),
        WIDTH=width, TILES=tiles, LANES=power_of_two(tiles), num_warps=1,
    )  # fmt: skip


def token_logprobs(logits: Tensor, targets: Tensor | None) -> tuple[Tensor, Tensor]:
    """Per row: the log-softmax at its target (by default its likeliest token), and the first likeliest token."""
    logprobs, likeliest = (logits.new_empty(logits.shape[0], dtype=dtype) for dtype in (torch.float32, torch.int64))
    _token_logprobs(logits, None if targets is None else targets.contiguous(), logprobs, likeliest)
    return logprobs, likeliest
