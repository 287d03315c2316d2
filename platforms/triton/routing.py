"""Choosing each token's experts, and listing each expert's tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modelzoo.platforms.switches import switches
from modelzoo.platforms.triton.launch import await_inputs, launch, operator, power_of_two, predictable, unit_stride

_SORT_TILE = 2048


@triton.jit
def _top_k_kernel(
    logits: tl.tensor,
    weights: tl.tensor,
    chosen: tl.tensor,
    row_stride: int,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    LANES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, LANES)
    scores = tl.load(logits + token * row_stride + experts, experts < EXPERTS, other=float("-inf")).to(tl.float32)
    shares = tl.exp(scores - tl.max(scores))
    # NaN ranks first, so that it reaches the output and every rank is filled.
    candidates = tl.where(experts < EXPERTS, tl.where(shares == shares, shares, 2.0), -1.0)
    ranks = tl.full([LANES], -1, tl.int32)
    for rank in tl.static_range(TOP_K):
        best = experts == tl.argmax(candidates, 0)
        ranks = tl.where(best, rank, ranks)
        candidates = tl.where(best, -1.0, candidates)
    total = tl.sum(tl.where(ranks >= 0, shares, 0.0)) if RENORMALIZE else tl.sum(shares)
    tl.store(weights + token * TOP_K + ranks, shares / total, ranks >= 0)
    tl.store(chosen + token * TOP_K + ranks, experts, ranks >= 0)


@triton.jit(do_not_specialize=["num_pairs"])
def _sort_kernel(
    chosen: tl.tensor, order: tl.tensor, bounds: tl.tensor, num_pairs: int, TILE: tl.constexpr, PDL: tl.constexpr
) -> None:
    await_inputs(PDL)
    expert = tl.program_id(0)
    earlier = tl.zeros([TILE], tl.int32)
    for first in range(0, num_pairs, TILE):
        pairs = first + tl.arange(0, TILE)
        ids = tl.load(chosen + pairs, pairs < num_pairs, other=-1)
        earlier += ((ids >= 0) & (ids < expert)).to(tl.int32)
    stop = tl.sum(earlier)
    tl.store(bounds + 2 * expert, stop)
    for first in range(0, num_pairs, TILE):
        pairs = first + tl.arange(0, TILE)
        own = tl.load(chosen + pairs, pairs < num_pairs, other=-1) == expert
        tl.store(order + stop + tl.cumsum(own.to(tl.int32)) - 1, pairs, own)
        stop += tl.sum(own.to(tl.int32))
    tl.store(bounds + 2 * expert + 1, stop)


@operator(writes=("weights", "chosen"))
def _choose_experts(logits: Tensor, weights: Tensor, chosen: Tensor, renormalize: bool) -> None:
    logits = predictable(logits) if switches.batch_invariant else unit_stride(logits)
    tokens, experts = logits.shape
    launch(
        _top_k_kernel, (tokens,), logits, weights, chosen, logits.stride(0),
        EXPERTS=experts, TOP_K=chosen.shape[1], RENORMALIZE=renormalize, LANES=power_of_two(experts), num_warps=1,
    )  # fmt: skip


def choose_experts(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """The `top_k` largest of each row's softmax, in fp32, and their indices."""
    weights = logits.new_empty((logits.shape[0], top_k), dtype=torch.float32)
    chosen = logits.new_empty((logits.shape[0], top_k), dtype=torch.int64)
    _choose_experts(logits, weights, chosen, renormalize)
    return weights, chosen


@operator(writes=("order", "bounds"))
def _sort_pairs(chosen: Tensor, order: Tensor, bounds: Tensor) -> None:
    launch(
        _sort_kernel,
        (bounds.shape[0],),
        chosen.contiguous(),
        order,
        bounds,
        chosen.numel(),
        TILE=_SORT_TILE,
        num_warps=8,
    )


def sort_pairs(chosen: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """Sort the pairs of a token and a choice by expert: expert `e` has `order[bounds[e, 0] : bounds[e, 1]]`.

    A pair is an index into the flattened `chosen`. Pairs whose expert does not exist are left out.
    """
    order = chosen.new_empty(chosen.numel(), dtype=torch.int32)
    bounds = chosen.new_empty((num_experts, 2), dtype=torch.int32)
    _sort_pairs(chosen, order, bounds)
    return order, bounds
