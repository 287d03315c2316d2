"""Ascend's RMS norms over `[rows, features]`. This module is its `VendorNorms`."""

import torch_npu
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch_npu.npu_rms_norm(x, weight, eps)[0]


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    normed, _, total = torch_npu.npu_add_rms_norm(x, residual, weight, eps)
    return normed, total


def gemma_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """It adds 1 to the weight itself, in fp32."""
    return torch_npu.npu_gemma_rms_norm(x.contiguous(), weight.contiguous(), eps)[0]
