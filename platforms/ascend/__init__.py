"""Ascend's operators on plain tensors, each beside its limits, which are those of the Atlas A2 and A3.

This module does not import torch_npu; its submodules do, and layers reach those only on that platform.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from modelzoo.platforms.launching.lazy import submodules_of

if TYPE_CHECKING:  # So that the layers' calls are checked.
    from modelzoo.platforms.ascend import activation, attention, experts, norms, rope  # noqa: F401

__getattr__ = submodules_of(__name__)

DTYPES: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16, torch.float32)
#: The one size that paged attention takes in every release of CANN.
BLOCK_SIZE = 128


def why_unusable(*inputs: object) -> str | None:
    """The reason that no operator takes the floating-point tensors among `inputs`, if there is one."""
    if torch.compiler.is_compiling():
        return "torch.compile is following PyTorch's operators"
    for tensor in inputs:
        if not isinstance(tensor, Tensor):
            continue
        if tensor.dtype not in DTYPES:
            return f"Ascend's operators do not take {tensor.dtype}"
        if not tensor.numel() or not tensor.ndim:
            return "Ascend's operators take no empty tensor or scalar"
        if type(tensor) not in (Tensor, nn.Parameter):
            return "Ascend's operators take only plain tensors"
    return None
