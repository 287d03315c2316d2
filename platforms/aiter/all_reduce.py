"""aiter's operator that sums over the ranks of one machine, adds a residual and normalises."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from aiter.dist.device_communicators.custom_all_reduce import CustomAllreduce
from torch import Tensor

from modelzoo.platforms.collectives import host_group

#: With other ranks or widths, some releases throw, and others print a line and leave the result unwritten.
_RANKS, _WIDTH_MULTIPLE = (2, 4, 8), 512
#: It allocates up to four times this, and declines a message of more than half of it. Its default is 1 GiB.
_BUFFER_BYTES = 32 << 20
_operators: WeakKeyDictionary[dist.ProcessGroup, Callable[..., Any]] = WeakKeyDictionary()


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, group: dist.ProcessGroup
) -> tuple[Tensor, Tensor] | None:
    """None where it declines, and then nothing has been summed."""
    if group.size() not in _RANKS or x.shape[-1] % _WIDTH_MULTIPLE:
        return None
    if group not in _operators:
        _operators[group] = _operator_for(group, x.device)
    return _operators[group](x.contiguous(), residual.contiguous(), weight.contiguous(), eps)


def _operator_for(group: dist.ProcessGroup, device: torch.device) -> Callable[..., Any]:
    """The two-stage kernel, since the limits of the other vary between releases. Early ones offer no choice."""
    communicator = CustomAllreduce(host_group(group), device, max_size=_BUFFER_BYTES)  # It refuses an NCCL group.
    operator = communicator.custom_fused_ar_rms
    return partial(operator, use_1stage=False) if "use_1stage" in inspect.signature(operator).parameters else operator
