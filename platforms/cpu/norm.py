"""One kernel for every norm: RMS or centred, with an optional residual sum before it."""

import numpy as np
from torch import Tensor

from modelzoo.platforms.cpu.launch import Data, Floats, Kernel, dense, empty, routine
from modelzoo.platforms.cpu.rows import allocate, fill, narrow, padded, place_of, release, total, widen
from modelzoo.platforms.cpu.simd import full, load, multiply_add, past, prefetch, store
from modelzoo.platforms.cpu.vectors import LANES
from modelzoo.platforms.fused import Norm, NormSpec


@routine
def unit_scale(row: Floats, width: int, measured: int, eps: float, center: bool) -> float:
    """One over the root mean square of the first `measured` features. With `center`, the row first loses its mean."""
    whole, sums, others, mean = measured & -2 * LANES, full(0.0), full(0.0), np.float32(0)
    if center:
        for at in range(0, whole, 2 * LANES):
            sums, others = sums + load(row, at), others + load(row, at + LANES)
        for at in range(whole, width, LANES):
            sums += load(row, at)
        mean, sums, others = np.float32(total(sums + others) / width), full(0.0), full(0.0)
        for at in range(0, width, LANES):
            store(row, at, load(row, at) - mean)
    for at in range(0, whole, 2 * LANES):
        first, second = load(row, at), load(row, at + LANES)
        sums, others = multiply_add(first, first, sums), multiply_add(second, second, others)
    for at in range(whole, measured, LANES):
        last = load(row, at, measured - at)
        sums = multiply_add(last, last, sums)
    return 1 / np.sqrt(total(sums + others) / measured + eps)


@routine
def read_affine(weight: Data, offset: float, bias: Data, width: int, affine: Floats) -> None:
    """Two padded rows: each feature's factor, and its bias."""
    fill(affine, width, offset if weight else 1.0)
    widen(weight, 0, width, affine, True)
    fill(past(affine, padded(width)), width, 0.0)
    widen(bias, 0, width, past(affine, padded(width)), False)


@routine
def rescale(row: Floats, width: int, scale: float, affine: Floats, next_in: Floats, next_out: Floats) -> None:
    """In place. Meanwhile, the memory that is to be read and written next comes into the cache."""
    for at in range(0, width, LANES):
        prefetch(next_in, (0,), at)
        prefetch(next_out, (0,), at)
        store(row, at, multiply_add(load(row, at) * scale, load(affine, at), load(affine, padded(width) + at)))


@Kernel
def _norm_kernel(
    first: int, stop: int, x: Data, residual: Data, addition: Data, weight: Data, bias: Data, skip: Data, out: Data,
    sum_out: Data, width: int, measured: int, center: bool, round_first: bool, eps: float, weight_offset: float,
) -> None:  # fmt: skip
    row = allocate(3 * padded(width))
    affine = past(row, padded(width))
    read_affine(weight, weight_offset, bias, width, affine)
    for start in range(first * width, stop * width, width):
        widen(x, start, width, row, False)
        widen(residual, start, width, row, True)
        widen(addition, start, width, row, True)
        narrow(row, width, sum_out, start)
        scale = unit_scale(row, width, measured, eps, center)
        if round_first:
            for at in range(0, width, LANES):
                store(row, at, load(row, at) * scale)
            narrow(row, width, out, start)
            widen(out, start, width, row, False)
        rescale(
            row, width, 1.0 if round_first else scale, affine, place_of(x, start + width), place_of(out, start + width)
        )
        widen(skip, start, width, row, True)
        narrow(row, width, out, start)
    release(row)


def normalize(
    x: Tensor,
    residual: Tensor | None,
    addition: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    spec: NormSpec,
    skip: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Normalise `(x + residual) + addition` over its last dimension, and add `skip`. Also returns that sum."""
    out, width = empty(x, x.shape, spec.out_dtype), x.shape[-1]
    sum_out = None if residual is None else empty(x, x.shape, spec.sum_dtype or spec.out_dtype)
    _norm_kernel.launch(
        x.numel() // (width or 1), width, (*map(dense, (x, residual, addition, weight, bias, skip)), out, sum_out),
        width, min(spec.variance_width or width, width), spec.center, spec.round_first, spec.eps, spec.weight_offset,
    )  # fmt: skip
    return out, sum_out


def add_normed(residual: Tensor | None, x: Tensor, norm: Norm) -> Tensor:
    norm.check(x, residual)
    spec = NormSpec(x.shape[-1], norm.eps, center=norm.center, weight_offset=norm.weight_offset)
    return normalize(x, None, None, norm.weight, norm.bias, spec, residual)[0]
