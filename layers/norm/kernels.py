"""The platform methods that the built-in norms share. Each does the arithmetic of its layer's `NormSpec`."""

from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from modelzoo.layers.dispatch.gradients import WithTensors, differentiable, is_tracked
from modelzoo.layers.dispatch.op import into, kernel
from modelzoo.layers.dispatch.stock import why_changed
from modelzoo.platforms import ascend, cpu, platform_for, triton
from modelzoo.platforms.fused import NormSpec
from modelzoo.platforms.launching.tracing import is_traced
from modelzoo.platforms.switches import switches
from modelzoo.platforms.vendor_norms import vendor_rms_norm, why_beyond_vendors

Term = Tensor | None


def check_shapes(width: int, x: Tensor, residual: Tensor | None = None, addition: Tensor | None = None) -> None:
    if x.ndim == 0 or x.shape[-1] != width:
        raise ValueError(f"The norm has width {width}, but its input has shape {tuple(x.shape)}.")
    if addition is not None and residual is None:
        raise ValueError("post_residual_addition needs a residual.")
    for name, term in (("residual", residual), ("post_residual_addition", addition)):
        if term is not None and term.shape != x.shape:
            raise ValueError(f"{name} has shape {tuple(term.shape)}, but the input has shape {tuple(x.shape)}.")


def cpu_norm(layer: Any, x: Tensor, residual: Term = None, post_residual_addition: Term = None) -> Any:
    spec, bias = _spec_and_bias(layer, x, residual, post_residual_addition)
    results = cpu.kernels.normalize(x, residual, post_residual_addition, layer.weight, bias, spec)
    return results[0] if residual is None else results


@kernel(backward=True, out=True)
def triton_norm(
    layer: Any, x: Tensor, residual: Term = None, post_residual_addition: Term = None, *, out: Term = None
) -> Any:
    spec, bias = _spec_and_bias(layer, x, residual, post_residual_addition)
    inputs = (x, residual, post_residual_addition, layer.weight, bias)
    destination = None if is_tracked(*inputs) else out

    def forward(x: Tensor, residual: Any, addition: Any, weight: Any, bias: Any) -> tuple[Tensor, ...]:
        return triton.norm.normalize(x, residual, addition, weight, bias, spec, destination)

    def backward(grads: Any, x: Tensor, residual: Any, addition: Any, weight: Any, bias: Any) -> Any:
        terms, sum_grad = (x, residual, addition), None if residual is None else grads[1]
        x_grad, weight_grad = triton.norm_backward.normalize_backward(grads[0], sum_grad, *terms, weight, spec)
        term_grads = [None if term is None else x_grad for term in terms]
        return *term_grads, weight_grad, None if bias is None else grads[0].sum_to_size(bias.shape)

    def reference(x: Tensor, residual: Any, addition: Any, weight: Any, bias: Any) -> Any:
        builtin: Any = next(cls for cls in type(layer).__mro__ if cls.__module__.startswith("modelzoo.layers."))
        terms = [term for term in (x, residual, addition) if term is not None]
        return builtin.forward_native(WithTensors(layer, weight=weight, bias=bias), *terms)

    results = differentiable(forward, backward, reference, *inputs)
    return into(out, results[0] if residual is None else results)


@kernel(backward=True, out=True)
def hip_norm(
    layer: Any, x: Tensor, residual: Term = None, post_residual_addition: Term = None, *, out: Term = None
) -> Any:
    """aiter's operator if it was asked for and can do all that this call needs, or else Triton's kernel."""
    (spec, bias), weight = _spec_and_bias(layer, x, residual, post_residual_addition), layer.weight
    if (aiter := _aiter_for(x, residual, weight, bias)) is not None:
        if not spec.center and why_beyond_vendors(spec, weight, x, residual, post_residual_addition) is None:
            return into(out, vendor_rms_norm(aiter, spec, weight, x, residual))
        if spec.center and weight is not None and bias is not None and weight.dtype == bias.dtype == x.dtype:
            return into(out, aiter.layer_norm(x.reshape(-1, spec.width), weight, bias, spec.eps).view(x.shape))
    return triton_norm(layer, x, residual, post_residual_addition, out=out)


def aiter_summed_norm(layer: Any, x: Tensor, residual: Any) -> Any:
    """A built-in `RMSNorm` of the sum of every rank's `x`, from aiter. With None, nothing has been summed."""
    if _aiter_for(x, residual, layer.weight) is None or why_changed(layer):
        return None
    spec, runs_kernel = layer._spec(), layer.choose(x, residual)[0] == "forward_hip"
    if not runs_kernel or why_beyond_vendors(spec, layer.weight, x, residual, None):
        return None
    from modelzoo.platforms.aiter import all_reduce

    check_shapes(spec.width, x, residual)
    vendor: Any = SimpleNamespace(add_rms_norm=partial(all_reduce.add_rms_norm, group=layer.group))
    return vendor_rms_norm(vendor, spec, layer.weight, x, residual)


def _aiter_for(x: Tensor, *operands: Tensor | None) -> Any:
    aiter = None if is_traced() or switches.batch_invariant else getattr(platform_for(x.device), "aiter", None)
    return aiter if aiter is not None and aiter.takes(x) and not is_tracked(x, *operands) else None


def ascend_norm(layer: Any, x: Tensor, residual: Term = None, post_residual_addition: Term = None) -> Any:
    spec, _ = _spec_and_bias(layer, x, residual, post_residual_addition)
    # An override may supply arguments that `decline_npu` has not seen.
    if reason := why_beyond_vendors(spec, layer.weight, x, residual, post_residual_addition):
        raise ValueError(f"forward_npu cannot take these arguments: {reason}.")
    if not spec.weight_offset:
        return vendor_rms_norm(ascend.norms, spec, layer.weight, x, residual)
    # The operator that also adds would need 1 + weight in 16 bits, which loses most of a small weight.
    total = x if residual is None else x + residual
    normed = ascend.norms.gemma_rms_norm(total.reshape(-1, spec.width), layer.weight, spec.eps).view(x.shape)
    return normed if residual is None else (normed, total)


def _spec_and_bias(layer: Any, x: Tensor, residual: Term, addition: Term) -> tuple[NormSpec, Term]:
    if residual is not None and not hasattr(layer, "forward_with_allreduce_fusion"):
        raise TypeError(f"{type(layer).__name__} takes no residual.")
    spec = layer._spec()
    check_shapes(spec.width, x, residual, addition)
    return spec, layer.bias if spec.center else None
