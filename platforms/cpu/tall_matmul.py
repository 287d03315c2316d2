"""`matmul` for many rows, where arithmetic sets the pace: a matrix product, then one pass to finish it."""

import os

import torch
from torch import Tensor

from modelzoo.platforms.cpu import has_matmul_for, has_matrix_unit
from modelzoo.platforms.cpu.activation import finished
from modelzoo.platforms.cpu.launch import empty
from modelzoo.platforms.cpu.outer_product import TILE_ROWS, outer_product
from modelzoo.platforms.fused import Epilogue

_CACHED_ELEMENTS = 1 << 19
#: With fewer lines of the weights, turning the rows into columns costs more than it saves. This counts processors and
#: not threads, whose number must change no bit.
_MIN_LINES = 16 * TILE_ROWS * (os.cpu_count() or 1)


def cached_rows(inputs: int) -> int:
    """The most rows that the kernel for few rows takes at a time. They have to stay in a core's cache."""
    return max(min(128, _CACHED_ELEMENTS // max(inputs, 1)), 4)


def is_tall(rows: int, inputs: int, lines: int, dtype: torch.dtype) -> bool:
    """Whether `tall_matmul` is faster than the kernel for few rows."""
    if rows > cached_rows(inputs):
        return True
    if has_matmul_for(dtype):
        return rows > (8 if has_matrix_unit(dtype) else 28)
    fills_tiles = rows >= TILE_ROWS and -rows % TILE_ROWS <= rows // 4
    return fills_tiles and lines > _MIN_LINES


def tall_matmul(x: Tensor, weight: Tensor, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
    shape, residual = (x.shape[0], weight.shape[0]), epilogue.residual
    if not has_matmul_for(weight.dtype):
        values = outer_product(x, weight)
    elif bias is not None and bias.dtype == weight.dtype:
        values, bias = torch.addmm(bias, x, weight.T, out=empty(x, shape)), None
    elif bias is None and residual is not None and epilogue.consumes_residual and epilogue.only_adds:
        return residual.addmm_(x, weight.T)
    else:
        values = torch.mm(x, weight.T, out=empty(x, shape))
    is_done = values.dtype == x.dtype and bias is None and epilogue.is_empty
    return values if is_done else finished(values, epilogue, bias, x.dtype)
