"""Vectors of fp32 for Numba kernels. They are LLVM's generic ones, which it maps onto the processor's registers.

A vector may be several registers long, and is then a list of `LANES`-wide parts: a tile that never leaves them.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, config, types
from numba.core.codegen import get_host_cpu_features
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model

FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
LANES = 16 if "+avx512f" in FEATURES else 8 if "+avx" in FEATURES else 4
_CONVERTS_HALVES = "+f16c" in FEATURES or "+neon" in FEATURES

# Numba has no 16-bit floats, so the sign of the integer tells the two kinds apart.
BFLOAT16, FLOAT16, FLOAT32 = (types.CPointer(element) for element in (types.uint16, types.int16, types.float32))
_I16, _I32, _I64, _F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


class Vector(types.Type):
    def __init__(self, length: int) -> None:
        self.length = length
        super().__init__(f"Vector({length})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_F32, vector.length))


class _Operand(NamedTuple):
    type: Any
    value: Any


def _primitive(result: Any, name: Any = None) -> Callable[[Callable[..., Any]], Any]:
    """Make an emitter of LLVM instructions callable in kernels. `result` is its type, or finds it from the others."""

    def define(emit: Callable[..., Any]) -> Any:
        class Template(AbstractTemplate):
            key = name or emit

            def generic(self, args: Any, keywords: Any) -> Any:
                kinds = [types.int64 if isinstance(kind, types.Integer) else kind for kind in args]
                kinds = [types.float32 if isinstance(kind, types.Float) else kind for kind in kinds]
                found = result if isinstance(result, types.Type) else result(*kinds)
                return found and signature(found, *kinds)

        def lower(context: Any, builder: Any, called: Any, args: Any) -> Any:
            value = emit(builder, *map(_Operand, called.args, args))
            if isinstance(value, tuple):
                return context.make_tuple(builder, called.return_type, value)
            return context.get_dummy_value() if value is None else value

        infer_global(name or emit, types.Function(Template))
        patterns = [(Vector, types.Any), (types.Number, Vector)] if name else [(types.VarArg(types.Any),)]
        for pattern in patterns:
            lower_builtin(name or emit, *pattern)(lower)
        return emit

    return define


def _first_vector(*kinds: Any) -> Vector | None:
    return next((kind for kind in kinds if isinstance(kind, Vector)), None)


def _joined(pointer: Any, indices: Any, *_: Any) -> Vector:
    return Vector(LANES * len(indices))


def _like(vector: Any, element: Any) -> Any:
    return ir.VectorType(element, vector.type.count)


def _constant(vector: Any, value: float) -> Any:
    return ir.Constant(vector.type, [value] * vector.type.count)


def _pick(builder: Any, vector: Any, lanes: Sequence[int], second: Any = None) -> Any:
    return builder.shuffle_vector(vector, second or vector, ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes)))


def _repeat(builder: Any, scalar: Any, length: int) -> Any:
    return _pick(builder, builder.insert_element(ir.VectorType(_F32, 1)(ir.Undefined), scalar, _I32(0)), [0] * length)


def _join(builder: Any, parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    low, high = _join(builder, parts[: len(parts) // 2]), _join(builder, parts[len(parts) // 2 :])
    return _pick(builder, low, range(2 * low.type.count), high)


def _vectors(builder: Any, *operands: _Operand) -> list[Any]:
    """With each number repeated to the length of the first vector."""
    length = next(kind.length for kind, _ in operands if isinstance(kind, Vector))
    values = [builder.sitofp(value, _F32) if kind == types.int64 else value for kind, value in operands]
    return [_repeat(builder, value, length) if value.type == _F32 else value for value in values]


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _multiply_add(builder: Any, *terms: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{terms[0].type.count}f32", terms[0].type, *terms)


def _widened(builder: Any, raw: Any, pointer: Any) -> Any:
    if pointer == FLOAT32:
        return raw
    floats, bits = _like(raw, _F32), builder.zext(raw, _like(raw, _I32))
    if pointer == BFLOAT16:
        return builder.bitcast(builder.shl(bits, _constant(bits, 16)), floats)
    if _CONVERTS_HALVES:
        return builder.fpext(builder.bitcast(raw, _like(raw, ir.HalfType())), floats)
    moved = builder.shl(builder.and_(bits, _constant(bits, 0x7FFF)), _constant(bits, 13))
    scaled = builder.bitcast(moved, floats)
    scaled = builder.bitcast(builder.fmul(scaled, _constant(scaled, 2.0**112)), bits.type)
    is_finite = builder.icmp_unsigned("<", moved, _constant(bits, 0x7C00 << 13))
    magnitude = builder.select(is_finite, scaled, builder.or_(moved, _constant(bits, 0x7F800000)))
    sign = builder.shl(builder.and_(bits, _constant(bits, 0x8000)), _constant(bits, 16))
    return builder.bitcast(builder.or_(magnitude, sign), floats)


def _narrowed(builder: Any, vector: Any, pointer: Any) -> Any:
    """Rounded to the nearest, with ties to even."""
    if pointer == FLOAT32:
        return vector
    if pointer == FLOAT16 and _CONVERTS_HALVES:
        return builder.bitcast(builder.fptrunc(vector, _like(vector, ir.HalfType())), _like(vector, _I16))
    bits = builder.bitcast(vector, _like(vector, _I32))

    def all_of(value: int) -> Any:
        return _constant(bits, value)

    def rounded(bits: Any, dropped: int) -> Any:
        is_odd = builder.and_(builder.lshr(bits, all_of(dropped)), all_of(1))
        return builder.lshr(builder.add(builder.add(bits, all_of((1 << dropped - 1) - 1)), is_odd), all_of(dropped))

    if pointer == BFLOAT16:
        result = rounded(bits, 16)
    else:
        magnitude = builder.and_(bits, all_of(0x7FFFFFFF))
        # Adding a half leaves a subnormal's digits, already rounded, at the end of the mantissa.
        shifted = builder.fadd(builder.bitcast(magnitude, vector.type), _constant(vector, 0.5))
        result = builder.sub(builder.bitcast(shifted, bits.type), all_of(0x3F000000))
        normal = rounded(builder.sub(magnitude, all_of(112 << 23)), 13)
        for lowest, value in ((113 << 23, normal), (143 << 23, all_of(0x7C00))):
            result = builder.select(builder.icmp_unsigned(">=", magnitude, all_of(lowest)), value, result)
        result = builder.or_(result, builder.and_(builder.lshr(bits, all_of(16)), all_of(0x8000)))
    result = builder.select(builder.fcmp_unordered("uno", vector, vector), all_of(0x7FFF), result)
    return builder.trunc(result, _like(vector, _I16))


def _read(builder: Any, pointer: _Operand, index: Any, length: int, count: _Operand | None) -> Any:
    source, kind = builder.gep(pointer.value, [index]), ir.VectorType(pointer.value.type.pointee, length)
    if count is not None:
        spare = builder.bitcast(cgutils.alloca_once(builder, kind), source.type)
        is_short = builder.icmp_signed("<", count.value, _I64(length))
        with builder.if_then(is_short, likely=False):
            builder.store(kind(None), builder.bitcast(spare, kind.as_pointer()))
            cgutils.raw_memcpy(builder, spare, source, count.value, pointer.type.dtype.bitwidth // 8)
        source = builder.select(is_short, spare, source)
    return builder.load(builder.bitcast(source, kind.as_pointer()), align=1)


def _each(builder: Any, indices: _Operand, shift: _Operand) -> list[Any]:
    return [builder.add(index, shift.value) for index in cgutils.unpack_tuple(builder, indices.value)]


@_primitive(lambda pointer, _: pointer)
def past(builder: Any, pointer: _Operand, elements: _Operand) -> Any:
    return builder.gep(pointer.value, [elements.value])


def _caster(pointer: Any, element: Any) -> Any:
    @_primitive(pointer)
    def cast(builder: Any, address: _Operand) -> Any:
        convert = builder.inttoptr if address.type == types.int64 else builder.bitcast
        return convert(address.value, element.as_pointer())

    return cast


as_bfloat16, as_float16, as_float32 = _caster(BFLOAT16, _I16), _caster(FLOAT16, _I16), _caster(FLOAT32, _F32)
as_int64 = _caster(types.CPointer(types.int64), _I64)


@_primitive(lambda _, like: like)
def as_kind_of(builder: Any, pointer: _Operand, like: _Operand) -> Any:
    return builder.bitcast(pointer.value, like.value.type)


@_primitive(types.int64)
def address_of(builder: Any, pointer: _Operand) -> Any:
    return builder.ptrtoint(pointer.value, _I64)


@_primitive(Vector(LANES))
def load(builder: Any, pointer: _Operand, index: _Operand, count: _Operand | None = None) -> Any:
    """With `count`, which is not negative, only so many elements are read, and the others are zeros."""
    return _widened(builder, _read(builder, pointer, index.value, LANES, count), pointer.type)


@_primitive(lambda *kinds: types.UniTuple(_joined(*kinds), 2))
def load_pair(builder: Any, pointer: _Operand, starts: _Operand, shift: _Operand, count: Any = None) -> Any:
    """`2 * LANES` elements after each of `starts`, dealt into two vectors in the dtype's quickest order."""
    firsts, seconds = [], []
    for index in _each(builder, starts, shift):
        raw = _read(builder, pointer, index, 2 * LANES, count)
        if pointer.type == BFLOAT16:
            bits = builder.bitcast(raw, ir.VectorType(_I32, LANES))
            halves = builder.shl(bits, _constant(bits, 16)), builder.and_(bits, _constant(bits, 0xFFFF0000))
            first, second = (builder.bitcast(half, _like(half, _F32)) for half in halves)
        else:
            first, second = (
                _widened(builder, _pick(builder, raw, range(at, at + LANES)), pointer.type) for at in (0, LANES)
            )
        firsts.append(first)
        seconds.append(second)
    return _join(builder, firsts), _join(builder, seconds)


@_primitive(_joined)
def load_parts(builder: Any, pointer: _Operand, starts: _Operand, shift: _Operand) -> Any:
    """A part from each of `starts`, in fp32."""
    return _join(builder, [_read(builder, pointer, index, LANES, None) for index in _each(builder, starts, shift)])


@_primitive(_joined)
def load_repeated(builder: Any, pointer: _Operand, starts: _Operand, shift: _Operand) -> Any:
    """A part for each of `starts`, filled with the one fp32 value there."""
    values = [builder.load(builder.gep(pointer.value, [index])) for index in _each(builder, starts, shift)]
    return _join(builder, [_repeat(builder, value, LANES) for value in values])


@_primitive(types.none)
def store(builder: Any, pointer: _Operand, index: _Operand, vector: _Operand, count: Any = None) -> None:
    raw, target = _narrowed(builder, vector.value, pointer.type), builder.gep(pointer.value, [index.value])
    is_short = cgutils.false_bit if count is None else builder.icmp_signed("<", count.value, _I64(raw.type.count))
    with builder.if_else(is_short, likely=False) as (short, whole):
        with short:
            if count is not None:
                spare = cgutils.alloca_once_value(builder, raw)
                cgutils.raw_memcpy(builder, target, spare, count.value, pointer.type.dtype.bitwidth // 8)
        with whole:
            builder.store(raw, builder.bitcast(target, raw.type.as_pointer()), align=1)


@_primitive(types.none)
def store_parts(builder: Any, pointer: _Operand, starts: _Operand, shift: _Operand, vector: _Operand) -> None:
    """An equal share of the vector goes to each of `starts`, in fp32."""
    length = vector.type.length // len(starts.type)
    for number, index in enumerate(_each(builder, starts, shift)):
        part = _pick(builder, vector.value, range(number * length, (number + 1) * length))
        builder.store(part, builder.bitcast(builder.gep(pointer.value, [index]), part.type.as_pointer()), align=1)


@_primitive(types.none)
def call_parallel_for(builder: Any, address: _Operand, *args: _Operand) -> None:
    function = builder.inttoptr(address.value, ir.FunctionType(_I32, [_I64] * len(args)).as_pointer())
    builder.call(function, [arg.value for arg in args])


@_primitive(types.none)
def prefetch(builder: Any, pointer: _Operand, starts: _Operand, shift: _Operand) -> None:
    """Any address will do, even one that cannot be read."""
    for index in _each(builder, starts, shift):
        target = builder.bitcast(builder.gep(pointer.value, [index]), cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), target, _I32(0), _I32(3), _I32(1))


@_primitive(lambda *starts: Vector(LANES * len(starts[0]) * (len(starts[1]) if starts[1:] else 1)))
def zeros_for(builder: Any, rows: _Operand, columns: Any = None) -> Any:
    """A part for each of a tuple's items, or for each pair of two tuples' items."""
    return ir.VectorType(_F32, LANES * len(rows.type) * (len(columns.type) if columns else 1))(None)


@_primitive(Vector(LANES))
def full(builder: Any, value: _Operand) -> Any:
    return _repeat(builder, value.value, LANES)


@_primitive(lambda rows, columns, total: total)
def add_outer(builder: Any, rows: _Operand, columns: _Operand, total: _Operand) -> Any:
    """`total`, plus each part of `rows` times each part of `columns`."""
    lanes, width = range(total.type.length), columns.type.length
    left = _pick(builder, rows.value, [lane // width * LANES + lane % LANES for lane in lanes])
    return _multiply_add(builder, left, _pick(builder, columns.value, [lane % width for lane in lanes]), total.value)


@_primitive(lambda vector: Vector(vector.length // LANES))
def part_sums(builder: Any, vector: _Operand) -> Any:
    value = vector.value
    for _ in range(LANES.bit_length() - 1):
        value = builder.fadd(*(_pick(builder, value, range(first, value.type.count, 2)) for first in (0, 1)))
    return value


@_primitive(types.float32)
def lane(builder: Any, vector: _Operand, index: _Operand) -> Any:
    return builder.extract_element(vector.value, index.value)


@_primitive(types.float32)
def largest(builder: Any, vector: _Operand) -> Any:
    """NaN is passed over."""
    return _call(builder, f"llvm.vector.reduce.fmax.v{vector.type.length}f32", _F32, vector.value)


@_primitive(_first_vector)
def multiply_add(builder: Any, *terms: _Operand) -> Any:
    return _multiply_add(builder, *_vectors(builder, *terms))


@_primitive(_first_vector)
def where_less(builder: Any, *operands: _Operand) -> Any:
    """`where_less(a, b, then, otherwise)`. NaN is not less."""
    a, b, then, otherwise = _vectors(builder, *operands)
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@_primitive(_first_vector)
def as_exponent(builder: Any, vector: _Operand) -> Any:
    """The floats whose exponent fields are the last nine bits of these."""
    bits = builder.bitcast(vector.value, _like(vector.value, _I32))
    return builder.bitcast(builder.shl(bits, _constant(bits, 23)), vector.value.type)


def _define_operator(instruction: str, *names: Any) -> None:
    for name in names:
        _primitive(_first_vector, name)(lambda builder, *pair: getattr(builder, instruction)(*_vectors(builder, *pair)))


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub, operator.isub)
_define_operator("fmul", operator.mul, operator.imul)
_define_operator("fdiv", operator.truediv)
