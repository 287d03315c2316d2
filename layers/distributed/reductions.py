"""Collectives with gradients. Outside a split region, every rank holds the same tensor and its whole gradient."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from modelzoo.layers.dispatch.gradients import is_tracked
from modelzoo.layers.distributed.split import Split
from modelzoo.platforms.collectives import gather_columns, sum_into


class _Linear(torch.autograd.Function):
    """A linear map, given with its transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, apply: Any, transposed: Any) -> Tensor:
        ctx.maps = (transposed, apply)
        return apply(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Linear.apply(grad, *ctx.maps) if torch.is_grad_enabled() else ctx.maps[0](grad), None, None


def summed(x: Tensor, group: dist.ProcessGroup, *, inplace: bool = False) -> Tensor:
    """Leave a split region: the sum of every rank's share `x`. `inplace` permits it to be written over `x`."""
    if is_tracked(x):
        return _Linear.apply(x, partial(_sum_of_copies, group=group), _same)
    return sum_into(x, group) if inplace else _sum_of_copies(x, group)


def shared(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Enter a split region: `x` itself, whose gradient is then the sum of every rank's share."""
    return _Linear.apply(x, _same, partial(_sum_of_copies, group=group)) if is_tracked(x) else x


def gathered(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Every rank's `x`, joined along the last dimension."""
    if not is_tracked(x):
        return gather_columns(x, group)
    width, rank = x.shape[-1], group.rank()
    return _Linear.apply(x, partial(gather_columns, group=group), lambda whole: whole.narrow(-1, rank * width, width))


def with_copies_summed(shard: Tensor, split: Split, group: dist.ProcessGroup) -> Tensor:
    """`shard`. In the ranges that other ranks hold too, its gradient is the sum of all theirs."""
    if not is_tracked(shard) or sum(map(split.width, range(group.size()))) <= split.length:
        return shard
    copied = sorted({span.start for spans in split.ranges for span in spans if len(split.holders(span.start)) > 1})
    own = [
        (copied.index(start), offset, length) for start, offset, length in split.spans(group.rank()) if start in copied
    ]

    def sum_copies(grad: Tensor) -> Tensor:
        grad, sums = grad.clone(), grad.new_zeros((len(copied), own[0][2], *grad.shape[1:]))
        for index, offset, length in own:
            sums[index] = grad[offset : offset + length]
        sum_into(sums, group)
        for index, offset, length in own:
            grad[offset : offset + length] = sums[index]
        return grad

    return _Linear.apply(shard, _same, sum_copies) if copied else shard


def on_share(module: nn.Module, group: dist.ProcessGroup | None) -> Callable[..., Any]:
    """How to call a module that every rank holds whole, but applies only to its own heads or features."""
    if group is None or not is_tracked(*module.parameters()):
        return module
    parameters = {name: shared(parameter, group) for name, parameter in module.named_parameters()}
    return lambda *args: torch.func.functional_call(module, parameters, args)


def _same(x: Tensor) -> Tensor:
    return x.view_as(x)


def _sum_of_copies(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    return sum_into(x.clone(memory_format=torch.contiguous_format), group)
