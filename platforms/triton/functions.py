"""Elementwise functions for kernels, built without vendor libraries so that every back end has them."""

import triton
import triton.language as tl


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # The sigmoid form cancels near zero, where a large soft cap would magnify the error; a series is exact there.
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315))))
    return tl.where(square < 0.04, series, 2 * tl.sigmoid(2 * x) - 1)
