"""A `NormSpec` in the operators of Ascend or aiter, as far as those go."""

from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from modelzoo.platforms.fused import NormSpec


class VendorNorms(Protocol):
    """A vendor's operators, on `[rows, features]` and weights of one dtype. They have no options."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor: ...

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]: ...


def why_beyond_vendors(spec: NormSpec, weight: Any, x: Tensor, residual: Any, addition: Any) -> str | None:
    for option, is_used in (
        ("var_hidden_size", spec.variance_width is not None),
        ("post_residual_addition", addition is not None),
        ("fp32_residual", residual is not None and spec.sum_dtype not in (None, x.dtype)),
        ("override_orig_dtype", spec.out_dtype not in (None, x.dtype)),
    ):
        if is_used:
            return f"the vendor's norm has no {option}"
    operands = (residual, None if spec.round_first else weight)
    if any(operand is not None and operand.dtype != x.dtype for operand in operands):
        return "the vendor's norm takes a weight and a residual in the input's dtype"
    return None


def vendor_rms_norm(vendor: VendorNorms, spec: NormSpec, weight: Any, x: Tensor, residual: Tensor | None) -> Any:
    width, eps = spec.width, spec.eps
    # For Llama's order the operator only normalises, and its rounded result is scaled afterwards.
    inner, outer = (None, weight) if spec.round_first else (weight, None)
    inner, rows = _ones(width, x.dtype, x.device) if inner is None else inner, x.reshape(-1, width)
    if residual is None:
        normed, total = vendor.rms_norm(rows, inner, eps), None
    elif (results := vendor.add_rms_norm(rows, residual.reshape(-1, width), inner, eps)) is None:
        return None
    else:
        normed, total = results
    normed = (normed if outer is None else (normed * outer).to(x.dtype)).view(x.shape)
    return normed if total is None else (normed, total.view(x.shape))


@cache
def _ones(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.ones(width, dtype=dtype, device=device)
