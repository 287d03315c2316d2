"""Working rows: fp32 scratch memory, padded to whole vectors, and the ways between it and tensors of any dtype."""

from typing import Any

import numpy as np
from numba.core import types

from modelzoo.platforms.cpu.launch import (
    BFLOAT16_CODE,
    CODE_SHIFT,
    FLOAT16_CODE,
    FLOAT32_CODE,
    Data,
    Floats,
    Typed,
    helper,
    routine,
)
from modelzoo.platforms.cpu.simd import (
    as_bfloat16,
    as_float16,
    as_float32,
    as_int64,
    full,
    lane,
    largest,
    load,
    part_sums,
    store,
    where_less,
)
from modelzoo.platforms.cpu.vectors import LANES

_ADDRESS_MASK = (1 << CODE_SHIFT) - 1
_CACHE_LINE = 64
_malloc = types.ExternalFunction("malloc", types.int64(types.int64))
_free = types.ExternalFunction("free", types.void(types.int64))


@helper
def padded(count: int) -> int:
    return (count + 2 * LANES - 1) & -2 * LANES


@helper
def allocate(count: int) -> Floats:
    """Not an array, which Numba would free while pointers into it are still in use."""
    block = _malloc(4 * count + 2 * _CACHE_LINE)
    start = (block + _CACHE_LINE + 7) & -_CACHE_LINE
    as_int64(start)[-1] = block
    return as_float32(start)


@helper
def release(memory: Floats) -> None:
    _free(as_int64(memory)[-1])


@helper
def _widen(source: Typed, index: int, count: int, row: Floats, adds: bool) -> None:
    whole = count & -LANES
    for at in range(0, whole, LANES):
        value = load(source, index + at)
        store(row, at, load(row, at) + value if adds else value)
    if whole < count:
        value = load(source, index + whole, count - whole)
        store(row, whole, load(row, whole) + value if adds else value)


@routine
def widen(data: Data, index: int, count: int, row: Floats, adds: bool) -> None:
    """Read `count` elements from `index` on into `row`, or add them to it. No data changes nothing."""
    code, address = data >> CODE_SHIFT, data & _ADDRESS_MASK
    if code == BFLOAT16_CODE:
        _widen(as_bfloat16(address), index, count, row, adds)
    elif code == FLOAT16_CODE:
        _widen(as_float16(address), index, count, row, adds)
    elif code == FLOAT32_CODE:
        _widen(as_float32(address), index, count, row, adds)


@helper
def write(row: Floats, count: int, target: Typed, index: int) -> None:
    whole = count & -LANES
    for at in range(0, whole, LANES):
        store(target, index + at, load(row, at))
    if whole < count:
        store(target, index + whole, load(row, whole), count - whole)


@routine
def narrow(row: Floats, count: int, data: Data, index: int) -> None:
    """Write `count` elements of `row` from `index` on, if there is any data to write to."""
    code, address = data >> CODE_SHIFT, data & _ADDRESS_MASK
    if code == BFLOAT16_CODE:
        write(row, count, as_bfloat16(address), index)
    elif code == FLOAT16_CODE:
        write(row, count, as_float16(address), index)
    elif code == FLOAT32_CODE:
        write(row, count, as_float32(address), index)


@helper
def place_of(data: Data, index: int) -> Floats:
    """Where an element lies, for reading ahead."""
    return as_float32((data & _ADDRESS_MASK) + index * (4 if data >> CODE_SHIFT == FLOAT32_CODE else 2))


@helper
def fill(row: Floats, count: int, value: float) -> None:
    for at in range(0, count, LANES):
        store(row, at, full(value))


@helper
def total(vector: Any) -> float:
    return lane(part_sums(vector), 0)


@routine
def peak_of(row: Floats, count: int) -> float:
    """The highest value that is not NaN. The padding becomes minus infinity."""
    for at in range(count, padded(count)):
        row[at] = -np.inf
    peaks, others = full(-np.inf), full(-np.inf)
    for at in range(0, count, 2 * LANES):
        first, second = load(row, at), load(row, at + LANES)
        peaks, others = where_less(peaks, first, first, peaks), where_less(others, second, second, others)
    return max(largest(peaks), largest(others))
