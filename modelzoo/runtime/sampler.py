"""Choosing tokens from logits, on the device and without waiting for it."""

import torch
from torch import Tensor

from modelzoo.runtime.options import Sampling

#: Probabilities are summed as integers, which is exact in any order. The likeliest token weighs this much.
_UNIT = 2.0**40


def penalize(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    """Make the tokens marked in `seen` less likely."""
    return torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)


def draw(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> Tensor:
    """A token per row, decided by that row's logits and its own number in [0, 1) alone.

    Temperature, top-k, top-p and min-p apply in that order, as in transformers.
    """
    # Subtracting the peak first keeps a tiny temperature from overflowing.
    weights = ((logits - logits.amax(-1, keepdim=True)) / max(sampling.temperature, 1e-30)).exp_()
    cumulative = (weights * _UNIT).long().mul_(kept(weights, sampling)).cumsum_(-1)
    targets = (uniforms[:, None] * cumulative[:, -1:]).long()
    return torch.searchsorted(cumulative, targets, right=True)[:, 0].clamp_(max=logits.shape[-1] - 1)


def kept(weights: Tensor, sampling: Sampling) -> Tensor:
    """Which tokens pass the filters, given probabilities relative to the likeliest. Equal ones pass together."""
    keep = weights >= sampling.min_p
    top_k = sampling.top_k if 0 < sampling.top_k < weights.shape[-1] else None
    if top_k is None and sampling.top_p == 1:
        return keep
    ranked = weights.sort(descending=True).values if top_k is None else weights.topk(top_k).values
    if top_k is not None:
        keep &= weights >= ranked[:, -1:]
    if sampling.top_p < 1:
        mass = ranked.cumsum(-1)
        total = mass[:, -1:] if top_k is None else weights.where(weights >= ranked[:, -1:], 0).sum(-1, keepdim=True)
        last = (mass < sampling.top_p * total).sum(-1, keepdim=True).clamp_(max=ranked.shape[-1] - 1)
        keep &= weights >= ranked.gather(-1, last)
    return keep
