"""Where a model goes: on one device, or split between ranks that each have their own."""

from __future__ import annotations

from numbers import Integral
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist

from modelzoo.platforms import ranks, resolve_device

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Placement(NamedTuple):
    device: torch.device
    group: dist.ProcessGroup | None = None
    by_expert: bool = False

    @classmethod
    def of(
        cls, device: torch.device | str | int | None, size: int, by_expert: bool, mesh: DeviceMesh | None
    ) -> Placement:
        """From the arguments of `from_pretrained`. It joins the launcher's process group if need be."""
        if isinstance(size, bool) or not isinstance(size, Integral) or size < 1:
            raise ValueError(f"tensor_parallel must be an integer of at least 1, not {size!r}.")
        if mesh is not None:
            group = ranks.group_of_mesh(mesh)
            if size not in (1, group.size()):
                raise ValueError(f"tensor_parallel is {size}, but the mesh has {group.size()} ranks.")
            return cls(resolve_device(mesh.device_type if device is None else device), group, by_expert)
        if size == 1:
            return cls(resolve_device(device))
        group, device = ranks.join(size, resolve_device(device))
        return cls(device, group, by_expert)
