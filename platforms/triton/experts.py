"""Running each token through its chosen experts, with no wait for the device."""

import triton
import triton.language as tl
from torch import Tensor

from modelzoo.platforms.triton.activation import gated_activation, gated_activation_backward
from modelzoo.platforms.triton.functions import activate
from modelzoo.platforms.triton.grouped_product import grouped_product, matrix_gradients
from modelzoo.platforms.triton.launch import await_inputs, ceil_div, launch, operator, power_of_two
from modelzoo.platforms.triton.routing import sort_pairs

_COMBINE_TILE = 1024
_OUTPUTS_PER_PROGRAM = 4


@triton.jit
def _pair_product_kernel(
    x: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    chosen: tl.tensor,
    PAIRS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    pair = tl.program_id(1)
    expert = tl.load(chosen + pair).to(tl.int64)
    if (expert < 0) | (expert >= EXPERTS):
        return
    outputs = tl.program_id(0) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    matrices += (expert * (OUTPUTS if ACTIVATION is None else 2 * OUTPUTS) + outputs[:, None]) * INPUTS
    total, up = tl.zeros([OUTPUT_TILE, INPUT_TILE], tl.float32), tl.zeros([OUTPUT_TILE, INPUT_TILE], tl.float32)
    for first in range(0, INPUTS, INPUT_TILE):
        inner = first + tl.arange(0, INPUT_TILE)[None, :]
        mask = (outputs < OUTPUTS)[:, None] & (inner < INPUTS)
        vector = tl.load(x + pair // PAIRS_PER_ROW * INPUTS + inner, inner < INPUTS, other=0.0).to(tl.float32)
        total += vector * tl.load(matrices + inner, mask, other=0.0).to(tl.float32)
        if ACTIVATION is not None:
            up += vector * tl.load(matrices + OUTPUTS * INPUTS + inner, mask, other=0.0).to(tl.float32)
    result = tl.sum(total, 1)
    if ACTIVATION is not None:
        activated, _ = activate(result, ACTIVATION)
        result = activated * tl.sum(up, 1)
    tl.store(out + pair * OUTPUTS + outputs, result, outputs < OUTPUTS)


@triton.jit
def _combine_kernel(
    results: tl.tensor,
    weights: tl.tensor,
    chosen: tl.tensor,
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
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        expert = tl.load(chosen + pair)
        result = tl.load(results + pair * WIDTH + columns, columns < WIDTH).to(tl.float32)
        if weights is not None:
            result *= tl.load(weights + pair).to(tl.float32)
        total += tl.where((expert >= 0) & (expert < EXPERTS), result, 0.0)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


@operator(writes=("out",))
def _pair_product(x: Tensor, matrices: Tensor, out: Tensor, chosen: Tensor, activation: str | None) -> None:
    """`grouped_product` for a few pairs: a matrix-vector product each, with no sort."""
    (pairs, outputs), inputs = out.shape, x.shape[1]
    launch(
        _pair_product_kernel, (ceil_div(outputs, _OUTPUTS_PER_PROGRAM), pairs),
        x.contiguous(), matrices.contiguous(), out, chosen.contiguous(),
        PAIRS_PER_ROW=pairs // max(x.shape[0], 1), EXPERTS=matrices.shape[0], OUTPUTS=outputs, INPUTS=inputs,
        ACTIVATION=activation, OUTPUT_TILE=_OUTPUTS_PER_PROGRAM, INPUT_TILE=min(power_of_two(inputs), 1024),
    )  # fmt: skip


@operator(writes=("out",))
def _combine(results: Tensor, weights: Tensor | None, chosen: Tensor, out: Tensor, num_experts: int) -> None:
    """Sum each token's rows of `results`, times their `weights`."""
    tokens, width = out.shape
    launch(
        _combine_kernel, (tokens, ceil_div(width, _COMBINE_TILE)),
        results, None if weights is None else weights.contiguous(), chosen.contiguous(), out,
        EXPERTS=num_experts, TOP_K=chosen.shape[1], WIDTH=width, TILE=_COMBINE_TILE,
    )  # fmt: skip


def run_experts(x: Tensor, weights: Tensor, chosen: Tensor, gate_up: Tensor, down: Tensor, activation: str) -> Tensor:
    """For `x` `[tokens, hidden]`: the sum over its `chosen` experts' gated MLPs, times `weights`."""
    (experts, hidden, width), pairs = down.shape, chosen.numel()
    activated, results, out = x.new_empty((pairs, width)), x.new_empty((pairs, hidden)), x.new_empty(x.shape)
    # With this few pairs, hardly any two share an expert, so sorting would spare no reading.
    if x.shape[0] == 1 or 4 * pairs <= experts:
        _pair_product(x, gate_up, activated, chosen, activation)
        _pair_product(activated, down, results, chosen, None)
    else:
        groups = sort_pairs(chosen, experts)
        grouped_product(x, gate_up, activated, *groups, activation)
        grouped_product(activated, down, results, *groups, None)
    _combine(results, weights, chosen, out, experts)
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
    grouped_product(x, gate_up, projected, *groups, None)
    grouped_product(grad, down.mT, activated_grad, *groups, None)
    activated, pair_weights = gated_activation(projected, activation), weights.reshape(pairs, 1)
    weights_grad = (activated_grad.float() * activated).sum(-1).view(weights.shape)
    projected_grad = gated_activation_backward(activated_grad * pair_weights, projected, activation)

    pair_grads, x_grad = x.new_empty((pairs, hidden)), x.new_empty(x.shape)
    grouped_product(projected_grad, gate_up.mT, pair_grads, *groups, None)
    _combine(pair_grads, None, chosen, x_grad, experts)
    if not needs_matrices:
        return x_grad, weights_grad, None, None
    gate_up_grad, down_grad = gate_up.new_empty(gate_up.shape), down.new_empty(down.shape)
    matrix_gradients(projected_grad, x, gate_up_grad, *groups)
    matrix_gradients(grad, (activated * pair_weights).to(x.dtype), down_grad, *groups)
    return x_grad, weights_grad, gate_up_grad, down_grad
