"""The calls that a `forward` is written with. Outside an engine's step, each simply calls its operands in order.

Within one, it hands those that are stock to a single launch, and calls the others as modules.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modelzoo.layers.activation import GeluAndMul, SiluAndMul, activate, soft_capped
from modelzoo.layers.fusion import lora
from modelzoo.layers.fusion.step import Branch, Fusion, as_written, current
from modelzoo.layers.norm.norms import BuiltInNorm, fused_norm
from modelzoo.platforms.collectives import sum_into
from modelzoo.platforms.fused import Epilogue, LowRank, Norm

Layer = Callable[[Tensor], Tensor]


def project(
    linear: Any,
    x: Tensor,
    *,
    norm: Layer | None = None,
    activation: Layer | str | None = None,
    soft_cap: float | None = None,
    gate: Callable[[], Tensor] | None = None,
    residual: Tensor | None = None,
    unrounded: bool = False,
    unsummed: bool = False,
) -> Tensor:
    """`residual + sigmoid(gate()) * soft_cap(activation(linear(norm(x))))`, without what is None.

    In a sealed subtree, `unrounded` permits a result in fp32, and `unsummed` asks a split layer for this rank's share.
    """
    opening, fusion = None if gate is None else gate(), current()
    x, norm = absorbed_norm(fusion, linear, x, norm)
    if fusion is None or (fusion := current()) is None or (weights := _weights_of(fusion, linear, x)) is None:
        return _finished(linear(x if norm is None else norm(x)), activation, soft_cap, opening, residual)

    operands = x, *weights, None if norm is None else fused_norm(norm)
    group, ending = getattr(linear, "summing_group", None), _ending(fusion, linear, activation, soft_cap)
    is_gate_plain = opening is None or (fusion.takes(opening) and opening.shape == (len(x), 1))
    if ending is None or not is_gate_plain or (group is not None and not ending.only_adds):
        y = _matmul(fusion, group, Epilogue(), *operands)
        return _finished(y if group is None else sum_into(y, group), activation, soft_cap, opening, residual)
    width = operands[1].shape[0] // (1 + ending.gated)
    residual, left_over = absorbed_residual(fusion, linear, residual, x, width)
    ending = ending._replace(gate=opening, unrounded=unrounded and fusion.sealed is not None)
    if group is None:
        ending = ending._replace(residual=residual, consumes_residual=residual is fusion.own_stream)
    y = _matmul(fusion, group, ending, *operands)
    if group is not None and not unsummed:
        y = add_shares(fusion, linear, group, y, residual)
    if residual is not None and fusion.sealed is not None:
        fusion.own_stream = y
    return added(left_over, y)


def add_branch(
    hidden: Tensor, branch: Any, *args: Any, norm: Layer | None = None, post_norm: Layer | None = None
) -> Tensor:
    """`hidden + post_norm(branch(norm(hidden), *args))`, without what is None."""
    x, norm = absorbed_norm(fusion := current(), branch, hidden, norm)
    if fusion is None or (fusion := current()) is None or not fusion.joins(branch, branch, Branch):
        y = branch(x if norm is None else norm(x), *args)
    elif post_norm is None:
        return branch(x, *args, norm=norm, residual=hidden)
    else:
        y = branch(x, *args, norm=norm)
    if post_norm is None:
        return added(hidden, y)
    if fusion is not None and (fusion := current()) is not None:
        misfit = _misfit(fusion, y)
        if fusion.joins(post_norm, post_norm, BuiltInNorm, misfit):
            residual, hidden = absorbed_residual(fusion, post_norm, hidden, y, y.shape[1])  # type: ignore[assignment]
            if residual is not None:
                return fusion.fenced().add_normed(residual, y, fused_norm(post_norm))
    return added(hidden, as_written(post_norm, y))


def shared_norm(host: nn.Module, x: Tensor, norm: Layer | None) -> tuple[Tensor, Layer | None]:
    """For several projections of `norm(x)`: their input, and the norm that each still has to apply."""
    x, norm = absorbed_norm(fusion := current(), host, x, norm)
    if norm is None:
        return x, None
    if fusion is None or fusion.sealed is None:
        return norm(x), None
    normed, left_over = fusion.kernels.norm_for_matmuls(x, fused_norm(norm))
    return normed, None if left_over is None else norm


def streamed_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, which in a step reads the weights as fast as a seam does."""
    if (fusion := current()) is not None and fusion.takes(x) and x.numel() and x.ndim:
        tensors = (weight,) if bias is None else (weight, bias)
        is_dense = all(fusion.takes(each) and each.is_contiguous() and each.dtype == x.dtype for each in tensors)
        if is_dense and weight.shape[1:] == x.shape[-1:] and (bias is None or bias.shape == weight.shape[:1]):
            return fusion.fenced().matmul(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], len(weight))
    return F.linear(x, weight, bias)


def absorbed_norm(fusion: Fusion | None, host: Any, x: Tensor, norm: Layer | None) -> tuple[Tensor, Layer | None]:
    """The input, and the norm if it is left to a launch. Any other has now run, and may have changed anything."""
    if norm is None:
        return x, None
    if fusion is None or not fusion.joins(host, norm, BuiltInNorm, _misfit(fusion, x)):
        return as_written(norm, x), None
    used, stream, normed = fusion.normed
    return (normed, None) if used is norm and stream is x else (x, norm)


def absorbed_residual(
    fusion: Fusion, host: Any, residual: Tensor | None, x: Tensor, width: int
) -> tuple[Tensor | None, Tensor | None]:
    """The residual that a launch on `x` takes, and the one that is left to add afterwards."""
    if residual is None:
        return None, None
    if fusion.rows is not None and len(residual) != len(x):
        residual = fusion.own_stream = residual[fusion.rows]
    fits = fusion.takes(residual) and residual.dtype == x.dtype and residual.shape == (x.shape[0], width)
    fusion.note(host, "the residual", None if fits else "differs from the branch in dtype or shape")
    return (residual, None) if fits else (None, residual)


def added(residual: Tensor | None, y: Tensor) -> Tensor:
    if residual is None:
        return y
    if (fusion := current()) is not None and fusion.rows is not None and len(residual) != len(y):
        residual = residual[fusion.rows]
    return residual + y


def gated_sum(residual: Tensor | None, gate: Tensor, y: Tensor) -> Tensor:
    share = gate.sigmoid().to(y.dtype)
    return share * y if residual is None else torch.addcmul(residual, share, y)


def add_shares(fusion: Fusion, layer: nn.Module, group: Any, share: Tensor, residual: Tensor | None) -> Tensor:
    """`residual` plus every rank's `share`. The next norm does that as it normalises, where it can."""
    if residual is None:
        return sum_into(share, group)
    norm = None if fusion.sealed is None else fusion.sealed.next_norms.get(layer)
    if norm is None or norm.group is not group or getattr(norm, "fp32_residual", False):
        return sum_into(share, group).add_(residual)
    normed, stream = norm.forward_with_allreduce_fusion(share, residual, inplace=True)
    fusion.normed = (norm, stream, normed)
    return stream


def _matmul(
    fusion: Fusion, group: Any, ending: Epilogue, x: Tensor, weight: Tensor, bias: Any, low_rank: Any, norm: Norm | None
) -> Tensor:
    """Where the ranks' outputs are summed, only the first adds the bias."""
    kernels: Any = fusion.fenced()
    if low_rank is not None:
        return kernels.adapted_matmul(x, weight, bias, norm, ending, low_rank)
    return kernels.matmul(x, weight, None if group is not None and group.rank() else bias, norm, ending)


def _misfit(fusion: Fusion, x: Any) -> str | None:
    return None if fusion.takes(x) and x.ndim == 2 else "is given something other than plain rows"


def _weights_of(fusion: Fusion, linear: Any, x: Tensor) -> tuple[Tensor, Tensor | None, LowRank | None] | None:
    """The weight, the bias and any adapter, if a launch may stand in for the layer."""
    low_rank = None
    if lora.is_lora(linear):
        base, found = linear.base_layer, lora.low_ranks(linear) if fusion.is_all_stock(linear) else None
        is_plain = (
            isinstance(base, nn.Linear)
            and not getattr(base, "group", None)
            and hasattr(fusion.kernels, "adapted_matmul")
        )
        if found is None or len(found) > 1 or not is_plain or not all(each.fits(base.weight) for each in found):
            fusion.unseal()
            fusion.note(linear, linear, "is not one plain LoRA adapter on a stock layer")
            return None
        if not fusion.joins(linear, linear, type(linear), _misfit(fusion, x)):
            return None
        linear, low_rank = base, next(iter(found), None)
    elif not fusion.joins(linear, linear, nn.Linear, _misfit(fusion, x)):
        return None
    return (weight, linear.bias, low_rank) if (weight := linear.weight).dtype == x.dtype and weight.ndim == 2 else None


def _ending(fusion: Fusion, linear: Any, activation: Any, soft_cap: float | None) -> Epilogue | None:
    if soft_cap is not None:
        fusion.note(linear, "the soft cap")
    if activation is None:
        return Epilogue(soft_cap=soft_cap)
    if isinstance(activation, str):
        fusion.note(linear, activation)
        return Epilogue(activation, soft_cap=soft_cap)
    is_joined = fusion.joins(linear, activation, SiluAndMul | GeluAndMul)
    return Epilogue(activation._activation, gated=True, soft_cap=soft_cap) if is_joined else None


def _finished(y: Tensor, activation: Any, soft_cap: float | None, opening: Tensor | None, residual: Any) -> Tensor:
    if activation is not None:
        y = activate(y, activation) if isinstance(activation, str) else as_written(activation, y)
    y = soft_capped(y, soft_cap)
    return added(residual, y) if opening is None else gated_sum(residual, opening, y)
