"""Gated activations, and whatever else follows a matrix product, in one pass."""

import torch
from torch import Tensor

from modelzoo.platforms.cpu.functions import ACTIVATION_CODES, finish
from modelzoo.platforms.cpu.launch import Data, Kernel, dense, empty
from modelzoo.platforms.cpu.rows import allocate, narrow, release, widen
from modelzoo.platforms.cpu.simd import past
from modelzoo.platforms.fused import Epilogue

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


def finished(x: Tensor, epilogue: Epilogue, bias: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """`epilogue(x + bias)`."""
    *leading, inputs = x.shape
    activation, gated, soft_cap, gate, residual, consumes_residual, _ = epilogue
    width, out = inputs // 2 if gated else inputs, residual
    if not consumes_residual or out is None or not out.is_contiguous():
        out = empty(x, (*leading, width), dtype)
    _activation_kernel.launch(
        x.numel() // (inputs or 1), inputs, (x.contiguous(), out, bias, dense(gate), dense(residual)), width,
        ACTIVATION_CODES[activation], gated, soft_cap or 0.0,
    )  # fmt: skip
    return out
