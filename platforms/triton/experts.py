"""Running each token through its chosen experts, with no wait for the device."""

import triton
import triton.language as tl
from torch import Tensor

from modelzoo.platforms.fused import Epilogue, Norm, Routing
from modelzoo.platforms.switches import switches
from modelzoo.platforms.triton.activation import gated_activation, gated_activation_backward
from modelzoo.platforms.triton.grouped_matmul import grouped_matmul, matrix_gradients
from modelzoo.platforms.triton.launch import await_inputs, ceil_div, launch, operator
from modelzoo.platforms.triton.matmul import matmul
from modelzoo.platforms.triton.norm import normed
from modelzoo.platforms.triton.routing import sort_pairs

_COMBINE_TILE = 1024
_MAX_UNROLLED_CHOICES = 16


@triton.jit
def _combine_kernel(
    results: tl.tensor,
    weights: tl.tensor,
    chosen: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    if residual is not None:
        total += tl.load(residual + token * WIDTH + columns, columns < WIDTH)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        expert = tl.load(chosen + pair)
        result = tl.load(results + pair * WIDTH + columns, columns < WIDTH).to(tl.float32)
        if weights is not None:
            result *= tl.load(weights + pair).to(tl.float32)
        total += tl.where((expert >= 0) & (expert < EXPERTS), result, 0.0)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


@operator(writes=("out",))
def _run_pairs(
    x: Tensor,
    weights: Tensor,
    chosen: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: str,
    norm_weight: Tensor | None,
    eps: float,
    norm_offset: float,
    residual: Tensor | None,
    out: Tensor,
) -> None:
    """A matrix-vector product for each pair, with no sort. Nothing may be queued between the two launches."""
    weights, chosen, gate_up, down = (tensor.contiguous() for tensor in (weights, chosen, gate_up, down))
    norm = None if norm_weight is None else Norm(norm_weight, eps, norm_offset)
    activated = matmul(x, gate_up, norm=norm, epilogue=Epilogue(activation, gated=True), routing=Routing(chosen))
    matmul(activated, down, epilogue=Epilogue(residual=residual), routing=Routing(chosen, weights), out=out)


@operator(writes=("out",))
def _combine(
    results: Tensor, weights: Tensor | None, chosen: Tensor, residual: Tensor | None, out: Tensor, num_experts: int
) -> None:
    """Sum each token's rows of `results`, times their `weights`, onto `residual`."""
    tokens, width = out.shape
    weights, residual = (None if tensor is None else tensor.contiguous() for tensor in (weights, residual))
    launch(
        _combine_kernel, (tokens, ceil_div(width, _COMBINE_TILE)), results, weights, chosen.contiguous(), residual, out,
        EXPERTS=num_experts, TOP_K=chosen.shape[1], WIDTH=width, TILE=_COMBINE_TILE,
    )  # fmt: skip


def run_experts(
    x: Tensor,
    weights: Tensor,
    chosen: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: str,
    *,
    norm: Norm | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """For `x` `[tokens, hidden]`: `residual` plus the sum over its `chosen` experts' gated MLPs, times `weights`."""
    (experts, hidden, width), pairs, out = down.shape, chosen.numel(), x.new_empty(x.shape)
    # With this few pairs, hardly any two share an expert, so sorting would spare no reading.
    is_few = x.shape[0] == 1 or 4 * pairs <= experts
    in_pairs = is_few and 0 < chosen.shape[1] <= _MAX_UNROLLED_CHOICES and not switches.batch_invariant
    if norm is not None and (norm.center or not in_pairs):
        x, norm = normed(x, norm), None
    if in_pairs:
        norm_weight, eps, norm_offset, *_ = norm or (None, 0.0, 0.0)
        _run_pairs(x, weights, chosen, gate_up, down, activation, norm_weight, eps, norm_offset, residual, out)
        return out
    activated, results = x.new_empty((pairs, width)), x.new_empty((pairs, hidden))
    groups = sort_pairs(chosen, experts)
    grouped_matmul(x, gate_up, activated, *groups, activation)
    grouped_matmul(activated, down, results, *groups, None)
    _combine(results, weights, chosen, residual, out, experts)
    return out


def run_experts_backward(
    grad: Tensor,
    x: Tensor,
    weights: Tensor,
    chosen: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: str,
    needs_matrices: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The gradients of `x`, `weights`, `gate_up` and `down`. The first product is computed again instead of kept."""
    (experts, hidden, width), pairs = down.shape, chosen.numel()
    groups = sort_pairs(chosen, experts)
    projected, activated_grad = x.new_zeros((pairs, 2 * width)), x.new_zeros((pairs, width))
    grouped_matmul(x, gate_up, projected, *groups, None)
    grouped_matmul(grad, down.mT, activated_grad, *groups, None)
    activated, pair_weights = gated_activation(projected, activation), weights.reshape(pairs, 1)
    weights_grad = (activated_grad.float() * activated).sum(-1).view(weights.shape)
    projected_grad = gated_activation_backward(activated_grad * pair_weights, projected, activation)

    pair_grads, x_grad = x.new_empty((pairs, hidden)), x.new_empty(x.shape)
    grouped_matmul(projected_grad, gate_up.mT, pair_grads, *groups, None)
    _combine(pair_grads, None, chosen, None, x_grad, experts)
    if not needs_matrices:
        return x_grad, weights_grad, None, None
    gate_up_grad, down_grad = gate_up.new_empty(gate_up.shape), down.new_empty(down.shape)
    matrix_gradients(projected_grad, x, gate_up_grad, *groups)
    matrix_gradients(grad, (activated * pair_weights).to(x.dtype), down_grad, *groups)
    return x_grad, weights_grad, gate_up_grad, down_grad
