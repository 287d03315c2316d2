"""Gated activations: `activation(gate) * up` over a packed gate and up projection."""

import triton
import triton.language as tl
from torch import Tensor

from modelzoo.platforms.triton.launch import as_rows, await_inputs, ceil_div, launch, operator

_TILE = 1024


@triton.jit
def _gated_activation_kernel(
    x: tl.tensor,
    out: tl.tensor,
    x_stride: int,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    TILES: tl.constexpr = (WIDTH + TILE - 1) // TILE
    row = (tl.program_id(0) // TILES).to(tl.int64)
    columns = tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)
    mask = columns < WIDTH
    gate = tl.load(x + row * x_stride + columns, mask).to(tl.float32)
    up = tl.load(x + row * x_stride + WIDTH + columns, mask).to(tl.float32)
    if ACTIVATION == "silu":
        passed = tl.sigmoid(gate)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(y)) / 2 is sigmoid(2y), and 1.5957... is twice sqrt(2 / pi).
        passed = tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    else:
        tl.static_assert(ACTIVATION == "gelu")
        passed = 0.5 * (1 + tl.erf(gate * 0.7071067811865476))
    tl.store(out + row * WIDTH + columns, gate * passed * up, mask)


@operator(writes=("out",))
def _gated_activation(x: Tensor, out: Tensor, activation: str) -> None:
    x, width = as_rows(x), out.shape[-1]
    grid = (x.shape[0] * ceil_div(width, _TILE),)
    launch(_gated_activation_kernel, grid, x, out, x.stride(0), WIDTH=width, ACTIVATION=activation, TILE=_TILE)


def gated_activation(x: Tensor, activation: str) -> Tensor:
    """`activation` ("silu", "gelu" or "gelu_tanh") of the first half of the last dimension, times the second half."""
    out = x.new_empty((*x.shape[:-1], x.shape[-1] // 2))
    _gated_activation(x, out, activation)
    return out
