"""Gated activations, and whatever else follows a matrix product, in one pass."""

import torch
from torch import Tensor

from modelzoo.platforms.cpu.functions import ACTIVATION_CODES, finish
from modelzoo.platforms.cpu.launch import Data, Kernel, dense, empty
from modelzoo.platforms.cpu.rows import allocate, narrow, release, widen
from modelzoo.platforms.cpu.simd import past

_TILE = 2048


@Kernel
def _activation_kernel(
    first: int, stop: int, x: Data, out: Data, bias: Data, gate: Data, residual: Data, width: int, activation: int,
    gated: bool, soft_cap: float,
) -> None:  # fmt: skip
    tile = allocate(2 * _TILE)
    for row in range(first, stop):
        for start in range(0, width, _TILE):
            count = min(_TILE, width - start)
            for half in range(1 + gated):
                widen(x, (row * (1 + gated) + half) * width + start, count, past(tile, half * _TILE), False)
                widen(bias, half * width + start, count, past(tile, half * _TILE), True)
            finish(tile, past(tile, _TILE), count, activation, gated, soft_cap, gate, row)
            widen(residual, row * width + start, count, tile, True)
            narrow(tile, count, out, row * width + start)
    release(tile)


def finished(
    x: Tensor,
    activation: str | None,
    gated: bool,
    bias: Tensor | None = None,
    soft_cap: float | None = None,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """What `FusedKernels.product` does after its product, `x`."""
    *leading, inputs = x.shape
    width = inputs // 2 if gated else inputs
    out = empty(x, (*leading, width), dtype) if out is None else out
    _activation_kernel.launch(
        x.numel() // (inputs or 1), inputs, (x.contiguous(), out, bias, dense(gate), dense(residual)), width,
        ACTIVATION_CODES[activation], gated, soft_cap or 0.0,
    )  # fmt: skip
    return out
