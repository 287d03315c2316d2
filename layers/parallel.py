"""Layers whose weights are split between the ranks of a group. Each is built with the sizes of the whole layer."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from modelzoo.layers.dispatch.op import into, kernel
from modelzoo.layers.distributed.reductions import shared, summed, with_copies_summed
from modelzoo.layers.distributed.split import Split
from modelzoo.layers.embedding import Embedding
from modelzoo.layers.fusion.seams import streamed_linear
from modelzoo.layers.linear import Linear, Packing, cpu_linear
from modelzoo.layers.moe.experts import Experts


class ParallelLayer(nn.Module):
    """It is drawn whole and then cut, so ranks with the same seed hold the shares of one ordinary layer."""

    group: dist.ProcessGroup
    #: By the parameter's name. Every rank holds the others whole.
    splits: dict[str, Split]

    def take_shares(self, whole: nn.Module) -> None:
        """Replace the parameters with this rank's shares of those of `whole`."""
        for name, parameter in list(whole.named_parameters()):
            split, values = self.splits.get(name), parameter.detach()
            values = values.clone() if split is None else split.cut(values, self.group.rank())
            setattr(self, name, nn.Parameter(values, parameter.requires_grad))

    def _divide(self, group: dist.ProcessGroup, **splits: Split) -> None:
        self.group = group
        self.splits = {name: split for name, split in splits.items() if getattr(self, name) is not None}
        self.take_shares(self)


class ColumnParallelLinear(Linear, ParallelLayer):
    """Takes the whole input and gives this rank's outputs: an even share, or those that `split` says."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        group: dist.ProcessGroup,
        split: Split | None = None,
    ) -> None:
        split = split or Split.evenly(out_features, group.size())
        if (split.dim, split.length, len(split.ranges)) != (0, out_features, group.size()):
            raise ValueError(f"The split must divide {out_features} outputs between {group.size()} ranks.")
        super().__init__(in_features, out_features, bias)
        self._divide(group, weight=split, bias=split)
        self.out_features = len(self.weight)

    def forward_native(self, x: Tensor) -> Tensor:
        return F.linear(*_column_operands(self, x))

    @kernel(backward=True)
    def forward_cuda(self, x: Tensor) -> Tensor:
        return streamed_linear(*_column_operands(self, x))

    def forward_cpu(self, x: Tensor) -> Tensor:
        return cpu_linear(x, self.weight, self.bias)


class RowParallelLinear(Linear, ParallelLayer):
    """Takes this rank's even share of the inputs and gives the whole output. The bias is added once, after the sum."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True, *, group: dist.ProcessGroup) -> None:
        super().__init__(in_features, out_features, bias)
        self._divide(group, weight=Split.evenly(in_features, group.size(), dim=1))
        self.in_features, self.summing_group = self.weight.shape[1], group

    def forward_native(self, x: Tensor) -> Tensor:
        return self._completed(F.linear(x, self.weight))

    @kernel(backward=True)
    def forward_cuda(self, x: Tensor) -> Tensor:
        return self._completed(streamed_linear(x, self.weight, None))

    def forward_cpu(self, x: Tensor) -> Tensor:
        return self._completed(cpu_linear(x, self.weight, None))

    def _completed(self, share: Tensor) -> Tensor:
        total = summed(share, self.group, inplace=True)
        return total if self.bias is None else total + self.bias.to(total.dtype)


class VocabParallelEmbedding(Embedding, ParallelLayer):
    """Each rank holds an equal run of the vocabulary, padded at its end, and gets every token's embedding."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        scale: float | None = None,
        group: dist.ProcessGroup,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx, scale=scale)
        self._divide(group, weight=Split.padded(num_embeddings, group.size()))
        (own,) = self.splits["weight"].ranges[group.rank()]
        self.first_token = own.start
        if self.padding_idx is not None:
            self.padding_idx = own.index(self.padding_idx) if self.padding_idx in own else None

    def forward_native(self, token_ids: Tensor) -> Tensor:
        rows = token_ids - self.first_token
        nearest = rows.clamp(0, len(self.weight) - 1)
        return summed(super().forward_native(nearest).where((rows == nearest)[..., None], 0), self.group, inplace=True)


class ParallelExperts(Experts, ParallelLayer):
    """Each rank holds a share of every expert's width or, with `by_expert`, some whole experts. All see every token."""

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        activation: str = "silu",
        *,
        group: dist.ProcessGroup,
        by_expert: bool = False,
    ) -> None:
        super().__init__(num_experts, hidden_size, intermediate_size, activation)
        split = Split.evenly(num_experts if by_expert else intermediate_size, group.size())
        if by_expert:
            self._divide(group, gate_up_proj=split, down_proj=split)
        else:
            self._divide(group, gate_up_proj=Split.packed([replace(split, dim=1)] * 2), down_proj=replace(split, dim=2))
            self.packings["gate_up_proj"] = Packing.gate_up(split.width(group.rank()))
        self.first_expert = split.ranges[group.rank()][0].start if by_expert else 0
        self.summing_group = group

    def forward(self, x: Tensor, weights: Tensor, chosen: Tensor, *, out: Tensor | None = None) -> Any:  # type: ignore[override]
        share = super().forward(shared(x, self.group), shared(weights, self.group), self.own_choices(chosen))
        return into(out, summed(share, self.group, inplace=True))

    def own_choices(self, chosen: Tensor) -> Tensor:
        return chosen - self.first_expert if self.first_expert else chosen


def _column_operands(layer: ColumnParallelLinear, x: Tensor) -> tuple[Tensor, Any, Any]:
    own = {name: with_copies_summed(getattr(layer, name), split, layer.group) for name, split in layer.splits.items()}
    return shared(x, layer.group), own["weight"], own.get("bias")
