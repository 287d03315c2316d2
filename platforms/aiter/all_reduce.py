"""aiter's operator that sums over the ranks of one machine, adds a residual and normalises."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from aiter.dist.device_communicators.custom_all_reduce import CustomAllreduce
from torch import Tensor

from modelzoo.platforms.ranks import host_group

_MAX_RANKS = 8
_communicators: WeakKeyDictionary[dist.ProcessGroup, Any] = WeakKeyDictionary()


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, group: dist.ProcessGroup
) -> tuple[Tensor, Tensor] | None:
    """None where it declines, and then nothing has been summed."""
    if group.size() % 2 or group.size() > _MAX_RANKS:
        return None
    if group not in _communicators:
        _communicators[group] = CustomAllreduce(host_group(group), x.device)  # It refuses an NCCL group.
    # The two-stage kernel, since the limits of the other vary between releases.
    operands = (x.contiguous(), residual.contiguous(), weight.contiguous())
    return _communicators[group].custom_fused_ar_rms(*operands, eps, False)
