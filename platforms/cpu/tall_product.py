"""`product` for many rows, where arithmetic sets the pace: PyTorch's matrix product, then one pass to finish it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from modelzoo.platforms.cpu import has_matrix_unit, has_product_for
from modelzoo.platforms.cpu.activation import finished

#: Weights are widened so many at a time, and used while they are still in the cache.
_WIDENED_ELEMENTS = 1 << 21
_CACHED_ELEMENTS = 1 << 19


def cached_rows(inputs: int) -> int:
    """The most rows that our own kernel takes at a time. They have to stay in a core's cache."""
    return max(min(128, _CACHED_ELEMENTS // max(inputs, 1)), 4)


def max_rows(dtype: torch.dtype, inputs: int) -> int:
    """The most rows for which our own kernel is the faster."""
    return min(8 if has_matrix_unit(dtype) else 28 if has_product_for(dtype) else 128, cached_rows(inputs))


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
        values = _in_fp32(x, weight)
    elif bias is not None and bias.dtype == weight.dtype:
        values, bias = F.linear(x, weight, bias), None
    else:
        values = F.linear(x, weight)
    if values.dtype == x.dtype and bias is activation is soft_cap is gate is residual is None:
        return values
    out = residual if consumes_residual and residual is not None and residual.is_contiguous() else None
    return finished(values, activation, gated, bias, soft_cap, gate, residual, x.dtype, out)


def _in_fp32(x: Tensor, weight: Tensor) -> Tensor:
    x, lines = x.float(), max(_WIDENED_ELEMENTS // max(x.shape[1], 1), 16)
    values, wide = x.new_empty((len(x), len(weight))), x.new_empty(weight[:lines].shape)
    for tile, columns in zip(weight.split(lines), values.split(lines, 1), strict=True):
        torch.mm(x, wide[: len(tile)].copy_(tile).T, out=columns)
    return values
