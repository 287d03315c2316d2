"""The operations on vectors and pointers that kernels call."""

import operator
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from modelzoo.platforms.cpu.conversions import BFLOAT16, FLOAT16, FLOAT32, narrowed, widened
from modelzoo.platforms.cpu.vectors import (
    F32,
    I16,
    I32,
    I64,
    LANES,
    Operand,
    Vector,
    broadcast,
    call_intrinsic,
    concatenate,
    constant,
    pick,
    primitive,
    repeat,
    type_like,
)


def _first_vector(*kinds: Any) -> Vector | None:
    return next((kind for kind in kinds if isinstance(kind, Vector)), None)


def _joined(pointer: Any, indices: Any, *_: Any) -> Vector:
    return Vector(LANES * len(indices))


def _multiply_add(builder: Any, *terms: Any) -> Any:
    return call_intrinsic(builder, f"llvm.fmuladd.v{terms[0].type.count}f32", terms[0].type, *terms)


def _read(builder: Any, pointer: Operand, index: Any, length: int, count: Operand | None) -> Any:
    source, kind = builder.gep(pointer.value, [index]), ir.VectorType(pointer.value.type.pointee, length)
    if count is not None:
        spare = builder.bitcast(cgutils.alloca_once(builder, kind), source.type)
        is_short = builder.icmp_signed("<", count.value, I64(length))
        with builder.if_then(is_short, likely=False):
            builder.store(kind(None), builder.bitcast(spare, kind.as_pointer()))
            cgutils.raw_memcpy(builder, spare, source, count.value, pointer.type.dtype.bitwidth // 8)
        source = builder.select(is_short, spare, source)
    return builder.load(builder.bitcast(source, kind.as_pointer()), align=1)


def _each(builder: Any, indices: Operand, shift: Operand) -> list[Any]:
    return [builder.add(index, shift.value) for index in cgutils.unpack_tuple(builder, indices.value)]


@primitive(lambda pointer, _: pointer)
def past(builder: Any, pointer: Operand, elements: Operand) -> Any:
    return builder.gep(pointer.value, [elements.value])


def _caster(pointer: Any, element: Any) -> Any:
    @primitive(pointer)
    def cast(builder: Any, address: Operand) -> Any:
        convert = builder.inttoptr if address.type == types.int64 else builder.bitcast
        return convert(address.value, element.as_pointer())

    return cast


as_bfloat16, as_float16, as_float32 = _caster(BFLOAT16, I16), _caster(FLOAT16, I16), _caster(FLOAT32, F32)
as_int64 = _caster(types.CPointer(types.int64), I64)


@primitive(lambda _, like: like)
def as_kind_of(builder: Any, pointer: Operand, like: Operand) -> Any:
    return builder.bitcast(pointer.value, like.value.type)


@primitive(types.int64)
def address_of(builder: Any, pointer: Operand) -> Any:
    return builder.ptrtoint(pointer.value, I64)


@primitive(Vector(LANES))
def load(builder: Any, pointer: Operand, index: Operand, count: Operand | None = None) -> Any:
    """With `count`, which is not negative, only so many elements are read, and the others are zeros."""
    return widened(builder, _read(builder, pointer, index.value, LANES, count), pointer.type)


@primitive(lambda *kinds: types.UniTuple(_joined(*kinds), 2))
def load_pair(builder: Any, pointer: Operand, starts: Operand, shift: Operand, count: Any = None) -> Any:
    """`2 * LANES` elements after each of `starts`, dealt into two vectors in the dtype's quickest order."""
    firsts, seconds = [], []
    for index in _each(builder, starts, shift):
        raw = _read(builder, pointer, index, 2 * LANES, count)
        if pointer.type == BFLOAT16:
            bits = builder.bitcast(raw, ir.VectorType(I32, LANES))
            halves = builder.shl(bits, constant(bits, 16)), builder.and_(bits, constant(bits, 0xFFFF0000))
            first, second = (builder.bitcast(half, type_like(half, F32)) for half in halves)
        else:
            first, second = (
                widened(builder, pick(builder, raw, range(at, at + LANES)), pointer.type) for at in (0, LANES)
            )
        firsts.append(first)
        seconds.append(second)
    return concatenate(builder, firsts), concatenate(builder, seconds)


@primitive(_joined)
def load_parts(builder: Any, pointer: Operand, starts: Operand, shift: Operand) -> Any:
    """A part from each of `starts`, in fp32."""
    return concatenate(
        builder, [_read(builder, pointer, index, LANES, None) for index in _each(builder, starts, shift)]
    )


@primitive(_joined)
def load_repeated(builder: Any, pointer: Operand, starts: Operand, shift: Operand) -> Any:
    """A part for each of `starts`, filled with the one fp32 value there."""
    values = [builder.load(builder.gep(pointer.value, [index])) for index in _each(builder, starts, shift)]
    return concatenate(builder, [repeat(builder, value, LANES) for value in values])


@primitive(types.none)
def store(builder: Any, pointer: Operand, index: Operand, vector: Operand, count: Any = None) -> None:
    raw, target = narrowed(builder, vector.value, pointer.type), builder.gep(pointer.value, [index.value])
    is_short = cgutils.false_bit if count is None else builder.icmp_signed("<", count.value, I64(raw.type.count))
    with builder.if_else(is_short, likely=False) as (short, whole):
        with short:
            if count is not None:
                spare = cgutils.alloca_once_value(builder, raw)
                cgutils.raw_memcpy(builder, target, spare, count.value, pointer.type.dtype.bitwidth // 8)
        with whole:
            builder.store(raw, builder.bitcast(target, raw.type.as_pointer()), align=1)


@primitive(types.none)
def store_parts(builder: Any, pointer: Operand, starts: Operand, shift: Operand, vector: Operand) -> None:
    """An equal share of the vector goes to each of `starts`, in fp32."""
    length = vector.type.length // len(starts.type)
    for number, index in enumerate(_each(builder, starts, shift)):
        part = pick(builder, vector.value, range(number * length, (number + 1) * length))
        builder.store(part, builder.bitcast(builder.gep(pointer.value, [index]), part.type.as_pointer()), align=1)


@primitive(types.none)
def call_parallel_for(builder: Any, address: Operand, *args: Operand) -> None:
    function = builder.inttoptr(address.value, ir.FunctionType(I32, [I64] * len(args)).as_pointer())
    builder.call(function, [arg.value for arg in args])


@primitive(types.none)
def prefetch(builder: Any, pointer: Operand, starts: Operand, shift: Operand) -> None:
    """Any address will do, even one that cannot be read."""
    for index in _each(builder, starts, shift):
        target = builder.bitcast(builder.gep(pointer.value, [index]), cgutils.voidptr_t)
        call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), target, I32(0), I32(3), I32(1))


@primitive(lambda *starts: Vector(LANES * len(starts[0]) * (len(starts[1]) if starts[1:] else 1)))
def zeros_for(builder: Any, rows: Operand, columns: Any = None) -> Any:
    """A part for each of a tuple's items, or for each pair of two tuples' items."""
    return ir.VectorType(F32, LANES * len(rows.type) * (len(columns.type) if columns else 1))(None)


@primitive(Vector(LANES))
def full(builder: Any, value: Operand) -> Any:
    return repeat(builder, value.value, LANES)


@primitive(lambda rows, columns, total: total)
def add_outer(builder: Any, rows: Operand, columns: Operand, total: Operand) -> Any:
    """`total`, plus each part of `rows` times each part of `columns`."""
    lanes, width = range(total.type.length), columns.type.length
    left = pick(builder, rows.value, [lane // width * LANES + lane % LANES for lane in lanes])
    return _multiply_add(builder, left, pick(builder, columns.value, [lane % width for lane in lanes]), total.value)


@primitive(lambda vector: Vector(vector.length // LANES))
def part_sums(builder: Any, vector: Operand) -> Any:
    value = vector.value
    for _ in range(LANES.bit_length() - 1):
        value = builder.fadd(*(pick(builder, value, range(first, value.type.count, 2)) for first in (0, 1)))
    return value


@primitive(types.float32)
def lane(builder: Any, vector: Operand, index: Operand) -> Any:
    return builder.extract_element(vector.value, index.value)


@primitive(types.float32)
def largest(builder: Any, vector: Operand) -> Any:
    """NaN is passed over."""
    return call_intrinsic(builder, f"llvm.vector.reduce.fmax.v{vector.type.length}f32", F32, vector.value)


@primitive(_first_vector)
def multiply_add(builder: Any, *terms: Operand) -> Any:
    return _multiply_add(builder, *broadcast(builder, *terms))


@primitive(_first_vector)
def where_less(builder: Any, *operands: Operand) -> Any:
    """`where_less(a, b, then, otherwise)`. NaN is not less."""
    a, b, then, otherwise = broadcast(builder, *operands)
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@primitive(_first_vector)
def as_exponent(builder: Any, vector: Operand) -> Any:
    """The floats whose exponent fields are the last nine bits of these."""
    bits = builder.bitcast(vector.value, type_like(vector.value, I32))
    return builder.bitcast(builder.shl(bits, constant(bits, 23)), vector.value.type)


def _define_operator(instruction: str, *names: Any) -> None:
    for name in names:
        primitive(_first_vector, name)(lambda builder, *pair: getattr(builder, instruction)(*broadcast(builder, *pair)))


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub, operator.isub)
_define_operator("fmul", operator.mul, operator.imul)
_define_operator("fdiv", operator.truediv)
