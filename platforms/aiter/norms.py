"""aiter's norms over `[rows, features]`. This module is its `VendorNorms`."""

import aiter
import torch
from torch import Tensor

_MAX_WIDTH = 8192


def takes(x: Tensor) -> bool:
    """Whether its fast kernels do, which every release has."""
    is_narrow = x.dtype in (torch.float16, torch.bfloat16)
    return is_narrow and x.ndim > 0 and x.numel() > 0 and x.shape[-1] <= _MAX_WIDTH


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return aiter.rmsnorm2d_fwd(x.contiguous(), weight.contiguous(), eps)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    normed, total = x.new_empty(x.shape), x.new_empty(x.shape)
    # Six arguments and no more: the seventh means different things in different releases.
    aiter.rmsnorm2d_fwd_with_add(normed, x.contiguous(), residual.contiguous(), total, weight.contiguous(), eps)
    return normed, total


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return aiter.layernorm2d_fwd(x.contiguous(), weight.contiguous(), bias.contiguous(), eps)
