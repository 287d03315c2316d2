"""Many gated MLPs with stacked weights, each run on the tokens that chose it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modelzoo.layers.activation import activation_named, gated
from modelzoo.layers.dispatch.gradients import WithTensors, differentiable
from modelzoo.layers.dispatch.op import KernelOp, kernel, widen
from modelzoo.layers.linear import Packing
from modelzoo.platforms import ascend, cpu, triton


class Experts(KernelOp):
    """`experts(x, weights, chosen)`: for `x` `[tokens, hidden]`, the weighted sum of its chosen experts' outputs.

    `weights` and `chosen` are `[tokens, top_k]`. A choice that names no expert, such as -1, adds nothing.
    """

    #: The ranks whose shares add up to its output, if it is split.
    summing_group: Any = None

    def __init__(self, num_experts: int, hidden_size: int, intermediate_size: int, activation: str = "silu") -> None:
        super().__init__()
        self.activation = activation_named(activation)
        self.packings = {
            "gate_up_proj": Packing.gate_up(intermediate_size),
            "down_proj": Packing(down_proj=hidden_size),
        }
        self.gate_up_proj = nn.Parameter(torch.empty(num_experts, 2 * intermediate_size, hidden_size))
        self.down_proj = nn.Parameter(torch.empty(num_experts, hidden_size, intermediate_size))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for matrices in (self.gate_up_proj, self.down_proj):
            bound = matrices.shape[-1] ** -0.5
            nn.init.uniform_(matrices, -bound, bound)

    def own_choices(self, chosen: Tensor) -> Tensor:
        """Numbered from the first expert that this rank holds, so that those of other ranks name none."""
        return chosen

    def forward_native(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        check_choices(self, x, weights, chosen)
        out = torch.zeros_like(widen(x))
        in_use: Sequence[int] = range(len(self.down_proj))
        if not torch.compiler.is_compiling():
            # With none chosen, one runs on no tokens: other ranks would wait in vain for this one's gradient.
            in_use = [expert for expert in chosen.unique().tolist() if expert in in_use] or in_use[:1]
        # Indexing the stacks instead would make a gradient the size of a whole stack for each expert.
        gate_up, down = self.gate_up_proj.unbind(), self.down_proj.unbind()
        for expert in in_use:
            tokens, choices = torch.where(chosen == expert)
            result = F.linear(gated(F.linear(x[tokens], gate_up[expert]), self.activation), down[expert])
            out.index_add_(0, tokens, result.to(out.dtype) * weights[tokens, choices, None].to(out.dtype))
        return out.to(x.dtype)

    def decline_cuda(self, x: Tensor, *args: Any, **kwargs: Any) -> str | None:
        if not torch.is_autocast_enabled(x.device.type) and _mixed_dtypes(self, x):
            return "the input and the weights differ in dtype"
        return super().decline_cuda(x)

    @kernel(backward=True)
    def forward_cuda(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        check_choices(self, x, weights, chosen)
        dtype = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
        gate_up, down, activation = self.gate_up_proj.to(dtype), self.down_proj.to(dtype), self.activation
        kernels, needs_matrices = triton.experts, gate_up.requires_grad or down.requires_grad

        def backward(grads: Sequence[Tensor], x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Any:
            return kernels.run_experts_backward(grads[0], x, weights, chosen, gate_up, down, activation, needs_matrices)

        def reference(x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
            layer: Any = WithTensors(self, gate_up_proj=gate_up, down_proj=down)
            return Experts.forward_native(layer, x, weights, chosen)

        def forward(x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> tuple[Tensor]:
            return (kernels.run_experts(x, weights, chosen, gate_up, down, activation),)

        return differentiable(forward, backward, reference, x.to(dtype), weights, gate_up, down)[0].to(x.dtype)

    def decline_npu(self, x: Tensor, weights: Tensor, chosen: Tensor, *args: Any, **kwargs: Any) -> str | None:
        reason = super().decline_npu(x, weights, self.gate_up_proj, self.down_proj) or _mixed_dtypes(self, x)
        return reason or ascend.experts.why_not_run(chosen, self.gate_up_proj)

    def forward_npu(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        check_choices(self, x, weights, chosen)
        return ascend.experts.run_experts(x, weights, chosen, self.gate_up_proj, self.down_proj, self.activation)

    def decline_cpu(self, x: Tensor, weights: Tensor, chosen: Tensor, *args: Any, **kwargs: Any) -> str | None:
        gate_up, down = self.gate_up_proj, self.down_proj
        if reason := cpu.why_unusable(x, weights, gate_up, down) or _mixed_dtypes(self, x):
            return reason
        is_dense = gate_up.is_contiguous() and down.is_contiguous() and cpu.is_plain(chosen)
        return None if is_dense else "the weights or the choices are not dense"

    def forward_cpu(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        check_choices(self, x, weights, chosen)
        return cpu.kernels.run_experts(x, weights, chosen, self.gate_up_proj, self.down_proj, self.activation)

    def extra_repr(self) -> str:
        return f"{', '.join(map(str, self.down_proj.shape))}, activation={self.activation!r}"


def _mixed_dtypes(layer: Experts, x: Tensor) -> str | None:
    if torch.is_autocast_enabled(x.device.type) or not x.dtype == layer.gate_up_proj.dtype == layer.down_proj.dtype:
        return "autocast is on, or the input and the weights differ in dtype"
    return None


def check_choices(layer: Experts, x: Tensor, weights: Tensor, chosen: Tensor) -> None:
    experts, hidden_size, width = layer.down_proj.shape
    if layer.gate_up_proj.shape != (experts, 2 * width, hidden_size):
        raise ValueError(f"gate_up_proj must be {(experts, 2 * width, hidden_size)} to go with down_proj.")
    are_choices = chosen.ndim == 2 and not chosen.is_floating_point() and weights.shape == chosen.shape
    if not are_choices or x.shape != (len(chosen), hidden_size):
        raise ValueError(
            f"Experts take x [tokens, {hidden_size}], and weights and integer choices [tokens, top_k], "
            f"not {tuple(x.shape)}, {tuple(weights.shape)} and {chosen.dtype} {tuple(chosen.shape)}."
        )
