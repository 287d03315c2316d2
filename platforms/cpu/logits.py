"""What is read from a row of logits: a token's log-probability, the likeliest token, and a sampled one."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from modelzoo.platforms.cpu import recording
from modelzoo.platforms.cpu.functions import exponentiate
from modelzoo.platforms.cpu.launch import Data, Floats, Kernel, Longs, empty, helper, routine
from modelzoo.platforms.cpu.rows import allocate, padded, peak_of, release, total, widen
from modelzoo.platforms.cpu.simd import address_of, full, load, past, store, where_less
from modelzoo.platforms.cpu.vectors import LANES

_TILE = 2048


@Kernel
def _logprob_kernel(
    first: int, stop: int, logits: Data, targets: Longs, logprobs: Floats, likeliest: Longs, stride: int, width: int
) -> None:
    tile = allocate(_TILE)
    for row in range(first, stop):
        peak, mass, likeliest[row] = np.float32(-3.4028235e38), 0.0, 0
        for start in range(0, width, _TILE):
            count = min(_TILE, width - start)
            widen(logits, row * stride + start, count, tile, False)
            highest = peak_of(tile, count)
            if highest > peak:
                index = 0
                while tile[index] != highest:
                    index += 1
                peak, mass, likeliest[row] = highest, mass * np.exp(peak - highest), start + index
            mass += exponentiate(tile, count, peak, 1.0)
        widen(logits, row * stride + (targets[row] if address_of(targets) else likeliest[row]), 1, tile, False)
        logprobs[row] = tile[0] - peak - np.log(mass)
    release(tile)


def token_logprobs(logits: Tensor, targets: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's log-softmax at its target, or at its likeliest token, and that token."""
    logits, (rows, width) = logits if logits.stride(-1) == 1 else logits.contiguous(), logits.shape
    targets = None if targets is None else targets.long().contiguous()
    # A graph's targets are the tokens that it has just drawn.
    if targets is not None and recording.tape is None and ((targets < 0) | (targets >= width)).any():
        raise IndexError(f"A target is outside the vocabulary of {width}.")
    logprobs, likeliest = empty(logits, (rows,), torch.float32), empty(logits, (rows,), torch.int64)
    _logprob_kernel.launch(rows, width, (logits, targets, logprobs, likeliest), logits.stride(0), width)
    return logprobs, likeliest


@helper
def _float_ranked(rank: int) -> Any:
    """Floats in rising order, numbered so that zero is 0."""
    return np.int32(rank if rank >= 0 else -rank | 1 << 31).view(np.float32)


@routine
def _keep_highest(logits: Floats, weights: Floats, width: int, goal: float, counts: bool) -> float:
    """Zero all weights but those of the fewest highest logits that weigh, or count, `goal`. Returns what is left."""
    low, high = -0x7F800000, 0x7F800000
    while low < high:
        middle = (low + high + 1) >> 1
        threshold, sums, others = _float_ranked(middle), full(0.0), full(0.0)
        for at in range(0, width, 2 * LANES):
            sums += where_less(load(logits, at), threshold, 0.0, full(1.0) if counts else load(weights, at))
            others += where_less(
                load(logits, at + LANES), threshold, 0.0, full(1.0) if counts else load(weights, at + LANES)
            )
        found = total(sums + others)
        low, high = (middle, high) if found >= goal and found > 0 else (low, middle - 1)
    sums = full(0.0)
    for at in range(0, width, LANES):
        store(weights, at, where_less(load(logits, at), _float_ranked(low), 0.0, load(weights, at)))
        sums += load(weights, at)
    return total(sums)


@Kernel
def _sampling_kernel(
    first: int, stop: int, logits: Data, quantiles: Longs, tokens: Longs, stride: int, width: int, top_k: int,
    temperature: float, top_p: float, min_p: float, unit: float,
) -> None:  # fmt: skip
    row = allocate(2 * padded(width))
    weights = past(row, padded(width))
    for index in range(first, stop):
        for target in (row, weights):
            widen(logits, index * stride, width, target, False)
            peak = peak_of(target, width)
        mass = exponentiate(weights, padded(width), peak, temperature)
        if top_k:
            mass = _keep_highest(row, weights, width, np.float32(top_k), True)
        if top_p < 1:
            _keep_highest(row, weights, width, top_p * mass, False)
        units = 0
        for token in range(width):
            units += int(weights[token] * unit) if weights[token] >= min_p else 0
        left, token = (units >> 31) * quantiles[index] + ((units & 0x7FFFFFFF) * quantiles[index] >> 31), 0
        while token < width - 1:
            left -= int(weights[token] * unit) if weights[token] >= min_p else 0
            if left < 0:
                break
            token += 1
        tokens[index] = token
    release(row)


def token_at(
    quantiles: Tensor, logits: Tensor, temperature: float, top_k: int | None, top_p: float, min_p: float, unit: float
) -> Tensor:
    """The token at each row's quantile, given in units of `2**-31`, with no sort. The likeliest token weighs `unit`."""
    logits, (rows, width) = logits if logits.stride(-1) == 1 else logits.contiguous(), logits.shape
    quantiles, tokens = quantiles.expand(rows).contiguous(), empty(logits, (rows,), torch.int64)
    _sampling_kernel.launch(
        rows, 8 * width, (logits, quantiles, tokens), logits.stride(0), width, top_k or 0,
        temperature, top_p, min_p, unit,
    )  # fmt: skip
    return tokens
