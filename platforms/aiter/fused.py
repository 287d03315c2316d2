"""Fused plans in which the norm before a product of several rows, a launch of its own, is aiter's."""

from typing import Any

from torch import Tensor

from modelzoo.platforms.aiter import norms
from modelzoo.platforms.fused import Norm
from modelzoo.platforms.triton import fused
from modelzoo.platforms.triton.fused import DTYPES, MAX_HEAD_DIM, add_normed, attend, choose_experts, run_experts

__all__ = ["DTYPES", "MAX_HEAD_DIM", "add_normed", "attend", "choose_experts", "run_experts"]


def norm_for_products(x: Tensor, norm: Norm) -> tuple[Tensor, Norm | None]:
    norm.check(x)
    if len(x) > 1 and norms.takes(x) and norm.weight.dtype == x.dtype and not norm.weight_offset:
        if not norm.center:
            return norms.rms_norm(x, norm.weight, norm.eps), None
        if norm.bias is not None and norm.bias.dtype == x.dtype:
            return norms.layer_norm(x, norm.weight, norm.bias, norm.eps), None
    return fused.norm_for_products(x, norm)


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, norm: Norm | None = None, **rest: Any) -> Tensor:
    if norm is not None:
        x, norm = norm_for_products(x, norm)
    return fused.product(x, weight, bias, norm=norm, **rest)
