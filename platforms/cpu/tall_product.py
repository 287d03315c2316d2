"""`product` for many rows, where arithmetic sets the pace: a matrix product, then one pass to finish it."""

import os

import torch
import torch.nn.functional as F
from torch import Tensor

from modelzoo.platforms.cpu import has_matrix_unit, has_product_for
from modelzoo.platforms.cpu.activation import finished
from modelzoo.platforms.cpu.outer_product import TILE_ROWS, outer_product

_CACHED_ELEMENTS = 1 << 19
#: With fewer lines of the weights, turning the rows into columns costs more than it saves. This counts processors and
#: not threads, whose number must change no bit.
_MIN_LINES = 16 * TILE_ROWS * (os.cpu_count() or 1)


def cached_rows(inputs: int) -> int:
    """The most rows that the kernel for few rows takes at a time. They have to stay in a core's cache."""
    return max(min(128, _CACHED_ELEMENTS // max(inputs, 1)), 4)


def is_tall(rows: int, inputs: int, lines: int, dtype: torch.dtype) -> bool:
    """Whether `tall_product` is faster than the kernel for few rows."""
    if rows > cached_rows(inputs):
        return True
    if has_product_for(dtype):
        return rows > (8 if has_matrix_unit(dtype) else 28)
    fills_tiles = rows >= TILE_ROWS and -rows % TILE_ROWS <= rows // 4
    return fills_tiles and lines > _MIN_LINES


def tall_product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    gated: bool,
    soft_cap: float | None,
    gate: Tensor | None,
    residual: Tensor | None,
    consumes_residual: bool,
) -> Tensor:
    if not has_product_for(weight.dtype):
        values = outer_product(x, weight)
    elif bias is not None and bias.dtype == weight.dtype:
        values, bias = F.linear(x, weight, bias), None
    else:
        values = F.linear(x, weight)
    if values.dtype == x.dtype and bias is activation is soft_cap is gate is residual is None:
        return values
    out = residual if consumes_residual and residual is not None and residual.is_contiguous() else None
    return finished(values, activation, gated, bias, soft_cap, gate, residual, x.dtype, out)
