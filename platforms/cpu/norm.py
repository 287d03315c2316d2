"""One kernel for every norm: RMS or centred, with an optional residual sum before it."""

import numpy as np
import torch
from torch import Tensor

from modelzoo.platforms.cpu.launch import Data, Floats, Kernel, dense, empty, routine
from modelzoo.platforms.cpu.rows import allocate, fill, narrow, padded, release, total, widen
from modelzoo.platforms.cpu.simd import LANES, full, load, multiply_add, past, store
from modelzoo.platforms.fused import Norm


@routine
def standardize(row: Floats, width: int, measured: int, eps: float, center: bool) -> None:
    """Scale `row`, in place, by the root mean square of its first `measured` features."""
    if center:
        sums = full(0.0)
        for at in range(0, width, LANES):
            sums += load(row, at)
        mean = total(sums) / width
        for at in range(0, width, LANES):
            store(row, at, load(row, at) - mean)
    whole, squares, others = measured & -2 * LANES, full(0.0), full(0.0)
    for at in range(0, whole, 2 * LANES):
        first, second = load(row, at), load(row, at + LANES)
        squares, others = multiply_add(first, first, squares), multiply_add(second, second, others)
    for at in range(whole, measured, LANES):
        last = load(row, at, measured - at)
        squares = multiply_add(last, last, squares)
    scale = 1 / np.sqrt(total(squares + others) / measured + eps)
    for at in range(0, width, LANES):
        store(row, at, load(row, at) * scale)


@routine
def read_factors(weight: Data, offset: float, width: int, factors: Floats) -> None:
    fill(factors, width, offset if weight else 1.0)
    widen(weight, 0, width, factors, True)


@routine
def multiply(row: Floats, factors: Floats, width: int) -> None:
    for at in range(0, width, LANES):
        store(row, at, load(row, at) * load(factors, at))


@Kernel
def _norm_kernel(
    first: int, stop: int, x: Data, residual: Data, addition: Data, weight: Data, bias: Data, skip: Data, out: Data,
    sum_out: Data, width: int, measured: int, center: bool, round_first: bool, eps: float, weight_offset: float,
) -> None:  # fmt: skip
    row = allocate(2 * padded(width))
    factors = past(row, padded(width))
    read_factors(weight, weight_offset, width, factors)
    for start in range(first * width, stop * width, width):
        widen(x, start, width, row, False)
        widen(residual, start, width, row, True)
        widen(addition, start, width, row, True)
        narrow(row, width, sum_out, start)
        standardize(row, width, measured, eps, center)
        if round_first:
            narrow(row, width, out, start)
            widen(out, start, width, row, False)
        multiply(row, factors, width)
        widen(bias, 0, width, row, True)
        widen(skip, start, width, row, True)
        narrow(row, width, out, start)
    release(row)


def normalize(
    x: Tensor,
    residual: Tensor | None,
    addition: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    variance_width: int | None,
    center: bool,
    weight_offset: float,
    round_first: bool,
    out_dtype: torch.dtype | None,
    sum_dtype: torch.dtype | None,
    skip: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Normalise `(x + residual) + addition` over its last dimension, and add `skip`. Also returns that sum."""
    out, width = empty(x, x.shape, out_dtype), x.shape[-1]
    sum_out = None if residual is None else empty(x, x.shape, sum_dtype or out_dtype)
    _norm_kernel.launch(
        x.numel() // (width or 1), width, (*map(dense, (x, residual, addition, weight, bias, skip)), out, sum_out),
        width, min(variance_width or width, width), center, round_first, eps, weight_offset,
    )  # fmt: skip
    return out, sum_out


def add_normed(residual: Tensor | None, x: Tensor, norm: Norm) -> Tensor:
    norm.check(x, residual)
    options = (norm.eps, None, norm.center, norm.weight_offset, False, None, None)
    return normalize(x, None, None, norm.weight, norm.bias, *options, residual)[0]
