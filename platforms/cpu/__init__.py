"""Numba kernels on plain tensors, for any processor that LLVM knows.

This module does not import Numba; its submodules do, and layers reach those only when they run a kernel.
"""

import threading
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from modelzoo.platforms.launching.lazy import submodules_of
from modelzoo.platforms.launching.tracing import is_traced

DTYPES: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16, torch.float32)
_PLAIN = (Tensor, nn.Parameter)


class _Recording(threading.local):
    #: While this thread records a graph: the `Tape` that takes note of its launches.
    tape: Any = None


recording = _Recording()


__getattr__ = submodules_of(__name__)


@cache
def has_feature(name: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(name))


def has_matrix_unit(dtype: torch.dtype) -> bool:
    """Whether PyTorch multiplies `dtype` in whole tiles, many times as fast as vectors can."""
    return dtype != torch.float32 and has_feature("amx_bf16" if dtype == torch.bfloat16 else "amx_fp16")


def has_matmul_for(dtype: torch.dtype) -> bool:
    """Without instructions for it, PyTorch's product in a 16-bit dtype is several times slower than in fp32."""
    return dtype == torch.float32 or has_matrix_unit(dtype) or (dtype == torch.bfloat16 and has_feature("avx512_bf16"))


def why_unusable(*inputs: object) -> str | None:
    """The reason that these kernels cannot take the floating-point tensors among `inputs`, if there is one."""
    if is_traced() and recording.tape is None:
        return "a tracer is following PyTorch's operators"
    for tensor in inputs:
        if not isinstance(tensor, Tensor):
            continue
        if tensor.dtype not in DTYPES:
            return f"the CPU kernels do not take {tensor.dtype}"
        if not is_plain(tensor):
            return "a tensor is not a plain one in the host's memory"
    return None


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's address and strides say all that there is to know about it."""
    is_dense = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and type(tensor) in _PLAIN and not tensor.is_neg()
