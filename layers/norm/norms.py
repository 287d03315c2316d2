"""RMS norms, with and without a fused residual sum, and LayerNorm."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from modelzoo.layers.dispatch.gradients import needs_gradient
from modelzoo.layers.dispatch.op import into, widen
from modelzoo.layers.dispatch.repeating import RepeatingOp
from modelzoo.layers.distributed.reductions import summed
from modelzoo.layers.norm import kernels
from modelzoo.layers.norm.kernels import Term, check_shapes
from modelzoo.platforms import ascend, cpu, triton
from modelzoo.platforms.fused import Norm, NormSpec
from modelzoo.platforms.vendor_norms import why_beyond_vendors

#: The normed tensor, or with a residual `(normed, sum)`.
Normed = Tensor | tuple[Tensor, Tensor]


class BuiltInNorm(RepeatingOp):
    slot: str | None = "norm"
    weight: Any

    def decline_cuda(self, x: Tensor, *args: Any, **kwargs: Any) -> str | None:
        if reason := _odd_weight(self.weight, x):
            return reason
        if x.ndim and x.shape[-1] > triton.MAX_NORM_BACKWARD_WIDTH and needs_gradient(self, x, args, kwargs):
            return f"the backward kernel takes rows of up to {triton.MAX_NORM_BACKWARD_WIDTH} features"
        return super().decline_cuda(x, *args, **kwargs)

    def decline_cpu(self, x: Tensor, *args: Any, **kwargs: Any) -> str | None:
        if reason := _odd_weight(weight := self.weight, x):
            return reason
        if (dtype := vars(self).get("override_orig_dtype")) not in (None, *cpu.DTYPES):
            return f"the CPU kernels do not give {dtype}"
        return cpu.why_unusable(x, weight, *args, *kwargs.values())

    def decline_npu(
        self, x: Tensor, residual: Any = None, post_residual_addition: Any = None, *args: Any, **kwargs: Any
    ) -> str | None:
        reason = _odd_weight(self.weight, x) or ascend.why_unusable(x, residual, self.weight)
        return reason or why_beyond_vendors(self._spec(), self.weight, x, residual, post_residual_addition)

    def reset_parameters(self) -> None:
        spec = self._spec()
        if self.weight is not None:
            nn.init.constant_(self.weight, 1 - spec.weight_offset)
        if spec.center and (bias := getattr(self, "bias", None)) is not None:
            nn.init.zeros_(bias)

    def extra_repr(self) -> str:
        return "{0.width}, eps={0.eps}".format(self._spec())

    def _spec(self) -> NormSpec:
        raise NotImplementedError

    def _why_not_fused(self, _: Any) -> str | None:
        spec = self._spec()
        if self.weight is None or self.weight.shape != (spec.width,):
            return "has no weight per feature"
        if spec.variance_width is not None or spec.out_dtype is not None:
            return f"sets {'override_orig_dtype' if spec.out_dtype else 'var_hidden_size'}"
        return "computes in another dtype than float32" if vars(self).get("dtype", torch.float) != torch.float else None

    def _launch_inputs(self) -> tuple[Hashable, tuple[Tensor, ...]]:
        if (weight := self._parameters.get("weight")) is None:  # Several times quicker than the attribute.
            weight = self.weight
        return self._spec(), () if weight is None else (weight,)


class _ResidualNorm(BuiltInNorm):
    group: dist.ProcessGroup | None

    def forward_with_allreduce_fusion(
        self, x: Tensor, residual: Term = None, post_residual_addition: Term = None, *, inplace: bool = False
    ) -> Normed:
        """Sum `x` over the layer's `group`, once, and then act as `forward` does. `inplace` lets it overwrite `x`."""
        terms = [residual] if post_residual_addition is None else [residual, post_residual_addition]
        terms = [] if residual is post_residual_addition is None else terms
        if self.group is not None:
            if isinstance(self, RMSNorm) and len(terms) == 1 and (result := kernels.aiter_summed_norm(self, x, *terms)):
                return result
            x = summed(x, self.group, inplace=inplace)
        return self(x, *terms)


class RMSNorm(_ResidualNorm):
    """Root-mean-square norm, computed in fp32.

    With a residual it normalises `(x + residual) + post_residual_addition` and returns `(normed, sum)`.

    Args:
        var_hidden_size: take the variance over only so many leading features.
        cast_x_before_out_mul: round to the output dtype before the weight is applied, as Llama does.
        fp32_residual: return the sum in fp32.
        override_orig_dtype: the dtype of the output and the sum, instead of the input's.
        group: the ranks that `forward_with_allreduce_fusion` sums over.
    """

    forward_cuda, forward_hip = kernels.triton_norm, kernels.hip_norm
    forward_npu, forward_cpu = kernels.ascend_norm, kernels.cpu_norm

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        var_hidden_size: int | None = None,
        cast_x_before_out_mul: bool = False,
        fp32_residual: bool = False,
        has_weight: bool = True,
        weight_dtype: torch.dtype | None = None,
        override_orig_dtype: torch.dtype | None = None,
        *,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__()
        if var_hidden_size is not None and not 0 < var_hidden_size <= hidden_size:
            raise ValueError(f"var_hidden_size must be from 1 to hidden_size ({hidden_size}), not {var_hidden_size}.")
        self.hidden_size = hidden_size
        self.variance_epsilon = eps
        self.variance_size_override = None if var_hidden_size == hidden_size else var_hidden_size
        self.cast_x_before_out_mul = cast_x_before_out_mul
        self.fp32_residual = fp32_residual
        self.override_orig_dtype = override_orig_dtype
        self.group = group
        self.weight = nn.Parameter(torch.ones(hidden_size, dtype=weight_dtype)) if has_weight else None

    def forward_native(
        self, x: Tensor, residual: Term = None, post_residual_addition: Term = None, *, out: Term = None
    ) -> Normed:
        check_shapes(self.hidden_size, x, residual, post_residual_addition)
        dtype = self.override_orig_dtype or x.dtype
        total = _wide_sum(x, residual, post_residual_addition)
        normed = _unit_rms(total, self.variance_epsilon, self.variance_size_override)
        if self.cast_x_before_out_mul:
            normed = normed.to(dtype)
        if self.weight is not None:
            normed = normed * self.weight
        normed = into(out, normed.to(dtype))
        return normed if residual is None else (normed, total if self.fp32_residual else total.to(dtype))

    def _spec(self) -> NormSpec:
        return NormSpec(
            self.hidden_size, self.variance_epsilon, self.variance_size_override,
            round_first=self.cast_x_before_out_mul, out_dtype=self.override_orig_dtype,
            sum_dtype=torch.float32 if self.fp32_residual else None,
        )  # fmt: skip


class GemmaRMSNorm(_ResidualNorm):
    """Gemma's RMS norm: it scales by `1 + weight` in fp32 and rounds last. Takes `RMSNorm`'s residual arguments."""

    forward_cuda, forward_npu, forward_cpu = kernels.triton_norm, kernels.ascend_norm, kernels.cpu_norm

    def __init__(self, hidden_size: int, eps: float = 1e-6, *, group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.variance_epsilon = eps
        self.group = group
        self.weight = nn.Parameter(torch.zeros(hidden_size))

    def forward_native(
        self, x: Tensor, residual: Term = None, post_residual_addition: Term = None, *, out: Term = None
    ) -> Normed:
        check_shapes(self.hidden_size, x, residual, post_residual_addition)
        total = _wide_sum(x, residual, post_residual_addition)
        normed = into(out, (_unit_rms(total, self.variance_epsilon) * (1 + widen(self.weight))).to(x.dtype))
        return normed if residual is None else (normed, total.to(x.dtype))

    def _spec(self) -> NormSpec:
        return NormSpec(self.hidden_size, self.variance_epsilon, weight_offset=1.0)


class Gemma3RMSNorm(BuiltInNorm):
    """`GemmaRMSNorm`'s arithmetic with no residual. It also serves per-head query and key norms, on strided views."""

    forward_cuda, forward_npu, forward_cpu = kernels.triton_norm, kernels.ascend_norm, kernels.cpu_norm

    def __init__(self, dim: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.dim = dim
        self.eps = eps
        self.weight = nn.Parameter(torch.zeros(dim))

    def forward_native(self, x: Tensor, *, out: Tensor | None = None) -> Tensor:
        check_shapes(self.dim, x)
        return into(out, (_unit_rms(widen(x), self.eps) * (1 + widen(self.weight))).to(x.dtype))

    def _spec(self) -> NormSpec:
        return NormSpec(self.dim, self.eps, weight_offset=1.0)


class LayerNorm(BuiltInNorm):
    """Layer norm that computes in `dtype` and returns the input's dtype."""

    forward_cuda, forward_hip, forward_cpu = kernels.triton_norm, kernels.hip_norm, kernels.cpu_norm

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        elementwise_affine: bool = True,
        bias: bool = True,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.variance_epsilon = eps
        self.dtype = dtype
        self.weight = nn.Parameter(torch.ones(hidden_size)) if elementwise_affine else None
        self.bias = nn.Parameter(torch.zeros(hidden_size)) if elementwise_affine and bias else None

    def forward_native(self, x: Tensor, *, out: Tensor | None = None) -> Tensor:
        check_shapes(self.hidden_size, x)
        weight, bias = (None if tensor is None else tensor.to(self.dtype) for tensor in (self.weight, self.bias))
        normed = F.layer_norm(x.to(self.dtype), (self.hidden_size,), weight, bias, self.variance_epsilon)
        return into(out, normed.to(x.dtype))

    def decline_cuda(self, *args: Any, **kwargs: Any) -> str | None:
        return _beyond_layer_norm_kernels(self) or super().decline_cuda(*args, **kwargs)

    def decline_cpu(self, *args: Any, **kwargs: Any) -> str | None:
        return _beyond_layer_norm_kernels(self) or super().decline_cpu(*args, bias=self.bias, **kwargs)

    def _spec(self) -> NormSpec:
        return NormSpec(self.hidden_size, self.variance_epsilon, center=True)

    def _launch_inputs(self) -> tuple[Hashable, tuple[Tensor, ...]]:
        (settings, own), bias = super()._launch_inputs(), self._parameters.get("bias")
        bias = self.bias if bias is None else bias
        return (settings, self.dtype, bias is None), own if bias is None else (*own, bias)


def fused_norm(layer: Any) -> Norm:
    """A built-in norm as fused kernels take it."""
    spec = layer._spec()
    return Norm(layer.weight, spec.eps, spec.weight_offset, spec.center, layer.bias if spec.center else None)


def _odd_weight(weight: Tensor | None, x: Tensor) -> str | None:
    """A subclass may give itself a weight per head, say, which native broadcasts."""
    return None if weight is None or weight.shape == x.shape[-1:] else "the weight is not one value per feature"


def _beyond_layer_norm_kernels(layer: LayerNorm) -> str | None:
    if layer.dtype != torch.float32:
        return f"the kernel computes in float32, not {layer.dtype}"
    is_odd = (bias := layer.bias) is not None and bias.shape != (layer.hidden_size,)
    return "the bias is not one value per feature" if is_odd else None


def _wide_sum(x: Tensor, residual: Tensor | None, addition: Tensor | None) -> Tensor:
    total = widen(x) if residual is None else widen(x) + residual
    return total if addition is None else total + addition


def _unit_rms(x: Tensor, eps: float, variance_width: int | None = None) -> Tensor:
    measured = x if variance_width is None else x[..., :variance_width]
    return x * torch.rsqrt(measured.square().mean(-1, keepdim=True) + eps)
