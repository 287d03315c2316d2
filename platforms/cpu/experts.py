"""Choosing each token's experts, and running it through them."""

import numpy as np
import torch
from torch import Tensor

from modelzoo.platforms.cpu.functions import exponentiate
from modelzoo.platforms.cpu.launch import Data, Floats, Kernel, Longs, empty
from modelzoo.platforms.cpu.matmul import matmul
from modelzoo.platforms.cpu.norm import add_normed
from modelzoo.platforms.cpu.rows import allocate, padded, peak_of, release, widen
from modelzoo.platforms.fused import Epilogue, Norm, Routing
from modelzoo.platforms.switches import switches

#: Each thread reads every pair's row, which beyond this many no longer stay in its cache.
_MAX_ROUTED_PAIRS = 256


@Kernel
def _router_kernel(
    first: int, stop: int, logits: Data, weights: Floats, chosen: Longs, experts: int, top_k: int, renormalize: bool
) -> None:
    shares = allocate(padded(experts))
    for token in range(first, stop):
        widen(logits, token * experts, experts, shares, False)
        mass, kept = exponentiate(shares, experts, peak_of(shares, experts), 1.0), np.float32(0)
        for pair in range(token * top_k, (token + 1) * top_k):
            best, highest = 0, np.float32(-1)
            for expert in range(experts):
                share = shares[expert] if shares[expert] == shares[expert] else np.float32(2)  # NaN ranks first.
                if share > highest:
                    best, highest = expert, share
            chosen[pair], weights[pair], shares[best] = best, shares[best], -1
            kept += weights[pair]
        for pair in range(token * top_k, (token + 1) * top_k):
            weights[pair] /= kept if renormalize else mass
    release(shares)


def choose_experts(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """The `top_k` largest of each row's softmax, in fp32, and their indices."""
    logits, (tokens, experts) = logits.contiguous(), logits.shape
    weights, chosen = empty(logits, (tokens, top_k), torch.float32), empty(logits, (tokens, top_k), torch.int64)
    _router_kernel.launch(tokens, experts * top_k, (logits, weights, chosen), experts, top_k, renormalize)
    return weights, chosen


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
    """See `FusedKernels.run_experts`."""
    weights, chosen, gating = weights.float().contiguous(), chosen.long().contiguous(), Epilogue(activation, gated=True)
    most_tokens = max(_MAX_ROUTED_PAIRS // max(chosen.shape[1], 1), 1)
    if switches.batch_invariant and len(x) > most_tokens:
        parts = zip(*(tensor.split(most_tokens) for tensor in (x, weights, chosen)), strict=True)
        return torch.cat([run_experts(rows, shares, ids, gate_up, down, activation) for rows, shares, ids in parts])
    if chosen.numel() and len(x) <= most_tokens:
        activated = matmul(x, gate_up, norm=norm, epilogue=gating, routing=Routing(chosen))
        return matmul(activated, down, epilogue=Epilogue(residual=residual), routing=Routing(chosen, weights))
    x, experts = x if norm is None else add_normed(None, x, norm), len(down)
    sums = x.new_zeros(x.shape, dtype=torch.float32) if residual is None else residual.to(torch.float32, copy=True)
    ids, order = chosen.flatten().where(chosen.flatten() >= 0, experts).clamp(max=experts).sort(stable=True)
    counts = ids.bincount(minlength=experts + 1).tolist()
    tokens, shares = (order // max(chosen.shape[1], 1)).split(counts), weights.flatten()[order, None].split(counts)
    for expert in filter(counts.__getitem__, range(experts)):
        activated = matmul(x.index_select(0, tokens[expert]), gate_up[expert], epilogue=gating)
        results = matmul(activated, down[expert], epilogue=Epilogue(unrounded=True))
        sums.index_add_(0, tokens[expert], results * shares[expert])
    return sums.to(x.dtype)
