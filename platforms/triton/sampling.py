"""Drawing a token from filtered logits, with no sort and no sum whose order can vary.

Top-k and top-p each keep the logits from some threshold up. A search finds that threshold four bits at a time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modelzoo.platforms.triton.launch import (
    await_inputs,
    ceil_div,
    is_last_to_arrive,
    launch,
    power_of_two,
    unit_stride,
)
from modelzoo.platforms.triton.logprobs import token_logprobs

_TILE = 1024
_DIGIT_BITS = 4


@triton.jit
def _keys_and_weights(
    logits: tl.tensor,
    columns: tl.tensor,
    likeliest: tl.tensor,
    floor: tl.tensor,
    temperature: float,
    WIDTH: tl.constexpr,
    COUNTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Integers in the logits' order, and probabilities relative to the likeliest (or ones) from the key `floor` up."""
    values = tl.load(logits + columns, columns < WIDTH, other=0.0)
    BITS: tl.constexpr = values.dtype.primitive_bitwidth
    bits = values.to(tl.int16 if BITS == 16 else tl.int32, bitcast=True).to(tl.int32)
    keys = tl.where(bits < 0, -(bits & ((1 << (BITS - 1)) - 1)), bits)
    kept = columns < WIDTH
    if floor is not None:
        kept &= keys >= tl.load(floor)
    if COUNTS:
        weights = kept.to(tl.float32)
    else:
        peak = tl.load(logits + tl.load(likeliest)).to(tl.float32)
        weights = tl.where(kept, tl.exp((values.to(tl.float32) - peak) / temperature), 0.0)
    return keys, weights


@triton.jit(do_not_specialize=["shift"])
def _narrow_kernel(
    logits: tl.tensor,
    likeliest: tl.tensor,
    floors: tl.tensor,
    thresholds: tl.tensor,
    goals: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    row_stride: int,
    shift: int,
    temperature: float,
    amount: float,
    WIDTH: tl.constexpr,
    COUNTS: tl.constexpr,
    DIGITS: tl.constexpr,
    TILE: tl.constexpr,
    LANES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Settle one more digit of the highest threshold that keeps `amount` tokens, or that share of the probability."""
    await_inputs(PDL)
    tile, row, tiles = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.num_programs(0)
    if floors is not None:
        floors += row
    keys, weights = _keys_and_weights(
        logits + row * row_stride, tile * TILE + tl.arange(0, TILE), likeliest + row, floors, temperature, WIDTH, COUNTS
    )
    LOWEST: tl.constexpr = -(1 << (logits.dtype.element_ty.primitive_bitwidth - 1))
    digits = tl.arange(0, DIGITS)
    step = tl.full([], 1, tl.int64) << shift
    is_first = step * DIGITS == -2 * LOWEST
    threshold = tl.load(thresholds + row, ~is_first, other=LOWEST)
    pivots = (digits * step + threshold).to(tl.int32)
    above = tl.sum(tl.where(keys[None, :] >= pivots[:, None], weights[None, :], 0.0), 1)
    partials += row * tiles * DIGITS
    tl.store(partials + tile * DIGITS + digits, above)
    if is_last_to_arrive(counters + row, tiles):
        lanes = tl.arange(0, LANES)[:, None]
        above = tl.sum(tl.load(partials + lanes * DIGITS + digits, lanes < tiles, 0.0, cache_modifier=".cg"), 0)
        goal = amount if COUNTS else tl.where(is_first, amount * tl.max(above), tl.load(goals + row, ~is_first))
        tl.debug_barrier()
        tl.store(goals + row, goal)
        tl.store(thresholds + row, tl.max(tl.where((above >= goal) & (above > 0), pivots, threshold)))


@triton.jit
def _whole_weights(
    logits: tl.tensor,
    columns: tl.tensor,
    likeliest: tl.tensor,
    floor: tl.tensor,
    temperature: float,
    min_p: float,
    WIDTH: tl.constexpr,
    UNIT: tl.constexpr,
) -> tl.tensor:
    _, weights = _keys_and_weights(logits, columns, likeliest, floor, temperature, WIDTH, False)
    return (tl.where(weights >= min_p, weights, 0.0) * UNIT).to(tl.int64)


@triton.jit
def _uniform(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    """The first 31 bits of SplitMix64."""
    state = seed.to(tl.uint64) + position.to(tl.uint64) * 0x9E3779B97F4A7C15
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return ((state ^ (state >> 31)) >> 33).to(tl.int64)


@triton.jit
def _draw_kernel(
    logits: tl.tensor,
    likeliest: tl.tensor,
    floors: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    masses: tl.tensor,
    counters: tl.tensor,
    tokens: tl.tensor,
    row_stride: int,
    temperature: float,
    min_p: float,
    WIDTH: tl.constexpr,
    UNIT: tl.constexpr,
    TILE: tl.constexpr,
    LANES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    tile, row, tiles = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.num_programs(0)
    logits, likeliest, masses = logits + row * row_stride, likeliest + row, masses + row * tiles
    if floors is not None:
        floors += row
    columns = tl.arange(0, TILE)
    weights = _whole_weights(logits, tile * TILE + columns, likeliest, floors, temperature, min_p, WIDTH, UNIT)
    tl.store(masses + tile, tl.sum(weights))
    if is_last_to_arrive(counters + row, tiles):
        lanes = tl.arange(0, LANES)
        mass = tl.load(masses + lanes, lanes < tiles, other=0, cache_modifier=".cg")
        total = tl.sum(mass)
        uniform = _uniform(tl.load(seeds + row), tl.load(positions + row))
        target = (total >> 31) * uniform + ((total & 0x7FFFFFFF) * uniform >> 31)
        passed = tl.cumsum(mass) <= target
        first = tl.sum(passed.to(tl.int32)) * TILE
        weights = _whole_weights(logits, first + columns, likeliest, floors, temperature, min_p, WIDTH, UNIT)
        within = tl.cumsum(weights) <= target - tl.sum(tl.where(passed, mass, 0))
        tl.store(tokens + row, tl.minimum(first + tl.sum(within.to(tl.int32)), WIDTH - 1))


def draw(
    logits: Tensor,
    seeds: Tensor,
    positions: Tensor,
    temperature: float,
    top_k: int | None,
    top_p: float,
    min_p: float,
    unit: float,
) -> Tensor:
    """A token per row. Probabilities are summed as integers, in which the likeliest token weighs `unit`."""
    logits = unit_stride(logits)
    rows, width = logits.shape
    tiles = ceil_div(width, _TILE)
    sizes = {"WIDTH": width, "TILE": _TILE, "LANES": power_of_two(tiles)}
    counters = logits.new_zeros(rows, dtype=torch.int32)
    _, likeliest = token_logprobs(logits, None)

    def search(floors: Tensor | None, amount: float, counts: bool) -> Tensor:
        thresholds, goals = logits.new_empty(rows, dtype=torch.int32), logits.new_empty(rows, dtype=torch.float32)
        partials = logits.new_empty((rows, tiles, 1 << _DIGIT_BITS), dtype=torch.float32)
        for shift in reversed(range(0, 8 * logits.itemsize, _DIGIT_BITS)):
            launch(
                _narrow_kernel, (tiles, rows), logits, likeliest, floors, thresholds, goals, partials, counters,
                logits.stride(0), shift, temperature, amount, COUNTS=counts, DIGITS=1 << _DIGIT_BITS, **sizes,
            )  # fmt: skip
        return thresholds

    floors = None if top_k is None else search(None, float(top_k), counts=True)
    floors = floors if top_p == 1 else search(floors, top_p, counts=False)
    masses, tokens = (logits.new_empty(shape, dtype=torch.int64) for shape in ((rows, tiles), (rows,)))
    launch(
        _draw_kernel, (tiles, rows), logits, likeliest, floors, seeds.contiguous(), positions.contiguous(), masses,
        counters, tokens, logits.stride(0), temperature, min_p, UNIT=unit, **sizes,
    )  # fmt: skip
    return tokens
