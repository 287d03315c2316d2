"""`product` for many rows, where arithmetic sets the pace: PyTorch's matrix product, or ours where it spares a pass."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from modelzoo.platforms.triton.activation import gated_activation
from modelzoo.platforms.triton.functions import finish
from modelzoo.platforms.triton.launch import await_inputs, ceil_div, launch, tiles_of
from modelzoo.platforms.triton.target import target_of

_ROW_TILE, _OUTPUT_TILE, _INPUT_TILE = 128, 128, 64
#: So many row tiles take each tile of weights in turn, while it is in the cache.
_BAND = 8
#: PyTorch has more tile shapes to choose from, and wins where ours would leave more of the device idle than this.
_MAX_IDLE_SHARE = 0.15
_FINISH_TILE = 2048


@triton.jit(do_not_specialize=["num_rows"])
def _gated_product_kernel(
    out: tl.tensor,
    x_tiles: tl.tensor,
    weight_tiles: tl.tensor,
    out_tiles: tl.tensor,
    num_rows: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROW_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    BAND: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program per multiprocessor, which loads its next tile while it stores the last. `out` only names a device."""
    await_inputs(PDL)
    COLUMN_TILES: tl.constexpr = (OUTPUTS + OUTPUT_TILE - 1) // OUTPUT_TILE
    row_tiles = tl.cdiv(num_rows, ROW_TILE)
    for tile in tl.range(tl.program_id(0), row_tiles * COLUMN_TILES, tl.num_programs(0), flatten=True):
        band_start, within = tile // (BAND * COLUMN_TILES) * BAND, tile % (BAND * COLUMN_TILES)
        height = tl.minimum(row_tiles - band_start, BAND)
        row, column = (band_start + within % height) * ROW_TILE, within // height * OUTPUT_TILE
        sums = tl.zeros([ROW_TILE, 2 * OUTPUT_TILE], tl.float32)
        for first in range(0, INPUTS, INPUT_TILE):
            weights = weight_tiles.load([0, column, first]).reshape(2 * OUTPUT_TILE, INPUT_TILE)
            sums = tl.dot(x_tiles.load([row, first]), tl.trans(weights), sums)
        gates, up = tl.split(sums.reshape(ROW_TILE, 2, OUTPUT_TILE).permute(0, 2, 1))
        out_tiles.store([row, column], finish(gates, up, None, ACTIVATION, None).to(out.dtype.element_ty))


@triton.jit
def _finish_kernel(
    values: tl.tensor,
    gate: tl.tensor,
    residual: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    places, live = row * WIDTH + columns, columns < WIDTH
    opening = None if gate is None else tl.load(gate + row)
    total = finish(tl.load(values + places, live).to(tl.float32), None, opening, ACTIVATION, SOFT_CAP)
    if residual is not None:
        total += tl.load(residual + places, live).to(tl.float32)
    tl.store(values + places, total, live)


def tall_product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    gated: bool,
    soft_cap: float | None,
    gate: Tensor | None,
    residual: Tensor | None,
    consumes_residual: bool,
) -> Tensor:
    if gated:
        assert activation is not None
        values = None if bias is not None else _gated_product(x, weight, activation)
        values = gated_activation(F.linear(x, weight, bias), activation) if values is None else values
        activation = None
    elif residual is not None and bias is activation is soft_cap is gate is None:
        return residual.addmm_(x, weight.T) if consumes_residual else torch.addmm(residual, x, weight.T)
    else:
        values = F.linear(x, weight, bias)
    if not activation is soft_cap is gate is residual is None:
        rows, width = values.shape
        launch(
            _finish_kernel, (rows, ceil_div(width, _FINISH_TILE)),
            values, gate, None if residual is None else residual.contiguous(),
            WIDTH=width, ACTIVATION=activation, SOFT_CAP=soft_cap, TILE=_FINISH_TILE,
        )  # fmt: skip
    return values


def _gated_product(x: Tensor, weight: Tensor, activation: str) -> Tensor | None:
    """None where the kernel cannot run, or would be slower."""
    (rows, inputs), outputs, programs = x.shape, len(weight) // 2, target_of(x.device).multiprocessors
    waves = ceil_div(ceil_div(rows, _ROW_TILE) * ceil_div(outputs, _OUTPUT_TILE), programs)
    if rows * outputs < (1 - _MAX_IDLE_SHARE) * waves * programs * _ROW_TILE * _OUTPUT_TILE:
        return None
    out = x.new_empty((rows, outputs))
    tiles = (
        tiles_of(x, [_ROW_TILE, _INPUT_TILE]),
        tiles_of(weight.view(2, outputs, inputs), [2, _OUTPUT_TILE, _INPUT_TILE]),
        tiles_of(out, [_ROW_TILE, _OUTPUT_TILE]),
    )
    if any(each is None for each in tiles):
        return None
    launch(
        _gated_product_kernel, (programs,), out, *tiles, rows, INPUTS=inputs, OUTPUTS=outputs, ACTIVATION=activation,
        ROW_TILE=_ROW_TILE, OUTPUT_TILE=_OUTPUT_TILE, INPUT_TILE=_INPUT_TILE, BAND=_BAND, num_warps=8, num_stages=3,
    )  # fmt: skip
    return out
