"""Matrix products in which each row uses its own expert's matrix, over pairs sorted by `sort_pairs`.

Row `p` of a result belongs to pair `p`. An input has a row per pair, or a row per token that its pairs share.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modelzoo.platforms.switches import switches
from modelzoo.platforms.triton.functions import finish
from modelzoo.platforms.triton.launch import await_inputs, ceil_div, clamp, launch, operator, power_of_two, tiles_of
from modelzoo.platforms.triton.target import Target, target_of

_TALL = tl.constexpr(128)


@triton.jit
def _multiply_tile(
    x: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    matrix_tiles: tl.tensor,
    expert: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    first_column: tl.tensor,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROW_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
) -> None:
    sorted_rows = start + tl.arange(0, ROW_TILE)
    live = sorted_rows < stop
    pairs = tl.load(order + sorted_rows, live, other=0).to(tl.int64)[:, None]
    columns = first_column + tl.arange(0, OUTPUT_TILE)[None, :]
    # With an activation, a tile of gates and its tile of up projections stand side by side in one product.
    HALVES: tl.constexpr = 1 if ACTIVATION is None else 2
    lanes = tl.arange(0, HALVES * OUTPUT_TILE)[None, :]
    lines = first_column + lanes % OUTPUT_TILE
    matrices += (lines + lanes // OUTPUT_TILE * OUTPUTS) * OUTPUT_STRIDE
    x += pairs // PAIRS_PER_ROW * INPUTS
    total = tl.zeros([ROW_TILE, HALVES * OUTPUT_TILE], tl.float32)
    for first in range(0, INPUTS, INPUT_TILE):
        inner = first + tl.arange(0, INPUT_TILE)
        rows = tl.load(x + inner[None, :], live[:, None] & (inner < INPUTS)[None, :], other=0.0)
        if matrix_tiles is None:
            mask = (inner < INPUTS)[:, None] & (lines < OUTPUTS)
            weights = tl.load(matrices + inner[:, None] * INPUT_STRIDE, mask, other=0.0)
        else:
            stacked = matrix_tiles.load([expert * HALVES, first_column, first])
            weights = tl.trans(stacked.reshape(HALVES * OUTPUT_TILE, INPUT_TILE))
        total = tl.dot(rows, weights, total, input_precision="ieee")
    if ACTIVATION is not None:
        gates, up = tl.split(total.reshape(ROW_TILE, 2, OUTPUT_TILE).permute(0, 2, 1))
        total = finish(gates, up, None, ACTIVATION, None)
    tl.store(out + pairs * OUTPUTS + columns, total, live[:, None] & (columns < OUTPUTS))


@triton.jit
def _grouped_matmul_kernel(
    x: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    matrix_tiles: tl.tensor,
    expert_stride: int,
    # Constants, so that the compiler sees which one is 1 and loads 16 bytes at a time along it.
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
    ROW_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    # The grid allows for the worst split between experts. Each program finds its own tile, or finds that it has none.
    COLUMN_TILES: tl.constexpr = (OUTPUTS + OUTPUT_TILE - 1) // OUTPUT_TILE
    tile = tl.program_id(0) // COLUMN_TILES
    experts = tl.arange(0, EXPERT_LANES)
    starts = tl.load(bounds + 2 * experts, experts < EXPERTS, other=0)
    tiles = tl.cdiv(tl.load(bounds + 2 * experts + 1, experts < EXPERTS, other=0) - starts, ROW_TILE)
    passed = tl.cumsum(tiles) <= tile
    expert = tl.sum(passed.to(tl.int32))
    if expert >= EXPERTS:
        return
    start = tl.load(bounds + 2 * expert) + (tile - tl.sum(tl.where(passed, tiles, 0))) * ROW_TILE
    stop, first_column = tl.load(bounds + 2 * expert + 1), tl.program_id(0) % COLUMN_TILES * OUTPUT_TILE
    matrices += expert.to(tl.int64) * expert_stride
    # An expert's last tile is often nearly empty.
    if ROW_TILE >= _TALL and stop - start <= ROW_TILE // 2:
        _multiply_tile(
            x, matrices, out, order, matrix_tiles, expert, start, stop, first_column, OUTPUT_STRIDE, INPUT_STRIDE,
            PAIRS_PER_ROW, OUTPUTS, INPUTS, ACTIVATION, ROW_TILE // 2, OUTPUT_TILE, INPUT_TILE,
        )  # fmt: skip
    else:
        _multiply_tile(
            x, matrices, out, order, matrix_tiles, expert, start, stop, first_column, OUTPUT_STRIDE, INPUT_STRIDE,
            PAIRS_PER_ROW, OUTPUTS, INPUTS, ACTIVATION, ROW_TILE, OUTPUT_TILE, INPUT_TILE,
        )  # fmt: skip


@triton.jit
def _matrix_gradient_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    PAIRS_PER_GRAD: tl.constexpr,
    PAIRS_PER_X: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE: tl.constexpr,
    ROW_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    expert = tl.program_id(2).to(tl.int64)
    outputs, inputs = tl.program_id(1) * TILE + tl.arange(0, TILE), tl.program_id(0) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE, TILE], tl.float32)
    stop = tl.load(bounds + 2 * expert + 1)
    for first in range(tl.load(bounds + 2 * expert), stop, ROW_TILE):
        sorted_rows = first + tl.arange(0, ROW_TILE)
        pairs = tl.load(order + sorted_rows, sorted_rows < stop, other=0).to(tl.int64)[:, None]
        live = (sorted_rows < stop)[:, None]
        incoming = tl.load(grad + pairs // PAIRS_PER_GRAD * OUTPUTS + outputs, live & (outputs < OUTPUTS), other=0.0)
        rows = tl.load(x + pairs // PAIRS_PER_X * INPUTS + inputs, live & (inputs < INPUTS), other=0.0)
        total = tl.dot(tl.trans(incoming), rows, total, input_precision="ieee")
    mask = (outputs < OUTPUTS)[:, None] & (inputs < INPUTS)[None, :]
    tl.store(out + (expert * OUTPUTS + outputs[:, None]) * INPUTS + inputs[None, :], total, mask)


def _tiling(target: Target, pairs_per_expert: int, dtype: torch.dtype, gated: bool) -> dict[str, int]:
    """Tall tiles where experts have many rows; else narrow ones, so that reading the weights fills the device."""
    is_fixed = switches.batch_invariant and not target.uniform_matmuls
    if is_fixed or dtype == torch.float32 or target.shared_memory < 200 * 1024:
        return {"ROW_TILE": 32, "OUTPUT_TILE": 64, "INPUT_TILE": 32, "num_warps": 4, "num_stages": 2}
    if pairs_per_expert > 48:
        return {
            "ROW_TILE": _TALL.value,
            "OUTPUT_TILE": 128 if gated else 256,
            "INPUT_TILE": 64,
            "num_warps": 8,
            "num_stages": 4,
        }
    rows = 16 if pairs_per_expert <= 8 else 64
    return {"ROW_TILE": rows, "OUTPUT_TILE": 64, "INPUT_TILE": 128, "num_warps": 4, "num_stages": 4}


@operator(writes=("out",))
def grouped_matmul(
    x: Tensor, matrices: Tensor, out: Tensor, order: Tensor, bounds: Tensor, activation: str | None
) -> None:
    """`out[p] = matrices[expert of p] @ x[row of p]`. With `activation`, the matrices' two halves are gate and up."""
    (pairs, outputs), experts = out.shape, matrices.shape[0]
    tiling = _tiling(target_of(x.device), pairs // experts, x.dtype, activation is not None)
    row_tiles = clamp(pairs // tiling["ROW_TILE"] + experts, 0, pairs)
    tiles = None
    if tiling["ROW_TILE"] >= _TALL.value and matrices.is_contiguous():
        tile = [1 if activation is None else 2, tiling["OUTPUT_TILE"], tiling["INPUT_TILE"]]
        tiles = tiles_of(matrices.view(-1, outputs, x.shape[1]), tile)
    launch(
        _grouped_matmul_kernel, (row_tiles * ceil_div(outputs, tiling["OUTPUT_TILE"]),),
        x.contiguous(), matrices, out, order, bounds, tiles, *matrices.stride(),
        PAIRS_PER_ROW=pairs // max(x.shape[0], 1), EXPERTS=experts, OUTPUTS=outputs, INPUTS=x.shape[1],
        ACTIVATION=activation, EXPERT_LANES=power_of_two(experts), **tiling,
    )  # fmt: skip


@operator(writes=("out",))
def matrix_gradients(grad: Tensor, x: Tensor, out: Tensor, order: Tensor, bounds: Tensor) -> None:
    """`out[e]` is the sum, over expert `e`'s pairs, of the outer product of their rows of `grad` and `x`."""
    experts, outputs, inputs = out.shape
    tile = 64 if x.dtype == torch.float32 else 128
    per_grad, per_x = (order.numel() // rows.shape[0] if order.numel() else 1 for rows in (grad, x))
    launch(
        _matrix_gradient_kernel, (ceil_div(inputs, tile), ceil_div(outputs, tile), experts),
        grad.contiguous(), x.contiguous(), out, order, bounds,
        PAIRS_PER_GRAD=per_grad, PAIRS_PER_X=per_x, OUTPUTS=outputs, INPUTS=inputs, TILE=tile, ROW_TILE=32,
        num_stages=5 if target_of(x.device).shared_memory > 128 * 1024 else 2,
    )  # fmt: skip
