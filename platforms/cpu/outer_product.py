"""A product of many rows in fp32, for weights whose dtype the processor cannot multiply.

Each lane is a row of the input, so no sum crosses lanes, and a weight is widened once for a whole group of rows.
"""

import torch
from torch import Tensor

from modelzoo.platforms.cpu.launch import Data, Floats, Kernel, empty, routine
from modelzoo.platforms.cpu.rows import allocate, fill, padded, place_of, release, widen
from modelzoo.platforms.cpu.simd import add_outer, load_parts, load_repeated, past, prefetch, store
from modelzoo.platforms.cpu.vectors import LANES

#: A tile of sums is so many rows by so many lines of the weights: twelve of AVX2's sixteen registers.
TILE_ROWS, _TILE_LINES = 2 * LANES, 6
_ONE_LINE, _TWO_LINES, _FOUR_LINES = (tuple(range(0, lines * TILE_ROWS, LANES)) for lines in (1, 2, 4))
#: So many inputs of a tile's lines stay in the first cache, and of a group of rows in the second.
_CHUNK, _GROUP_ROWS = 512, 128
#: Not a power of two, or the lines would compete for the same places in the cache.
_STRIDE = _CHUNK + 16
_BLOCK_LINES = 16 * _TILE_LINES
_WEIGHTS_PER_CACHE_LINE = 32


@Kernel
def _columns_kernel(first: int, stop: int, x: Data, columns: Floats, rows: int, inputs: int) -> None:
    row = allocate(padded(inputs))
    for tile in range(first, stop):
        for lane in range(TILE_ROWS):
            widen(x, min(tile * TILE_ROWS + lane, rows - 1) * inputs, inputs, row, False)
            for at in range(inputs):
                columns[(tile * inputs + at) * TILE_ROWS + lane] = row[at]
    release(row)


@routine
def _add_tile(lines: Floats, columns: Floats, count: int, sums: Floats, weight: Data, ahead: int, inputs: int) -> None:
    """Meanwhile it fetches the next tile's weights, which start at `ahead`."""
    four, two = load_parts(sums, _FOUR_LINES, 0), load_parts(sums, _TWO_LINES, 4 * TILE_ROWS)
    for start in range(0, count, _WEIGHTS_PER_CACHE_LINE):
        for line in range(_TILE_LINES if ahead else 0):
            prefetch(place_of(weight, ahead + line * inputs + start), (0,), 0)
        for at in range(start, min(start + _WEIGHTS_PER_CACHE_LINE, count)):
            x = load_parts(columns, _ONE_LINE, at * TILE_ROWS)
            four = add_outer(load_repeated(lines, (0, _STRIDE, 2 * _STRIDE, 3 * _STRIDE), at), x, four)
            two = add_outer(load_repeated(lines, (4 * _STRIDE, 5 * _STRIDE), at), x, two)
    store(sums, 0, four)
    store(sums, 4 * TILE_ROWS, two)


@routine
def _add_block(
    columns: Floats, rows: int, weight: Data, first: int, lines: int, inputs: int, wide: Floats, sums: Floats
) -> None:
    """`sums` has a block for each tile of rows, and in that a part for each line."""
    for at in range(0, inputs, _CHUNK):
        count = min(_CHUNK, inputs - at)
        next_chunk = first + at + _CHUNK if at + _CHUNK < inputs else first + lines * inputs
        for line in range(0, lines, _TILE_LINES):
            start = first + line * inputs + at
            for index in range(min(_TILE_LINES, lines - line)):
                widen(weight, start + index * inputs, count, past(wide, index * _STRIDE), False)
            ahead = start + _TILE_LINES * inputs if line + _TILE_LINES < lines else next_chunk
            for row in range(0, rows, TILE_ROWS):
                x, tile = (
                    past(columns, row * inputs + at * TILE_ROWS),
                    past(sums, row * _BLOCK_LINES + line * TILE_ROWS),
                )
                _add_tile(wide, x, count, tile, weight, 0 if row else ahead, inputs)


@Kernel
def _outer_product_kernel(
    first: int, stop: int, columns: Floats, weight: Data, out: Floats, rows: int, inputs: int, outputs: int
) -> None:
    wide = allocate(_TILE_LINES * _STRIDE + _BLOCK_LINES * _GROUP_ROWS)
    sums, end = past(wide, _TILE_LINES * _STRIDE), min(stop * _TILE_LINES, outputs)
    fill(wide, _TILE_LINES * _STRIDE, 0.0)
    for top in range(0, rows, _GROUP_ROWS):
        height = min(_GROUP_ROWS, rows - top)
        for start in range(first * _TILE_LINES, end, _BLOCK_LINES):
            lines = min(_BLOCK_LINES, end - start)
            fill(sums, padded(height) * _BLOCK_LINES, 0.0)
            _add_block(past(columns, top * inputs), height, weight, start * inputs, lines, inputs, wide, sums)
            for row in range(height):
                source = past(sums, (row & -TILE_ROWS) * _BLOCK_LINES + row % TILE_ROWS)
                for line in range(lines):
                    out[(top + row) * outputs + start + line] = source[line * TILE_ROWS]
    release(wide)


def outer_product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in fp32, for a dense `weight`."""
    (rows, inputs), outputs, tiles = x.shape, len(weight), -(-len(x) // TILE_ROWS)
    columns, out = empty(x, (tiles, inputs, TILE_ROWS), torch.float32), empty(x, (rows, outputs), torch.float32)
    _columns_kernel.launch(tiles, inputs * TILE_ROWS, (x.contiguous(), columns), rows, inputs)
    _outer_product_kernel.launch(
        -(-outputs // _TILE_LINES), _TILE_LINES * inputs * rows, (columns, weight, out), rows, inputs, outputs
    )
    return out
