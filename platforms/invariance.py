"""Batch invariance: a row's result has the same bits whatever other rows are computed with it.

Kernels read the switch, and then sum in an order that the number of rows does not decide. PyTorch's own operators give
no such promise, so the few that layers use between kernels are rerouted here.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from modelzoo.platforms.fused import FusedKernels
from modelzoo.platforms.overrides import dispatching
from modelzoo.platforms.selection import platform_for
from modelzoo.platforms.switches import Switched, switches


def batch_invariant(enabled: bool = True) -> AbstractContextManager[None]:
    """Within the block, layers give a token the same bits in any batch. One that cannot raises an error."""
    return Switched(batch_invariant=_Rerouting() if enabled else None)


def invariant_kernels(device: torch.device) -> FusedKernels:
    platform = platform_for(device)
    if switches.native:
        raise ValueError("Batch invariance needs kernels, and the reference path is forced.")
    if not platform.has_invariant_kernels or (kernels := platform.fused_kernels()) is None:
        raise ValueError(f"The {platform.name} platform has no batch-invariant kernels.")
    return kernels


class _Rerouting(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        route, kwargs = _ROUTES.get(function), kwargs or {}
        if route is None or not switches.batch_invariant or "out" in kwargs:
            return dispatching(function)(*args, **kwargs)
        return route(function, *args, **kwargs)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _kernel_matmul(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        with batch_invariant(False):
            return (
                grad @ weight if for_x else None,
                grad.T @ x if for_weight else None,
                grad.sum(0) if for_bias else None,
            )


def _kernel_matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    kernels = invariant_kernels(x.device)
    if x.dtype not in kernels.DTYPES or type(x) is not Tensor or type(weight) not in (Tensor, nn.Parameter):
        raise ValueError(f"Batch-invariant products take plain 16- or 32-bit tensors, not {type(weight)} in {x.dtype}.")
    return kernels.matmul(x, weight.contiguous(), None if bias is None else bias.contiguous())


def _rows_matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = x if x.ndim == 2 else x[None].flatten(0, -2)
    values = (_Matmul.apply if torch.is_grad_enabled() else _kernel_matmul)(rows, weight, bias)
    return values if x.ndim == 2 else values.view(*x.shape[:-1], len(weight))


def _linear(original: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not input.is_floating_point() or input.is_meta or weight.ndim != 2 or not input.ndim:
        return original(input, weight, bias)
    if torch.is_autocast_enabled(input.device.type):
        dtype = torch.get_autocast_dtype(input.device.type)
        input, weight, bias = input.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    if any(each is not None and (each.dtype, each.device) != (input.dtype, input.device) for each in (weight, bias)):
        return original(input, weight, bias)  # For its error.
    return _rows_matmul(input, weight, bias)


def _matmul(original: Any, input: Tensor, other: Any) -> Tensor:
    if not isinstance(other, Tensor) or other.ndim != 2 or input.dtype == torch.float64:
        return original(input, other)
    return _linear(lambda *_: original(input, other), input, other.T)


def _row_sum(original: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A sum or a mean over the last dimension, as a product with ones."""
    given = dict(zip(("dim", "keepdim"), args, strict=False)) | kwargs
    is_rowwise = input.ndim > 1 and given.get("dim") in (-1, input.ndim - 1) and given.keys() <= {"dim", "keepdim"}
    if not is_rowwise or not input.is_floating_point() or input.itemsize > 4 or input.is_meta or not input.numel():
        return original(input, *args, **kwargs)
    sums = _rows_matmul(input.float(), input.new_ones((1, input.shape[-1]), dtype=torch.float32))
    sums = sums / input.shape[-1] if original in (torch.mean, Tensor.mean) else sums
    return (sums if given.get("keepdim") else sums[..., 0]).to(input.dtype)


def _elementwise(original: Any, *args: Any, **kwargs: Any) -> Tensor:
    """On the CPU these round the elements after the last whole vector differently. With gaps, none is in a vector."""
    if not args or not isinstance(x := args[0], Tensor) or not x.is_cpu or not x.is_floating_point():
        return original(*args, **kwargs)
    result = original(torch.stack((x, x), -1)[..., 0], *args[1:], **kwargs)
    return x.copy_(result) if kwargs.get("inplace") else result


_ROUTES: dict[Any, Callable[..., Tensor]] = {F.linear: _linear, torch.matmul: _matmul, Tensor.matmul: _matmul}
_ROUTES |= dict.fromkeys((torch.sum, Tensor.sum, torch.mean, Tensor.mean), _row_sum)
_ROUTES |= dict.fromkeys((F.silu, F.gelu, torch.sigmoid, Tensor.sigmoid, torch.addcmul), _elementwise)
_ROUTES |= dict.fromkeys((torch.pow, Tensor.pow, Tensor.__pow__, Tensor.__rpow__), _elementwise)
