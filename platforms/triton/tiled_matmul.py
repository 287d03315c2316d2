"""A matrix product in which one program sums each output from its first input to its last."""

import triton
import triton.language as tl
from torch import Tensor

from modelzoo.platforms.triton.functions import finish
from modelzoo.platforms.triton.launch import await_inputs, ceil_div, launch, predictable, tiles_of
from modelzoo.platforms.triton.target import Target, target_of

#: So many row tiles take each tile of weights in turn, while it is in the cache.
_BAND = 8
#: PyTorch has more tile shapes to choose from, and wins where ours would leave more of the device idle than this.
_MAX_IDLE_SHARE = 0.15


def _tile(rows: int, outputs: int, inputs: int, warps: int, stages: int) -> dict[str, int]:
    return {"ROW_TILE": rows, "OUTPUT_TILE": outputs, "INPUT_TILE": inputs, "num_warps": warps, "num_stages": stages}


_GATED_TILE = _tile(128, 128, 64, 8, 3)
#: For the copy engine, largest first.
_COPIED_TILES = (
    _tile(128, 256, 64, 8, 3),
    _tile(128, 128, 64, 8, 5),
    _tile(64, 128, 128, 4, 4),
    _tile(64, 64, 128, 4, 6),
    _tile(16, 128, 128, 4, 5),
    _tile(16, 32, 256, 4, 8),
)


@triton.jit
def _load(matrix: tl.tensor, lines: tl.tensor, count: int, inner: tl.tensor, INPUTS: tl.constexpr) -> tl.tensor:
    mask = (lines < count)[:, None] & (inner < INPUTS)[None, :]
    return tl.load(matrix + lines.to(tl.int64)[:, None] * INPUTS + inner[None, :], mask, other=0.0)


@triton.jit(do_not_specialize=["num_rows"])
def _tiled_matmul_kernel(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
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
    """With the copy engine's tiles, one program per multiprocessor loads its next tile while it stores the last."""
    await_inputs(PDL)
    HALVES: tl.constexpr = 1 if ACTIVATION is None else 2
    COLUMN_TILES: tl.constexpr = (OUTPUTS + OUTPUT_TILE - 1) // OUTPUT_TILE
    row_tiles = tl.cdiv(num_rows, ROW_TILE)
    for tile in tl.range(tl.program_id(0), row_tiles * COLUMN_TILES, tl.num_programs(0), flatten=x_tiles is not None):
        band_start, within = tile // (BAND * COLUMN_TILES) * BAND, tile % (BAND * COLUMN_TILES)
        height = tl.minimum(row_tiles - band_start, BAND)
        row, column = (band_start + within % height) * ROW_TILE, within // height * OUTPUT_TILE
        rows, columns = row + tl.arange(0, ROW_TILE), column + tl.arange(0, OUTPUT_TILE)
        sums = tl.zeros([ROW_TILE, HALVES * OUTPUT_TILE], tl.float32)
        for first in range(0, INPUTS, INPUT_TILE):
            if x_tiles is None:
                inner = first + tl.arange(0, INPUT_TILE)
                inputs, weights = (
                    _load(x, rows, num_rows, inner, INPUTS),
                    _load(weight, columns, OUTPUTS, inner, INPUTS),
                )
            else:
                weights = weight_tiles.load([0, column, first]).reshape(HALVES * OUTPUT_TILE, INPUT_TILE)
                inputs = x_tiles.load([row, first])
            sums = tl.dot(inputs, tl.trans(weights), sums, input_precision="ieee")
        if ACTIVATION is not None:
            gates, up = tl.split(sums.reshape(ROW_TILE, 2, OUTPUT_TILE).permute(0, 2, 1))
            sums = finish(gates, up, None, ACTIVATION, None)
        if bias is not None:
            # Triton would make a plain addend the start of the sum, but only in tiles that span all the inputs.
            sums = tl.fma(tl.load(bias + columns, columns < OUTPUTS).to(tl.float32)[None, :], 1.0, sums)
        if out_tiles is None:
            live = (rows < num_rows)[:, None] & (columns < OUTPUTS)[None, :]
            tl.store(out + rows.to(tl.int64)[:, None] * OUTPUTS + columns[None, :], sums, live)
        else:
            out_tiles.store([row, column], sums.to(out.dtype.element_ty))


def gated_matmul(x: Tensor, weight: Tensor, activation: str) -> Tensor | None:
    """None where the kernel cannot run, or PyTorch's product and a second pass would be faster."""
    target, out = target_of(x.device), x.new_empty((len(x), len(weight) // 2))
    capacity = _waves(target, out, _GATED_TILE) * target.multiprocessors
    if out.numel() < (1 - _MAX_IDLE_SHARE) * capacity * _GATED_TILE["ROW_TILE"] * _GATED_TILE["OUTPUT_TILE"]:
        return None
    return out if _launch_copying(out, x, weight, None, activation, _GATED_TILE) else None


def invariant_matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The weights alone decide the order of a sum. The tile follows the rows only where that cannot change a bit."""
    target, x, out = target_of(x.device), predictable(x), x.new_empty((len(x), len(weight)))
    if not target.uniform_matmuls or not _launch_copying(out, x, weight, bias, None, _copied_tile(target, out)):
        tile = _tile(64, 64, 128 // x.itemsize, 4, 3)
        _launch(_tile_count(out, tile), out, x, weight, bias, (None, None, None), None, tile)
    return out


def _copied_tile(target: Target, out: Tensor) -> dict[str, int]:
    """The one with which the busiest multiprocessor reads least. Short tiles use slower instructions."""
    tiles = (tile for tile in _COPIED_TILES if tile["ROW_TILE"] >= min(len(out), 64))
    return min(tiles, key=lambda tile: _waves(target, out, tile) * (tile["ROW_TILE"] + tile["OUTPUT_TILE"]))


def _tile_count(out: Tensor, tile: dict[str, int]) -> int:
    return ceil_div(len(out), tile["ROW_TILE"]) * ceil_div(out.shape[1], tile["OUTPUT_TILE"])


def _waves(target: Target, out: Tensor, tile: dict[str, int]) -> int:
    return ceil_div(_tile_count(out, tile), target.multiprocessors)


def _launch_copying(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, tile: dict[str, int]
) -> bool:
    """Returns whether the copy engine could take the operands."""
    rows, outputs, inputs = tile["ROW_TILE"], tile["OUTPUT_TILE"], tile["INPUT_TILE"]
    halves = weight.view(1 if activation is None else 2, out.shape[1], x.shape[1])
    x_tiles, weight_tiles = tiles_of(x, [rows, inputs]), tiles_of(halves, [len(halves), outputs, inputs])
    if x_tiles is None or weight_tiles is None:
        return False
    programs = min(target_of(x.device).multiprocessors, _tile_count(out, tile))
    _launch(programs, out, x, weight, bias, (x_tiles, weight_tiles, tiles_of(out, [rows, outputs])), activation, tile)
    return True


def _launch(
    programs: int,
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tiles: tuple[object, ...],
    activation: str | None,
    tile: dict[str, int],
) -> None:
    launch(
        _tiled_matmul_kernel, (programs,), out, x, weight, bias, *tiles, len(x),
        INPUTS=x.shape[1], OUTPUTS=out.shape[1], ACTIVATION=activation, BAND=_BAND, **tile,
    )  # fmt: skip
