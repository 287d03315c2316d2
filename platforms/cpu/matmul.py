"""Matrix products for up to a few dozen rows, where reading the weights sets the pace, with what comes around them."""

import torch
from torch import Tensor

from modelzoo.platforms.cpu.activation import finished
from modelzoo.platforms.cpu.dots import LINE_TILE, ROW_TILE, deal, dots, four_up_to
from modelzoo.platforms.cpu.functions import ACTIVATION_CODES, finish
from modelzoo.platforms.cpu.launch import Data, Floats, Kernel, Longs, Typed, dense, empty, routine
from modelzoo.platforms.cpu.norm import add_normed, read_affine, rescale, unit_scale
from modelzoo.platforms.cpu.rows import allocate, fill, narrow, padded, release, widen, write
from modelzoo.platforms.cpu.simd import address_of, as_int64, as_kind_of, lane, past
from modelzoo.platforms.cpu.tall_matmul import cached_rows, is_tall, tall_matmul
from modelzoo.platforms.fused import NO_EPILOGUE, Epilogue, LowRank, Norm, Routing, matmul_shape
from modelzoo.platforms.switches import switches

#: Threads divide the outputs in units of this many, a cache line's worth at least.
_TASK_OUTPUTS = 32
#: A thread sums so many outputs at a time. Each block starts its streams afresh, so one row takes longer ones.
_BLOCK_OUTPUTS, _ONE_ROW_BLOCK_OUTPUTS = 512, 2048
_PREFETCH_ELEMENTS = 768


@routine
def _add_one_row(row: Floats, lines: Typed, num_lines: int, inputs: int, sums: Floats, share: float) -> None:
    """Several streams through memory, far apart, keep more reads in flight than one. Spare sums get the last line's."""
    step = (num_lines + 3) >> 2
    for line in range(step):
        results = dots(row, (0,), lines, four_up_to(line, step, num_lines - 1, inputs), inputs, _PREFETCH_ELEMENTS)
        for index in range(4):
            sums[line + index * step] += share * lane(results, index)


@routine
def _add_products(
    x: Floats, members: Longs, count: int, lines: Typed, num_lines: int, inputs: int, sums: Floats, shares: Floats
) -> None:
    """Each member is three numbers: where its row starts in `x`, where its sums start, and its share's index."""
    if count == 1:
        _add_one_row(past(x, members[0]), lines, num_lines, inputs, past(sums, members[1]), shares[members[2]])
        return
    step = (num_lines + LINE_TILE - 1) // LINE_TILE
    for line in range(step):
        starts = four_up_to(line, step, num_lines - 1, inputs)[:LINE_TILE]
        for first in range(0, count, ROW_TILE):
            a, b, c, d = four_up_to(first, 1, count - 1, 3)
            tile = dots(x, (members[a], members[b], members[c], members[d]), lines, starts, inputs, inputs)
            for row in range(ROW_TILE):  # Loops of fixed length unroll, which keeps the tile in registers.
                if first + row < count:
                    target, share = members[3 * (first + row) + 1] + line, shares[members[3 * (first + row) + 2]]
                    for index in range(LINE_TILE):
                        sums[target + index * step] += share * lane(tile, row * LINE_TILE + index)


@Kernel
def _matmul_kernel(
    first: int, stop: int, x: Data, weight: Typed, out: Data, bias: Data, norm_weight: Data, norm_bias: Data,
    gate: Data, residual: Data, chosen: Longs, shares: Floats, x_rows: int, pairs: int, out_rows: int, inputs: int,
    outputs: int, experts: int, activation: int, gated: bool, center: bool, eps: float, norm_offset: float,
    soft_cap: float,
) -> None:  # fmt: skip
    """A pair is a row of `x` with one expert's matrix. Several may share a row of `x`, or add up in a row of `out`."""
    block = _ONE_ROW_BLOCK_OUTPUTS if out_rows == 1 else _BLOCK_OUTPUTS
    stride, sums_stride = padded(inputs), 2 * block
    dealt = allocate((x_rows + 3) * stride + out_rows * sums_stride + 6 * pairs + 1)
    row = past(dealt, x_rows * stride)
    affine, sums = past(row, stride), past(row, 3 * stride)
    members, one = as_int64(past(sums, out_rows * sums_stride)), past(sums, out_rows * sums_stride + 6 * pairs)
    one[0], is_routed, has_shares = 1, address_of(chosen) != 0, address_of(shares) != 0
    if norm_weight:
        read_affine(norm_weight, norm_offset, norm_bias, inputs, affine)
    for index in range(x_rows):
        widen(x, index * inputs, inputs, row, False)
        if norm_weight:
            rescale(row, inputs, unit_scale(row, inputs, inputs, eps, center), affine, row, row)
        rounded = as_kind_of(row, weight)
        write(row, inputs, rounded, 0)
        deal(rounded, 0, inputs, past(dealt, index * stride))

    end, halves = min(stop * _TASK_OUTPUTS, outputs), 1 + gated
    for start in range(first * _TASK_OUTPUTS, end, block):
        width = min(block, end - start)
        for index in range(out_rows):
            for half in range(halves):
                target = past(sums, index * sums_stride + half * block)
                fill(target, width, 0.0)
                widen(bias, half * outputs + start, width, target, True)
        for expert in range(experts):
            count = 0
            for pair in range(pairs):
                if not is_routed or chosen[pair] == expert:
                    members[3 * count] = pair // (pairs // x_rows) * stride
                    members[3 * count + 1] = pair // (pairs // out_rows) * sums_stride
                    members[3 * count + 2] = pair if has_shares else 0
                    count += 1
            for half in range(halves if count else 0):
                lines = past(weight, ((expert * halves + half) * outputs + start) * inputs)
                target = past(sums, half * block)
                _add_products(dealt, members, count, lines, width, inputs, target, shares if has_shares else one)
        for index in range(out_rows):
            result = past(sums, index * sums_stride)
            finish(result, past(result, block), width, activation, gated, soft_cap, gate, index)
            widen(residual, index * outputs + start, width, result, True)
            narrow(result, width, out, index * outputs + start)
    release(dealt)


def norm_for_matmuls(x: Tensor, norm: Norm) -> tuple[Tensor, Norm | None]:
    """Each thread can afford to normalise a few rows for itself."""
    return (x, norm) if len(x) <= ROW_TILE else (add_normed(None, x, norm), None)


def matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm: Norm | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
    *,
    routing: Routing | None = None,
) -> Tensor:
    """See `FusedKernels.matmul`."""
    shape = matmul_shape(x, weight, bias, norm, epilogue, routing)
    if norm is not None:
        x, norm = norm_for_matmuls(x, norm)
    rows, inputs = x.shape
    if routing is None and not switches.batch_invariant and is_tall(rows, inputs, weight.shape[0], weight.dtype):
        return tall_matmul(x, weight, bias, epilogue)
    if routing is None and rows > cached_rows(inputs):
        assert epilogue.is_empty
        return torch.cat([matmul(part, weight, bias) for part in x.split(cached_rows(inputs))])
    activation, gated, soft_cap, gate, residual, _, unrounded = epilogue
    out = empty(x, shape, torch.float32 if unrounded else None)
    norm_weight, eps, norm_offset, center, norm_bias = norm or (None, 0.0, 0.0, False, None)
    chosen, shares = routing or (None, None)
    pairs, experts = (rows, 1) if chosen is None else (chosen.numel(), len(weight))
    _matmul_kernel.launch(
        -(-shape[1] // _TASK_OUTPUTS) if pairs else 0, _TASK_OUTPUTS * inputs * pairs,
        (x.contiguous(), weight, out, bias, norm_weight, norm_bias, dense(gate), dense(residual), chosen, shares),
        rows, pairs, shape[0], inputs, shape[1], experts,
        ACTIVATION_CODES[activation], gated, center, eps, norm_offset, soft_cap or 0.0,
    )  # fmt: skip
    return out


def adapted_matmul(
    x: Tensor, weight: Tensor, bias: Tensor | None, norm: Norm | None, epilogue: Epilogue, low_rank: LowRank
) -> Tensor:
    if norm is not None:
        x, norm = norm_for_matmuls(x, norm)
    (down, up, scale), is_lone = low_rank, len(x) == 1
    inner = matmul(x if is_lone else x.to(down.dtype), down, None, norm, Epilogue(unrounded=is_lone))
    added = matmul(inner if scale == 1 else inner.mul_(scale), up, bias)
    if is_lone:
        return matmul(x, weight, added[0], norm, epilogue)
    summed = matmul(x, weight, None, norm, Epilogue(residual=added.to(x.dtype), consumes_residual=True))
    return summed if epilogue.is_empty else finished(summed, epilogue)
