"""A mixture of experts: a router, the experts that it picks from, and an optional shared expert."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from modelzoo.layers.dispatch.gradients import differentiable
from modelzoo.layers.dispatch.op import MultiPlatformOp, kernel, widen
from modelzoo.layers.dispatch.repeating import RepeatingOp
from modelzoo.layers.fusion.seams import Layer, absorbed_residual, add_shares, added, gated_sum, project, shared_norm
from modelzoo.layers.fusion.step import Branch, current, sealing
from modelzoo.layers.linear import Linear
from modelzoo.layers.mlp import MLP, GatedMLP
from modelzoo.layers.moe.experts import Experts, check_choices
from modelzoo.layers.norm.norms import fused_norm
from modelzoo.platforms import ascend, cpu, triton


class MoE(MultiPlatformOp, Branch):
    """Sends each token of `[..., hidden]` to its `top_k` experts. Override `route` to choose them differently.

    Args:
        renormalize: make the chosen experts' weights sum to 1.
        shared_intermediate_size: the width of an expert that every token uses, behind a sigmoid gate.
        jitter: in training mode, multiply the input by uniform noise within this distance of 1.
    """

    slot = "moe"
    delegates = True
    _beside_seams = ("route",)

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        renormalize: bool = False,
        activation: str = "silu",
        shared_intermediate_size: int | None = None,
        jitter: float = 0.0,
    ) -> None:
        super().__init__()
        if not 1 <= top_k <= num_experts:
            raise ValueError(f"top_k (num_experts_per_tok) must be from 1 to the {num_experts} experts, not {top_k}.")
        self.jitter = jitter
        #: While it is a list, `router_logits` adds its results to it.
        self.recorded_logits: list[Tensor] | None = None
        self.gate = Linear(hidden_size, num_experts, bias=False)
        self.router = TopKRouter(top_k, renormalize)
        self.experts = Experts(num_experts, hidden_size, intermediate_size, activation)
        self.shared_expert = None
        if shared_intermediate_size is not None:
            self.shared_expert = GatedMLP(hidden_size, shared_intermediate_size, activation=activation, bias=False)
            self.shared_expert_gate = Linear(hidden_size, 1, bias=False)

    def router_logits(self, tokens: Tensor, norm: Layer | None = None) -> Tensor:
        """`[tokens, experts]`. These are what `output_router_logits` returns and the balancing loss sees."""
        logits = project(self.gate, tokens, norm=norm, unrounded=True)
        if self.recorded_logits is not None:
            self.recorded_logits.append(logits)
        return logits

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's weights and experts, both `[tokens, top_k]`. An expert of -1 drops that choice."""
        return self.router(logits)

    @sealing
    def forward_native(self, hidden: Tensor, *, norm: Layer | None = None, residual: Tensor | None = None) -> Tensor:
        tokens, norm = shared_norm(self, hidden if hidden.ndim == 2 else hidden.reshape(-1, hidden.shape[-1]), norm)
        if self.training and self.jitter > 0:
            tokens = tokens * torch.empty_like(tokens).uniform_(1 - self.jitter, 1 + self.jitter)
        logits = self.router_logits(tokens) if norm is None else self.router_logits(tokens, norm)
        if hidden.ndim == 2:
            return _mix(self, tokens, *self.route(logits), norm, residual)
        return added(residual, _mix(self, tokens, *self.route(logits), norm, None).view(hidden.shape))

    def _why_not_fused(self, kernels: Any) -> str | None:
        if self.training and self.jitter > 0:
            return "adds jitter"
        return None if self.recorded_logits is None else "records its router's logits"


class TopKRouter(RepeatingOp):
    """The `top_k` largest of an fp32 softmax over `[tokens, experts]`, and their indices. Ties go to the first."""

    def __init__(self, top_k: int, renormalize: bool = False) -> None:
        super().__init__()
        self.top_k = top_k
        self.renormalize = renormalize

    def forward_native(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        check_router_logits(logits, self.top_k)
        ranked, order = widen(logits).softmax(-1).sort(descending=True, stable=True)
        weights = ranked[:, : self.top_k]
        return weights / weights.sum(-1, keepdim=True) if self.renormalize else weights, order[:, : self.top_k]

    @kernel(backward=True)
    def forward_cuda(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        def backward(grads: Sequence[Tensor], logits: Tensor, weights: Tensor, chosen: Tensor) -> tuple[Tensor]:
            # Renormalised weights are a softmax over the chosen experts alone.
            shares = logits.float().softmax(-1)
            if self.renormalize:
                shares = torch.zeros_like(shares).scatter(1, chosen, weights)
            pulls = grads[0] * weights
            return ((-pulls.sum(-1, keepdim=True) * shares).scatter_add(1, chosen, pulls).to(logits.dtype),)

        check_router_logits(logits, self.top_k)
        weights, chosen = differentiable(
            lambda logits: triton.routing.choose_experts(logits, self.top_k, self.renormalize),
            backward,
            lambda logits: TopKRouter.forward_native(self, logits),
            logits,
            keeps_outputs=True,
        )
        return weights, chosen

    def decline_npu(self, logits: Tensor, *args: Any, **kwargs: Any) -> str | None:
        return super().decline_npu(logits) or ascend.experts.why_not_choose(self.top_k)

    def forward_npu(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        check_router_logits(logits, self.top_k)
        return ascend.experts.choose_experts(logits, self.top_k, self.renormalize)

    def forward_cpu(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        check_router_logits(logits, self.top_k)
        return cpu.kernels.choose_experts(logits, self.top_k, self.renormalize)

    def _launch_inputs(self) -> tuple[Hashable, tuple[Tensor, ...]]:
        return (self.top_k, self.renormalize), ()

    def extra_repr(self) -> str:
        return f"{self.top_k}, renormalize={self.renormalize}"


def _mix(moe: Any, x: Tensor, weights: Tensor, chosen: Tensor, norm: Layer | None, residual: Tensor | None) -> Tensor:
    """`residual` plus the outputs of the chosen experts and of the shared one, for `norm(x)`."""
    experts, fusion = moe.experts, current()
    if fusion is None or not _takes_experts(fusion, experts, x, weights, chosen):
        x = x if norm is None else norm(x)
        return added(residual, _with_shared_expert(moe, x, None, experts(x, weights, chosen)))
    check_choices(experts, x, weights, chosen)
    residual, left_over = absorbed_residual(fusion, experts, residual, x, x.shape[1])
    fusion.own_stream = None  # It may be `x` too.
    if norm is not None:
        fusion.note(experts, norm)
    group, shared_down = experts.summing_group, getattr(moe.shared_expert, "down_proj", None)
    if group is None:
        start = _with_shared_expert(moe, x, norm, residual)
    elif fusion.sealed is not None and getattr(shared_down, "summing_group", None) is group:  # One sum serves both.
        start = _with_shared_expert(moe, x, norm, None, unsummed=True)
    else:
        start, residual = None, _with_shared_expert(moe, x, norm, residual)
    y = fusion.fenced().run_experts(
        x, weights, experts.own_choices(chosen), experts.gate_up_proj, experts.down_proj, experts.activation,
        norm=None if norm is None else fused_norm(norm), residual=start,
    )  # fmt: skip
    y = y if group is None else add_shares(fusion, experts, group, y, residual)
    fusion.own_stream = None if fusion.sealed is None else y
    return added(left_over, y)


def _takes_experts(fusion: Any, experts: Any, x: Tensor, weights: Tensor, chosen: Tensor) -> bool:
    if not fusion.joins(experts, experts, Experts):
        return False
    is_plain = fusion.takes(x) and fusion.takes(weights) and type(chosen) is Tensor and chosen.device == x.device
    return is_plain and x.dtype == experts.gate_up_proj.dtype == experts.down_proj.dtype


def _with_shared_expert(moe: Any, x: Tensor, norm: Layer | None, residual: Any, **options: bool) -> Any:
    if (expert := moe.shared_expert) is None:
        return residual
    # Called between the expert's two projections, so that the second's weights arrive during this small launch.
    gate = partial(project, moe.shared_expert_gate, x, norm=norm, unrounded=True)
    if (fusion := current()) is not None and fusion.joins(expert, expert, GatedMLP | MLP):
        return expert(x, norm=norm, gate=gate, residual=residual, **options)
    return gated_sum(residual, gate(), expert(x if norm is None else norm(x)))


def balancing_loss(router_logits: Sequence[Tensor], top_k: int, mask: Tensor | None = None) -> Tensor:
    """Switch Transformer's loss over all the layers together: `top_k` for an even load, more for an uneven one."""
    shares = widen(torch.stack(list(router_logits))).softmax(-1)
    counted: Any = shares.new_ones(shares.shape[1]) if mask is None else mask.flatten().to(shares)
    counted = counted[:, None] / (counted.sum() * shares.shape[0])
    load = torch.zeros_like(shares).scatter(-1, shares.topk(top_k).indices, 1)
    return shares.shape[-1] * ((load * counted).sum((0, 1)) * (shares * counted).sum((0, 1))).sum()


def check_router_logits(logits: Tensor, top_k: int) -> None:
    if logits.ndim != 2 or logits.shape[1] < top_k:
        raise ValueError(f"Router logits must be [tokens, at least {top_k} experts], not {tuple(logits.shape)}.")
