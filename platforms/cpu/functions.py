"""Elementwise functions of vectors, and how a product may end."""

from typing import Any

import numpy as np

from modelzoo.platforms.cpu.launch import Data, Floats, helper, routine
from modelzoo.platforms.cpu.rows import total, widen
from modelzoo.platforms.cpu.simd import as_exponent, full, load, multiply_add, store, where_less
from modelzoo.platforms.cpu.vectors import LANES

NO_ACTIVATION, SILU, GELU_TANH, GELU = range(4)
ACTIVATION_CODES = {None: NO_ACTIVATION, "silu": SILU, "gelu_tanh": GELU_TANH, "gelu": GELU}
#: The running maximum of a query that has seen no key. It is finite so that differences never give NaN.
NO_SCORE = -1e30
#: Adding it rounds to a whole number, and leaves that number's biased exponent in the last bits.
_ROUNDER = 1.5 * 2**23 + 127
_LN2_HIGH, _LN2_LOW = 0.693359375, float(np.log(2) - 0.693359375)


@helper
def exp(x: Any) -> Any:
    """Within about one unit in the last place. It is 0 below -87.7 and infinite above 88.4."""
    x = where_less(x, -88.0, -88.0, where_less(89.0, x, 89.0, x))
    rounded = multiply_add(x, 1.4426950408889634, _ROUNDER)
    twos = rounded - _ROUNDER
    rest = multiply_add(twos, -_LN2_LOW, multiply_add(twos, -_LN2_HIGH, x))
    series = multiply_add(multiply_add(multiply_add(rest, 1 / 5040, 1 / 720), rest, 1 / 120), rest, 1 / 24)
    series = multiply_add(multiply_add(multiply_add(series, rest, 1 / 6), rest, 0.5), rest, 1.0)
    return multiply_add(series, rest, 1.0) * as_exponent(rounded)


@routine
def exponentiate(row: Floats, count: int, peak: float, temperature: float) -> float:
    """In place, after `peak_of`: a softmax's numerators. Returns their sum."""
    sums = full(0.0)
    for at in range(0, count, LANES):
        below = load(row, at) - peak
        weights = exp(below if temperature == 1 else below / temperature)
        store(row, at, weights)
        sums += weights
    return total(sums)


@helper
def soft_capped(x: Any, cap: float) -> Any:
    x = x * (1 / cap)
    square = x * x
    # The exponential form cancels near zero, where a large cap would magnify the error.
    series = x * (1.0 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315))))
    return where_less(square, 0.04, series, 1.0 - 2.0 / (1.0 + exp(x + x))) * cap


@helper
def _normal_cdf(x: Any) -> Any:
    """Abramowitz and Stegun's formula 26.2.17, which is within 1e-7."""
    t = 1.0 / (1.0 + 0.2316419 * where_less(x, 0.0, 0.0 - x, x))
    series = t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    tail = 0.3989422804014327 * exp(-0.5 * x * x) * series
    return where_less(x, 0.0, tail, 1.0 - tail)


@routine
def finish(
    row: Floats, ups: Floats, count: int, activation: int, gated: bool, soft_cap: float, gate: Data, gate_row: int
) -> None:
    """In place: `sigmoid(gate) * soft_cap(activation(row) * ups)`, without what is absent. `ups` is overwritten."""
    for at in range(0, count if activation else 0, LANES):
        x = load(row, at)
        if activation == GELU:
            x *= _normal_cdf(x)
        else:  # The tanh form of GELU is a sigmoid too.
            x = x / (1.0 + exp(0.0 - x if activation == SILU else x * (-1.5957691216057308 - 0.0713548162726 * x * x)))
        store(row, at, x * load(ups, at) if gated else x)
    for at in range(0, count if soft_cap else 0, LANES):
        store(row, at, soft_capped(load(row, at), soft_cap))
    if gate:
        widen(gate, gate_row, 1, ups, False)
        opening = 1 / (1 + np.exp(-ups[0]))
        for at in range(0, count, LANES):
            store(row, at, load(row, at) * opening)
