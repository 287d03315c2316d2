"""A weight matrix times a few rows, as fast as the weights can be read, with a norm before it and a choice of endings.

Weights do not depend on the kernel before, so a program starts to read them before it waits for its inputs. The memory
bus then stays busy across the gap between two launches. A "line" here is a row of the weight matrix.
"""

# Kernels grow tuples of tiles, which Triton lets nobody annotate.
# mypy: disable-error-code="assignment, var-annotated"

import torch
import triton
import triton.language as tl
from torch import Tensor

from modelzoo.platforms.fused import NO_EPILOGUE, Epilogue, Norm, Routing, matmul_shape
from modelzoo.platforms.switches import switches
from modelzoo.platforms.triton.functions import finish
from modelzoo.platforms.triton.launch import ceil_div, clamp, launch, power_of_two, release_dependents, wait_for_inputs
from modelzoo.platforms.triton.norm import normed
from modelzoo.platforms.triton.tall_matmul import tall_matmul
from modelzoo.platforms.triton.target import Target, target_of
from modelzoo.platforms.triton.tiled_matmul import invariant_matmul

_MAX_ROWS = 32
#: A thread loads this many neighbouring values at once, and so can sum them without any other thread.
_LANE = tl.constexpr(8)


@triton.jit
def _load(rows: tl.tensor, columns: tl.tensor, stop: tl.tensor) -> tl.tensor:
    return tl.load(rows + columns, columns < stop, other=0.0)


@triton.jit
def _stream(lines: tl.tensor, columns: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """Weights are read once a step, so they should not push activations out of the cache."""
    return tl.load(lines + columns, columns < stop, other=0.0, eviction_policy="evict_first")


@triton.jit
def _lane_sums(terms: tl.tensor) -> tl.tensor:
    return tl.sum(terms.reshape(terms.shape[0], terms.shape[1] // _LANE, _LANE), 2)


@triton.jit
def _await_residual(residual: tl.tensor, results: tl.tensor, live: tl.tensor, PDL: tl.constexpr) -> tl.tensor:
    """Wait for the inputs, and ask for the residual at once, so that it arrives while the sums are made."""
    wait_for_inputs(PDL)
    return tl.zeros(results.shape, tl.float32) if residual is None else tl.load(residual + results, live).to(tl.float32)


@triton.jit
def _one_row(
    x: tl.tensor,
    lines: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    residual: tl.tensor,
    results: tl.tensor,
    live: tl.tensor,
    eps: float,
    INPUTS: tl.constexpr,
    MATRIX: tl.constexpr,
    NORM_OFFSET: tl.constexpr,
    CENTER: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
    PDL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Multiplies elementwise in fp32, with the first `EARLY` tiles of weights held in registers across the wait."""
    STEPS: tl.constexpr = (INPUTS + TILE - 1) // TILE
    SUMMED: tl.constexpr = 1 if shares is None else TOP_K
    columns = tl.arange(0, TILE)[None, :]
    pair = tl.program_id(1) * SUMMED
    starts, widths, early, scales = (), (), (), ()
    for choice in tl.static_range(SUMMED):
        if chosen is None:
            start, width = lines, INPUTS
        else:
            expert = tl.load(chosen + pair + choice).to(tl.int64)
            start, width = lines + expert * MATRIX, tl.where((expert >= 0) & (expert < EXPERTS), INPUTS, 0)
        starts += (start,)
        widths += (width,)
        for step in tl.static_range(STEPS):
            if choice * STEPS + step < EARLY:
                early += (_stream(start, columns + step * TILE, width),)
            if norm_weight is not None:
                scales += (_load(norm_weight, columns + step * TILE, INPUTS),)
    skipped = _await_residual(residual, results, live, PDL)

    squares = tl.zeros([1, TILE // _LANE], tl.float32)
    sums = tl.zeros([lines.shape[0], TILE // _LANE], tl.float32)
    for choice in tl.static_range(SUMMED):
        row = x + (pair // TOP_K if shares is None else pair + choice) * INPUTS
        if CENTER:
            whole = tl.arange(0, triton.next_power_of_2(INPUTS))
            values = _load(row, whole, INPUTS).to(tl.float32)
            mean = tl.sum(values) / INPUTS
            deviations = tl.where(whole < INPUTS, values - mean, 0.0)
            scale = tl.rsqrt(tl.sum(deviations * deviations) / INPUTS + eps)
        for step in tl.static_range(STEPS):
            inputs = _load(row, columns + step * TILE, widths[choice]).to(tl.float32)
            if norm_weight is not None:
                if CENTER:
                    inputs = (inputs - mean) * scale
                else:
                    squares += _lane_sums(inputs * inputs)
                inputs *= scales[step].to(tl.float32) + NORM_OFFSET
                if norm_bias is not None:
                    inputs += _load(norm_bias, columns + step * TILE, INPUTS).to(tl.float32)
            if shares is not None:
                inputs *= tl.where(widths[choice] > 0, tl.load(shares + pair + choice).to(tl.float32), 0.0)
            if choice * STEPS + step < EARLY:
                weights = early[choice * STEPS + step]
            else:
                weights = _stream(starts[choice], columns + step * TILE, widths[choice])
            sums += _lane_sums(weights.to(tl.float32) * inputs)
    total = tl.sum(sums, 1)[None, :]
    if norm_weight is not None and not CENTER:  # An RMS norm's factor is the same for every term, so it can come last.
        total *= tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    return total, skipped


@triton.jit
def _add_product(sums: tl.tensor, weights: tl.tensor, inputs: tl.tensor) -> tl.tensor:
    transposed = tl.trans(inputs) if len(inputs.shape) == 2 else tl.permute(inputs, (0, 2, 1))
    return tl.dot(weights, transposed, sums, input_precision="ieee")


@triton.jit
def _several_rows(
    rows: tl.tensor,
    lines: tl.tensor,
    residual: tl.tensor,
    results: tl.tensor,
    live: tl.tensor,
    INPUTS: tl.constexpr,
    SLICES: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
    PDL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Multiplies on the matrix units. A tile of few lines would occupy one warp, so each takes a slice of columns."""
    if SLICES == 1:
        columns = tl.arange(0, TILE)[None, :]
        sums = tl.zeros([lines.shape[0], rows.shape[0]], tl.float32)
    else:
        columns = tl.arange(0, SLICES)[:, None, None] * TILE + tl.arange(0, TILE)[None, None, :]
        sums = tl.zeros([SLICES, lines.shape[0], rows.shape[0]], tl.float32)
    STRIDE: tl.constexpr = SLICES * TILE
    early = ()
    for step in tl.static_range(EARLY):
        early += (_stream(lines, columns + step * STRIDE, INPUTS),)
    skipped = _await_residual(residual, results, live, PDL)
    inputs = ()
    for step in tl.static_range(EARLY):
        inputs += (_load(rows, columns + step * STRIDE, INPUTS),)
    for start in range(EARLY * STRIDE, INPUTS, STRIDE):
        sums = _add_product(sums, _stream(lines, columns + start, INPUTS), _load(rows, columns + start, INPUTS))
    for step in tl.static_range(EARLY):
        sums = _add_product(sums, early[step], inputs[step])
    return tl.trans(sums if SLICES == 1 else tl.sum(sums, 0)), skipped


@triton.jit(do_not_specialize=["num_rows"])
def _matmul_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    gate: tl.tensor,
    residual: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    num_rows: int,
    eps: float,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    NORM_OFFSET: tl.constexpr,
    CENTER: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    ROW_TILE: tl.constexpr,
    LINES: tl.constexpr,
    SLICES: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # The choices are new to the first launch over them. It releases the second only then, which so finds them ready.
    if chosen is not None and shares is None:
        wait_for_inputs(PDL)
    release_dependents(PDL)
    # A gate's line and its partner's are neighbours in the tile. Lines past the end repeat the last, and are dropped.
    HALVES: tl.constexpr = 2 if GATED else 1
    OUTPUT_TILE: tl.constexpr = LINES // HALVES
    first = tl.program_id(0) * OUTPUT_TILE
    numbers = tl.arange(0, LINES)
    numbers = tl.minimum(first + numbers // HALVES, OUTPUTS - 1) + numbers % HALVES * OUTPUTS
    lines = weight + numbers.to(tl.int64)[:, None] * INPUTS
    if bias is not None:
        biases = tl.load(bias + numbers)
    rows = tl.program_id(1) * ROW_TILE + tl.arange(0, ROW_TILE)[:, None]
    outputs = first + tl.arange(0, OUTPUT_TILE)[None, :]
    results, live = rows * OUTPUTS + outputs, (rows < num_rows) & (outputs < OUTPUTS)
    if ROW_TILE == 1:
        total, skipped = _one_row(
            x, lines, norm_weight, norm_bias, chosen, shares, residual, results, live, eps,
            INPUTS, HALVES * OUTPUTS * INPUTS, NORM_OFFSET, CENTER, EXPERTS, TOP_K, TILE, EARLY, PDL,
        )  # fmt: skip
    else:
        x += tl.minimum(rows, num_rows - 1) * INPUTS
        total, skipped = _several_rows(x, lines, residual, results, live, INPUTS, SLICES, TILE, EARLY, PDL)

    if bias is not None:
        total += biases.to(tl.float32)[None, :]
    up = None
    if GATED:
        total, up = tl.split(total.reshape(ROW_TILE, OUTPUT_TILE, 2))
    total = finish(total, up, None if gate is None else tl.load(gate + rows, rows < num_rows), ACTIVATION, SOFT_CAP)
    tl.store(out + results, total + skipped, live)


def _one_row_tiling(inputs: int, summed: int, itemsize: int) -> dict[str, int]:
    """At least four steps along four lines, the first of which fill 64 registers a thread. The warps span one tile."""
    tile = clamp(min(power_of_two(inputs * summed // 4 + 1) // 2, power_of_two(inputs)), 256, 2048)
    return {"ROW_TILE": 1, "LINES": 4, "SLICES": 1, "TILE": tile, "EARLY": 8 // itemsize, "num_warps": tile // 256}


def _several_rows_tiling(target: Target, rows: int, lines: int, inputs: int, itemsize: int) -> dict[str, int]:
    """Every program reads all the rows, so with many rows it takes more lines, as long as the device stays full."""
    row_tile = max(power_of_two(rows), target.min_dot_columns)
    roomy = itemsize == 2 and target.shared_memory > 200 * 1024
    tile = clamp(power_of_two(inputs) // 4, 16, 128 if roomy else 32)
    wide = lines >= 64 * target.multiprocessors
    slices = 1 if wide else 4
    return {
        "ROW_TILE": row_tile, "LINES": 64 // slices, "SLICES": slices, "TILE": tile,
        "EARLY": min(2 if row_tile <= 16 else 0, ceil_div(inputs, slices * tile)), "num_warps": 4, "num_stages": 4,
    }  # fmt: skip


def norm_for_matmuls(x: Tensor, norm: Norm) -> tuple[Tensor, Norm | None]:
    """Each program can afford to normalise one row for itself, but not several."""
    return (x, norm) if len(x) == 1 else (normed(x, norm), None)


def matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm: Norm | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
    *,
    routing: Routing | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """See `FusedKernels.matmul`."""
    if norm is not None:
        x, norm = norm_for_matmuls(x, norm)
    shape = matmul_shape(x, weight, bias, norm, epilogue, routing)
    if switches.batch_invariant:
        assert norm is routing is None and epilogue.is_empty
        return invariant_matmul(x, weight, bias)
    rows, (lines, inputs), (chosen, shares) = shape[0], weight.shape[-2:], routing or (None, None)
    if rows == 1 or routing is not None:
        tiling = _one_row_tiling(inputs, 1 if shares is None else shares.shape[1], weight.itemsize)
    elif rows <= _MAX_ROWS:
        tiling = _several_rows_tiling(target_of(x.device), rows, lines, inputs, weight.itemsize)
    else:
        return tall_matmul(x, weight, bias, epilogue)
    activation, gated, soft_cap, gate, residual, _, unrounded = epilogue
    out = x.new_empty(shape, dtype=torch.float32 if unrounded else None) if out is None else out
    norm_weight, eps, norm_offset, center, norm_bias = norm or (None, 0.0, 0.0, False, None)
    launch(
        _matmul_kernel, (ceil_div(lines, tiling["LINES"]), ceil_div(rows, tiling["ROW_TILE"])),
        x.contiguous(), weight, out, bias, norm_weight, norm_bias, gate,
        None if residual is None else residual.contiguous(), chosen, shares, rows, eps,
        INPUTS=inputs, OUTPUTS=shape[1], NORM_OFFSET=norm_offset, CENTER=center, ACTIVATION=activation, GATED=gated,
        SOFT_CAP=soft_cap, EXPERTS=1 if chosen is None else len(weight), TOP_K=1 if chosen is None else chosen.shape[1],
        **tiling,
    )  # fmt: skip
    return out
