"""Elementwise functions for kernels, built without vendor libraries so that every back end has them."""

import triton
import triton.language as tl

#: Twice sqrt(2 / pi), since (1 + tanh(y)) / 2 is sigmoid(2y).
_GELU_SLOPE = tl.constexpr(1.5957691216057308)
_GELU_CUBIC = tl.constexpr(0.044715)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # The sigmoid form cancels near zero, where a large soft cap would magnify the error; a series is exact there.
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315))))
    return tl.where(square < 0.04, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The activation and its derivative. Each is `x` times the share of it that passes."""
    if ACTIVATION == "silu":
        share = tl.sigmoid(x)
        slope = share * (1 - share)
    elif ACTIVATION == "gelu_tanh":
        share = tl.sigmoid((x + x * x * x * _GELU_CUBIC) * _GELU_SLOPE)
        slope = share * (1 - share) * _GELU_SLOPE * (1 + 3 * x * x * _GELU_CUBIC)
    else:
        tl.static_assert(ACTIVATION == "gelu")
        share = 0.5 * (1 + tl.erf(x * 0.7071067811865476))
        slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    return x * share, share + x * slope


@triton.jit
def finish(
    total: tl.tensor, up: tl.tensor, gate: tl.tensor, ACTIVATION: tl.constexpr, SOFT_CAP: tl.constexpr
) -> tl.tensor:
    """How a product may end: `sigmoid(gate) * soft_cap(activation(total) * up)`, without what is None."""
    if ACTIVATION is not None:
        total, _ = activate(total, ACTIVATION)
    if up is not None:
        total *= up
    if SOFT_CAP is not None:
        total = tanh(total / SOFT_CAP) * SOFT_CAP
    if gate is not None:
        total *= tl.sigmoid(gate.to(tl.float32))
    return total
