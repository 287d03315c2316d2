"""Ascend's gated activations."""

import torch_npu
from torch import Tensor


def gated_activation(x: Tensor, activation: str) -> Tensor:
    """The activation of the last dimension's first half, times its second."""
    rows = x.reshape(-1, x.shape[-1])
    if activation == "silu":
        result = torch_npu.npu_swiglu(rows, dim=-1)
    else:
        result = torch_npu.npu_geglu(rows, dim=-1, approximate=int(activation == "gelu_tanh"), activate_left=True)[0]
    return result.view(*x.shape[:-1], -1)
