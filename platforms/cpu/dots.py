"""The inner loop of products and of attention's scores: a few rows times a few lines, summed in registers."""

from typing import Any

from modelzoo.platforms.cpu.launch import Floats, Typed, helper
from modelzoo.platforms.cpu.simd import add_outer, load_pair, part_sums, prefetch, store, zeros_for
from modelzoo.platforms.cpu.vectors import FEATURES, LANES

#: A tile of sums takes half the vector registers.
ROW_TILE, LINE_TILE = 4, 4 if "+avx512f" in FEATURES or "+neon" in FEATURES else 2


@helper
def four_up_to(first: int, step: int, last: int, stride: int) -> tuple[int, ...]:
    """Where four rows, `step` apart, start. Those past `last` repeat it."""
    b, c, d = min(first + step, last), min(first + 2 * step, last), min(first + 3 * step, last)
    return first * stride, b * stride, c * stride, d * stride


@helper
def deal(source: Typed, index: int, count: int, row: Floats) -> None:
    """Copy to `row`, padded with zeros, in the order in which `dots` reads lines of the source's dtype."""
    for at in range(0, count, 2 * LANES):
        first, second = load_pair(source, (index,), at, count - at)
        store(row, at, first)
        store(row, at + LANES, second)


@helper
def dots(x: Floats, rows: Any, matrix: Typed, lines: Any, count: int, ahead: int) -> Any:
    """A lane for each of `rows`, which `deal` made, and within that for each of `lines`. Both are tuples of starts."""
    whole, sums = count & -2 * LANES, zeros_for(rows, lines)
    for at in range(0, whole, 2 * LANES):
        prefetch(matrix, lines, at + ahead)
        (a, b), (c, d) = load_pair(x, rows, at), load_pair(matrix, lines, at)
        sums = add_outer(b, d, add_outer(a, c, sums))
    if whole < count:
        (a, b), (c, d) = load_pair(x, rows, whole), load_pair(matrix, lines, whole, count - whole)
        sums = add_outer(b, d, add_outer(a, c, sums))
    return part_sums(sums)
