"""Triton kernels on plain tensors, written for NVIDIA, AMD and Intel GPUs alike.

This module does not import Triton; its submodules do, and layers reach those only when they run a kernel.
"""

import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from modelzoo.platforms.launching.lazy import submodules_of

if TYPE_CHECKING:  # So that the layers' calls are checked.
    from modelzoo.platforms.triton import (  # noqa: F401
        activation,
        advance,
        attention_backward,
        cache,
        decode_attention,
        experts,
        logprobs,
        norm,
        norm_backward,
        prefill_attention,
        rope,
        routing,
        sampling,
        token_attention,
    )

__getattr__ = submodules_of(__name__)

_SPEC = find_spec("triton")
_INSTALLED = _SPEC is not None
_TARGETS_INTEL = bool(_SPEC and _SPEC.origin and Path(_SPEC.origin).with_name("backends").joinpath("intel").is_dir())
_build_failure: list[str | None] = []

DTYPES: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16, torch.float32)
MAX_HEAD_DIM = 256
#: A row and its share of the weight's gradient must fit in registers.
MAX_NORM_BACKWARD_WIDTH = 16384


def why_not_for_intel() -> str | None:
    """The plain `triton` distribution has no back end for Intel's GPUs, and overwrites the one that has."""
    return None if _TARGETS_INTEL else "Triton for Intel GPUs (triton-xpu) is not installed"


def _why_not_built() -> str | None:
    """Found out once, when a kernel is first wanted."""
    if not _build_failure:
        from modelzoo.platforms.triton.probe import build_failure

        _build_failure.append(reason := build_failure())
        if reason is not None:
            warnings.warn(f"Layers run in PyTorch's own operators, which is slower, because {reason}.", stacklevel=1)
    return _build_failure[0]


# What `torch.compiler.assume_constant_result` does, without its second of imports.
vars(_why_not_built)["_dynamo_marked_constant"] = True


def why_unusable(*inputs: object) -> str | None:
    """The reason that these kernels cannot take the floating-point tensors among `inputs`, if there is one."""
    if not _INSTALLED:
        return "Triton is not installed"
    if reason := _why_not_built():
        return reason
    for tensor in inputs:
        if isinstance(tensor, Tensor) and tensor.dtype not in DTYPES:
            return f"the Triton kernels do not take {tensor.dtype}"
    return None
