"""Ascend's mixture of experts. The number of tokens for each expert stays on the device."""

import torch_npu
from torch import Tensor

from modelzoo.platforms.ascend.activation import gated_activation

_MAX_EXPERTS, _MAX_CHOICES, _MAX_WIDTH = 1024, 512, 65535
#: Groups are given as counts, not as running totals.
_COUNTS = 1


def why_not_choose(top_k: int) -> str | None:
    return None if top_k <= _MAX_CHOICES else f"Ascend's routing takes up to {_MAX_CHOICES} choices"


def choose_experts(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    # The softmax has the dtype of its input.
    weights, chosen, _ = torch_npu.npu_moe_gating_top_k_softmax(logits.float(), k=top_k)
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights, chosen.long()


def why_not_run(chosen: Tensor, gate_up: Tensor) -> str | None:
    if not 1 < len(gate_up) <= _MAX_EXPERTS or max(gate_up.shape[1:]) > _MAX_WIDTH:
        return f"Ascend's grouped product takes from 2 to {_MAX_EXPERTS} experts, up to {_MAX_WIDTH} wide"
    return why_not_choose(chosen.shape[-1])


def run_experts(x: Tensor, weights: Tensor, chosen: Tensor, gate_up: Tensor, down: Tensor, activation: str) -> Tensor:
    experts = len(down)
    # Every choice must name an expert, so one that does not takes the nearest, with no weight.
    named = chosen.clamp(0, experts - 1)
    weights = weights.to(x.dtype).masked_fill(named != chosen, 0)
    rows, places, counts, _ = torch_npu.npu_moe_init_routing_v2(
        x.contiguous(),
        named.int().contiguous(),
        active_num=chosen.numel(),
        expert_num=experts,
        expert_tokens_num_type=_COUNTS,
        expert_tokens_num_flag=True,
        active_expert_range=[0, experts],
    )

    def matmul(rows: Tensor, matrices: Tensor) -> Tensor:
        return torch_npu.npu_grouped_matmul(
            [rows], [matrices.contiguous().mT], group_list=counts, group_list_type=_COUNTS, group_type=0, split_item=2
        )[0]

    results = matmul(gated_activation(matmul(rows, gate_up), activation), down)
    return torch_npu.npu_moe_token_unpermute(results, places, probs=weights)
