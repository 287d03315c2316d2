"""Qwen1.5-MoE's router and experts: each token picks 4 of 60 experts of 2,048 x 1,408."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.case import HAS_LIGER, Call, Case, Contender, calling, compiled, random
from benchmarks.kernels.rowwise import ROWS
from modelzoo.layers import Experts
from modelzoo.layers.moe.mixture import TopKRouter

if HAS_LIGER:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

_EXPERTS, _TOP_K, _HIDDEN, _WIDTH = 60, 4, 2048, 1408


def cases() -> Iterator[Case]:
    router = TopKRouter(_TOP_K, False)
    peers = {"torch": calling(router.forward_native)} | compiled(router.forward_native)
    for rows in ROWS:
        yield Case(
            f"Router, {rows:,} x {_EXPERTS}", partial(_logits, rows), calling(router), peers, 4 * rows * _EXPERTS
        )

    layer = Experts(_EXPERTS, _HIDDEN, _WIDTH).bfloat16()
    # The largest comes first, since Liger tunes itself on the first size that it sees.
    for tokens in (8160, 32, 1):
        in_use = _EXPERTS * (1 - (1 - _TOP_K / _EXPERTS) ** tokens)
        size, operations = 2 * _HIDDEN * _WIDTH * in_use, 2 * _HIDDEN * _WIDTH * _TOP_K * tokens
        make_inputs = partial(_routed, tokens)
        if tokens > 1:
            peers = {"torch": Contender(partial(_bare_grouped_mm, layer), gives_same_result=False)}
            label, ours = f"Experts' first product, {tokens:,} x {_TOP_K}", Contender(partial(_first_matmul, layer))
            yield Case(label, make_inputs, ours, peers, 2 * size, operations=2 * operations)
        with_torch = partial(_with_grouped_mm, layer)
        peers = {"torch": calling(with_torch)} | compiled(with_torch)
        if HAS_LIGER:
            peers["Liger"] = Contender(partial(_liger, layer), waits_for_device=True)
        yield Case(
            f"Experts, {tokens:,} x {_TOP_K}", make_inputs, calling(layer), peers, 3 * size, operations=3 * operations
        )


def _logits(tokens: int) -> tuple[Tensor]:
    return (torch.randn(tokens, _EXPERTS),)


def _routed(tokens: int) -> tuple[Tensor, ...]:
    return random(tokens, _HIDDEN), *torch.randn(tokens, _EXPERTS).softmax(-1).topk(_TOP_K)


def _sorted(chosen: Tensor) -> tuple[Tensor, Tensor]:
    experts, order = chosen.flatten().sort()
    return order, torch.searchsorted(experts, torch.arange(_EXPERTS, device=chosen.device), right=True, out_int32=True)


def _first_matmul(layer: Experts, x: Tensor, weights: Tensor, chosen: Tensor) -> Call:
    """With the gather before it and the activation after it, which the peer leaves out."""
    from modelzoo.platforms.triton.grouped_matmul import grouped_matmul
    from modelzoo.platforms.triton.routing import sort_pairs

    out, groups = x.new_empty((chosen.numel(), _WIDTH)), sort_pairs(chosen, _EXPERTS)

    def run() -> Tensor:
        grouped_matmul(x, layer.gate_up_proj, out, *groups, "silu")
        return out

    return run


def _bare_grouped_mm(layer: Experts, x: Tensor, weights: Tensor, chosen: Tensor) -> Call:
    order, ends = _sorted(chosen)
    return partial(torch._grouped_mm, x[order // _TOP_K], layer.gate_up_proj.mT, ends)


def _with_grouped_mm(layer: Experts, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
    order, ends = _sorted(chosen)
    gate, up = torch._grouped_mm(x[order // _TOP_K], layer.gate_up_proj.mT, ends).chunk(2, -1)
    results = torch._grouped_mm(F.silu(gate) * up, layer.down_proj.mT, ends)
    return (results[order.argsort()].view(len(x), _TOP_K, -1) * weights[..., None].to(x.dtype)).sum(1)


def _liger(layer: Experts, x: Tensor, weights: Tensor, chosen: Tensor) -> Call:
    return partial(LigerFusedMoEFunction.apply, x, layer.gate_up_proj, layer.down_proj, chosen.int(), weights)
