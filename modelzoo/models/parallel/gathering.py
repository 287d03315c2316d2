"""Work on the whole of a model whose tensors are spread over ranks, by tensor parallelism or by FSDP."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from modelzoo.layers import Split
from modelzoo.models.base import ModelBase
from modelzoo.models.parallel.sharding import split_tensors, splits_of
from modelzoo.platforms.collectives import gather, sum_into


def built_class(module: nn.Module) -> type[Any]:
    """The module's class, from before `fully_shard` derived another from it."""
    fsdp = sys.modules.get("torch.distributed.fsdp")  # Importing it would take a second.
    return type(module).__bases__[1] if fsdp and isinstance(module, fsdp.FSDPModule) else type(module)


def group_that_holds(model: ModelBase) -> dist.ProcessGroup | None:
    """The ranks that hold the model's weights between them, if this one does not hold them all."""
    if model.sharding is not None:
        return model.sharding.group
    meshes = (tensor.device_mesh for tensor in model.state_dict().values() if hasattr(tensor, "device_mesh"))
    return next((mesh.get_group() if mesh.ndim == 1 else dist.group.WORLD for mesh in meshes), None)


@torch.no_grad()
def gather_on_first(model: nn.Module, tensors: Mapping[str, Tensor], group: dist.ProcessGroup) -> dict[str, Tensor]:
    """Rank 0 gets each tensor whole, in its host's memory. A device holds only one at a time."""
    splits, wholes = splits_of(model), {}
    for name, tensor in tensors.items():
        tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        if (split := splits.get(name)) is not None:
            tensor = _joined(tensor, split, group)
        if group.rank() == 0:
            wholes[name] = tensor.cpu()
    return wholes


@torch.no_grad()
def gradient_norm(model: nn.Module, group: dist.ProcessGroup) -> Tensor:
    """The whole model's, in which a range that several ranks hold counts once."""
    splits = {shard: split for _, shard, split in split_tensors(model)}
    parts = [next(model.parameters()).new_zeros(1)]
    for parameter in model.parameters():
        if parameter.grad is None:
            continue
        if (split := splits.get(parameter)) is None:
            parts += [parameter.grad] * (group.rank() == 0)
        else:
            own = (span for span in split.spans(group.rank()) if split.holders(span[0])[0] == group.rank())
            parts += [parameter.grad.narrow(split.dim, offset, length) for _, offset, length in own]
    norms = [torch.linalg.vector_norm(part, dtype=torch.promote_types(part.dtype, torch.float32)) for part in parts]
    return sum_into(torch.stack(norms).square().sum(0, keepdim=True), group)[0].sqrt()


def _joined(shard: Tensor, split: Split, group: dist.ProcessGroup) -> Tensor:
    padded = shard.new_zeros(split.resized(shard, max(map(split.width, range(group.size())))))
    padded.narrow(split.dim, 0, shard.shape[split.dim]).copy_(shard)
    whole = shard.new_empty(split.resized(shard, split.length))
    for rank, part in enumerate(gather(padded, group)):
        split.paste(whole, part, rank)
    return whole
