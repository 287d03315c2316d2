"""Gated activations: `activation(gate) * up` over a packed gate and up projection, and their gradient."""

import triton
import triton.language as tl
from torch import Tensor

from modelzoo.platforms.triton.functions import activate
from modelzoo.platforms.triton.launch import as_rows, await_inputs, ceil_div, launch, operator

_TILE = 1024


@triton.jit
def _gated_activation_kernel(
    x: tl.tensor,
    grad: tl.tensor,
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
    activated, derivative = activate(gate, ACTIVATION)
    if grad is None:
        tl.store(out + row * WIDTH + columns, activated * up, mask)
    else:
        incoming = tl.load(grad + row * WIDTH + columns, mask).to(tl.float32)
        tl.store(out + 2 * row * WIDTH + columns, incoming * up * derivative, mask)
        tl.store(out + (2 * row + 1) * WIDTH + columns, incoming * activated, mask)


@operator(writes=("out",))
def _gated_activation(x: Tensor, grad: Tensor | None, out: Tensor, activation: str) -> None:
    x, width = as_rows(x), x.shape[-1] // 2
    grid = (x.shape[0] * ceil_div(width, _TILE),)
    grad = None if grad is None else grad.contiguous()
    launch(_gated_activation_kernel, grid, x, grad, out, x.stride(0), WIDTH=width, ACTIVATION=activation, TILE=_TILE)


def gated_activation(x: Tensor, activation: str) -> Tensor:
    """`activation` ("silu", "gelu" or "gelu_tanh") of the first half of the last dimension, times the second half."""
    out = x.new_empty((*x.shape[:-1], x.shape[-1] // 2))
    _gated_activation(x, None, out, activation)
    return out


def gated_activation_backward(grad: Tensor, x: Tensor, activation: str) -> Tensor:
    out = x.new_empty(x.shape)
    _gated_activation(x, grad, out, activation)
    return out
