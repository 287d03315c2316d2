"""Choosing tokens from logits, on the device and without waiting for it, so that a graph can do it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from modelzoo.layers.dispatch.op import KernelOp
from modelzoo.layers.logits import Logprobs
from modelzoo.platforms import cpu, platform_for, triton
from modelzoo.runtime.requests.options import SamplingParams
from modelzoo.runtime.requests.request import Request

#: Probabilities are summed as integers, which is exact in any order. The likeliest token weighs this much.
_UNIT = 2.0**40
_LOWEST_TEMPERATURE = 1e-30


class Sampler:
    """Keeps what it needs of each row's request at fixed addresses on the device."""

    def __init__(self, device: torch.device, max_rows: int) -> None:
        self._logprobs, self._draw = Logprobs(), Draw()
        self._seeds = torch.zeros(max_rows, dtype=torch.int64, device=device)
        #: With a repetition penalty: which tokens each row's request holds.
        self._seen: Tensor | None = None
        self._requests: Sequence[Request] = ()

    def assign(self, requests: Sequence[Request], params: SamplingParams) -> None:
        """Give the next step's rows to `requests`. The host knows every token of those that were not in the last."""
        if requests == self._requests:
            return
        previous, self._requests = self._requests, requests
        if requests and params.temperature:
            self._seeds[: len(requests)] = self._upload([request.seed for request in requests])
        if self._seen is not None and params.repetition_penalty != 1:
            self._mark_seen(self._seen, previous)

    def choose(self, logits: Tensor, positions: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor]:
        """Each row's token and its log-probability. `positions` are those of the tokens that gave the logits."""
        rows = len(logits)
        if not rows or (params.temperature == 0 and params.repetition_penalty == 1):
            logprobs, tokens = self._logprobs(logits)
            return tokens, logprobs
        seen = None if params.repetition_penalty == 1 else self._seen_for(logits)[:rows]
        adjusted = logits if seen is None else penalize(logits.float(), seen, params.repetition_penalty)
        if params.temperature == 0:
            _, tokens = self._logprobs(adjusted)
        else:
            tokens = self._draw(adjusted, self._seeds[:rows], positions, params)
        if seen is not None:
            seen.scatter_(-1, tokens[:, None], True)
        return tokens, self._logprobs(logits, tokens)[0]

    def _seen_for(self, logits: Tensor) -> Tensor:
        if self._seen is None or self._seen.shape[1] != logits.shape[1]:
            self._seen = logits.new_zeros((len(self._seeds), logits.shape[1]), dtype=torch.bool)
            self._mark_seen(self._seen, previous=())
        return self._seen

    def _mark_seen(self, seen: Tensor, previous: Sequence[Request]) -> None:
        rows = {request: row for row, request in enumerate(previous)}
        if rows and self._requests:
            seen[: len(self._requests)] = seen[self._upload([rows.get(request, 0) for request in self._requests])]
        for row, request in enumerate(self._requests):
            if request not in rows:
                seen[row].zero_().index_fill_(0, self._upload([t for t in request.tokens if t < seen.shape[1]]), True)

    def _upload(self, values: Sequence[int]) -> Tensor:
        return platform_for(self._seeds.device).upload(values, torch.int64, self._seeds.device)


class Draw(KernelOp):
    """A token per row, decided by that row's logits, seed and position alone.

    Temperature, top-k, top-p and min-p apply in that order, as in transformers. Equal logits pass together.
    """

    _float_inputs = 1

    def forward_native(self, logits: Tensor, seeds: Tensor, positions: Tensor, params: SamplingParams) -> Tensor:
        return token_at(uniforms(seeds, positions), logits.float(), params)

    def forward_cuda(self, logits: Tensor, seeds: Tensor, positions: Tensor, params: SamplingParams) -> Tensor:
        return triton.sampling.draw(logits, seeds, positions, *_filters(logits, params))

    def forward_cpu(self, logits: Tensor, seeds: Tensor, positions: Tensor, params: SamplingParams) -> Tensor:
        return cpu.kernels.token_at(uniforms(seeds, positions), logits, *_filters(logits, params))


def penalize(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    """Make the tokens marked in `seen` less likely."""
    return torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)


def uniforms(seeds: Tensor, positions: Tensor) -> Tensor:
    """The first 31 bits of SplitMix64, whose value at any position needs none of the earlier ones.

    They stay integers, because Ascend devices and many of Intel's have no fp64.
    """

    def shifted(state: Tensor, bits: int) -> Tensor:
        return (state >> bits) & ((1 << (64 - bits)) - 1)  # PyTorch's integers are signed.

    state = seeds + positions.long() * (0x9E3779B97F4A7C15 - 2**64)
    state = (state ^ shifted(state, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    state = (state ^ shifted(state, 27)) * (0x94D049BB133111EB - 2**64)
    return shifted(state ^ shifted(state, 31), 33)


def token_at(quantiles: Tensor, logits: Tensor, params: SamplingParams) -> Tensor:
    """The token at each row's quantile of its filtered distribution, given in units of `2**-31`."""
    # Subtracting the peak first keeps a tiny temperature from overflowing.
    weights = ((logits - logits.amax(-1, keepdim=True)) / max(params.temperature, _LOWEST_TEMPERATURE)).exp_()
    cumulative = (weights * _UNIT).long().mul_(_kept(logits, weights, params)).cumsum_(-1)
    totals, quantiles = cumulative[:, -1:], quantiles[:, None]
    targets = (totals >> 31) * quantiles + ((totals & 0x7FFFFFFF) * quantiles >> 31)  # In two parts, which fit 64 bits.
    return torch.searchsorted(cumulative, targets, right=True)[:, 0].clamp_(max=logits.shape[-1] - 1)


def _kept(logits: Tensor, weights: Tensor, params: SamplingParams) -> Tensor:
    """Which tokens pass the filters, given their probabilities relative to the likeliest."""
    keep, top_k = weights >= params.min_p, _top_k(logits, params)
    if top_k is None and params.top_p == 1:
        return keep
    ranked, order = logits.sort(descending=True) if top_k is None else logits.topk(top_k)
    passes = logits >= ranked[:, -1:]
    if params.top_p < 1:
        goal = params.top_p * weights.where(passes, 0).sum(-1, keepdim=True)
        last = (weights.gather(-1, order).cumsum(-1) < goal).sum(-1, keepdim=True).clamp_(max=ranked.shape[-1] - 1)
        passes = logits >= ranked.gather(-1, last)
    return keep & passes


def _filters(logits: Tensor, params: SamplingParams) -> tuple[float, int | None, float, float, float]:
    return max(params.temperature, _LOWEST_TEMPERATURE), _top_k(logits, params), params.top_p, params.min_p, _UNIT


def _top_k(logits: Tensor, params: SamplingParams) -> int | None:
    return params.top_k if 0 < params.top_k < logits.shape[-1] else None
