"""How the norm layers reach each set of kernels.

These are functions, not methods, because a kernel would ignore an override of a helper method. Each does the arithmetic
of the class `builtin` on the weights of `layer`.
"""

from functools import cache, partial
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor

from modelzoo.layers.dispatch.gradients import WithTensors, differentiable, is_tracked
from modelzoo.layers.dispatch.op import into
from modelzoo.layers.dispatch.stock import why_changed
from modelzoo.platforms import ascend, cpu, platform_for
from modelzoo.platforms.fused import NormSpec
from modelzoo.platforms.switches import switches
from modelzoo.platforms.tracing import is_traced


class VendorNorms(Protocol):
    """A vendor's operators, on `[rows, features]` and weights of one dtype. They have no options."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor: ...

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]: ...


def check_shapes(width: int, x: Tensor, residual: Tensor | None = None, addition: Tensor | None = None) -> None:
    if x.ndim == 0 or x.shape[-1] != width:
        raise ValueError(f"The norm has width {width}, but its input has shape {tuple(x.shape)}.")
    if addition is not None and residual is None:
        raise ValueError("post_residual_addition needs a residual.")
    for name, term in (("residual", residual), ("post_residual_addition", addition)):
        if term is not None and term.shape != x.shape:
            raise ValueError(f"{name} has shape {tuple(term.shape)}, but the input has shape {tuple(x.shape)}.")


def cpu_norm(
    builtin: Any,
    layer: Any,
    x: Tensor,
    residual: Tensor | None = None,
    addition: Tensor | None = None,
    bias: Tensor | None = None,
) -> Any:
    spec = builtin._spec(layer)
    check_shapes(spec.width, x, residual, addition)
    results = cpu.kernels.normalize(x, residual, addition, layer.weight, bias, spec)
    return results[0] if residual is None else results


def triton_norm(
    builtin: Any,
    layer: Any,
    out: Tensor | None,
    x: Tensor,
    residual: Tensor | None = None,
    addition: Tensor | None = None,
    bias: Tensor | None = None,
) -> Any:
    from modelzoo.platforms.triton.norm import normalize
    from modelzoo.platforms.triton.norm_backward import normalize_backward

    spec = builtin._spec(layer)
    check_shapes(spec.width, x, residual, addition)
    inputs = (x, residual, addition, layer.weight, bias)
    destination = None if is_tracked(*inputs) else out

    def forward(x: Tensor, residual: Any, addition: Any, weight: Any, bias: Any) -> tuple[Tensor, ...]:
        return normalize(x, residual, addition, weight, bias, spec, destination)

    def backward(grads: Any, x: Tensor, residual: Any, addition: Any, weight: Any, bias: Any) -> Any:
        sum_grad = None if residual is None else grads[1]
        x_grad, weight_grad = normalize_backward(grads[0], sum_grad, x, residual, addition, weight, spec)
        term_grads = [None if term is None else x_grad for term in (x, residual, addition)]
        return *term_grads, weight_grad, None if bias is None else grads[0].sum_to_size(bias.shape)

    def reference(x: Tensor, residual: Any, addition: Any, weight: Any, bias: Any) -> Any:
        terms = [term for term in (x, residual, addition) if term is not None]
        return builtin.forward_native(WithTensors(layer, weight=weight, bias=bias), *terms)

    results = differentiable(forward, backward, reference, *inputs)
    return into(out, results[0] if residual is None else results)


def hip_norm(
    builtin: Any,
    layer: Any,
    out: Tensor | None,
    x: Tensor,
    residual: Tensor | None = None,
    addition: Tensor | None = None,
    bias: Tensor | None = None,
) -> Any:
    """aiter's operator if it was asked for and can do all that this call needs, or else Triton's kernel."""
    if (aiter := _aiter_for(x, residual, layer.weight, bias)) is not None:
        spec, weight = builtin._spec(layer), layer.weight
        check_shapes(spec.width, x, residual, addition)
        if not spec.center and _beyond_vendors(spec, weight, x, residual, addition) is None:
            return into(out, _vendor_rms_norm(aiter, spec, weight, x, residual))
        if spec.center and weight is not None and bias is not None and weight.dtype == bias.dtype == x.dtype:
            return into(out, aiter.layer_norm(x.reshape(-1, spec.width), weight, bias, spec.eps).view(x.shape))
    return triton_norm(builtin, layer, out, x, residual, addition, bias)


def aiter_summed_norm(layer: Any, x: Tensor, residual: Any) -> Any:
    """A built-in `RMSNorm` of the sum of every rank's `x`, from aiter. With None, nothing has been summed."""
    if _aiter_for(x, residual, layer.weight) is None or why_changed(layer):
        return None
    spec, runs_kernel = layer._spec(), layer.choose(x, residual)[0] == "forward_hip"
    if not runs_kernel or _beyond_vendors(spec, layer.weight, x, residual, None):
        return None
    from modelzoo.platforms.aiter import all_reduce

    check_shapes(spec.width, x, residual)
    vendor: Any = SimpleNamespace(add_rms_norm=partial(all_reduce.add_rms_norm, group=layer.group))
    return _vendor_rms_norm(vendor, spec, layer.weight, x, residual)


def _aiter_for(x: Tensor, *operands: Tensor | None) -> Any:
    aiter = None if is_traced() or switches.batch_invariant else getattr(platform_for(x.device), "aiter", None)
    return aiter if aiter is not None and aiter.takes(x) and not is_tracked(x, *operands) else None


def why_not_ascend(layer: Any, x: Tensor, residual: Any, addition: Any) -> str | None:
    reason = ascend.why_unusable(x, residual, layer.weight)
    return reason or _beyond_vendors(layer._spec(), layer.weight, x, residual, addition)


def ascend_norm(builtin: Any, layer: Any, x: Tensor, residual: Any = None, addition: Any = None) -> Any:
    from modelzoo.platforms.ascend import norms

    spec = builtin._spec(layer)
    check_shapes(spec.width, x, residual, addition)
    if reason := _beyond_vendors(spec, layer.weight, x, residual, addition):  # An override may supply its own.
        raise ValueError(f"forward_npu cannot take these arguments: {reason}.")
    if not spec.weight_offset:
        return _vendor_rms_norm(norms, spec, layer.weight, x, residual)
    # The operator that also adds would need 1 + weight in 16 bits, which loses most of a small weight.
    total = x if residual is None else x + residual
    normed = norms.gemma_rms_norm(total.reshape(-1, spec.width), layer.weight, spec.eps).view(x.shape)
    return normed if residual is None else (normed, total)


def _beyond_vendors(spec: NormSpec, weight: Any, x: Tensor, residual: Any, addition: Any) -> str | None:
    for option, is_used in (
        ("var_hidden_size", spec.variance_width is not None),
        ("post_residual_addition", addition is not None),
        ("fp32_residual", residual is not None and spec.sum_dtype not in (None, x.dtype)),
        ("override_orig_dtype", spec.out_dtype not in (None, x.dtype)),
    ):
        if is_used:
            return f"the vendor's norm has no {option}"
    operands = (residual, None if spec.round_first else weight)
    if any(operand is not None and operand.dtype != x.dtype for operand in operands):
        return "the vendor's norm takes a weight and a residual in the input's dtype"
    return None


def _vendor_rms_norm(vendor: VendorNorms, spec: NormSpec, weight: Any, x: Tensor, residual: Tensor | None) -> Any:
    width, eps = spec.width, spec.eps
    # For Llama's order the operator only normalises, and its rounded result is scaled afterwards.
    inner, outer = (None, weight) if spec.round_first else (weight, None)
    inner, rows = _ones(width, x.dtype, x.device) if inner is None else inner, x.reshape(-1, width)
    if residual is None:
        normed, total = vendor.rms_norm(rows, inner, eps), None
    elif (results := vendor.add_rms_norm(rows, residual.reshape(-1, width), inner, eps)) is None:
        return None
    else:
        normed, total = results
    normed = (normed if outer is None else (normed * outer).to(x.dtype)).view(x.shape)
    return normed if total is None else (normed, total.view(x.shape))


@cache
def _ones(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.ones(width, dtype=dtype, device=device)
