"""The instructions that convert vectors between fp32 and the 16-bit floats, on any processor."""

from typing import Any

from llvmlite import ir
from numba.core import types

from modelzoo.platforms.cpu.vectors import F32, FEATURES, I16, I32, constant, type_like

_CONVERTS_HALVES = "+f16c" in FEATURES or "+neon" in FEATURES

# Numba has no 16-bit floats, so the sign of the integer tells the two kinds apart.
BFLOAT16, FLOAT16, FLOAT32 = (types.CPointer(element) for element in (types.uint16, types.int16, types.float32))


def widened(builder: Any, raw: Any, pointer: Any) -> Any:
    if pointer == FLOAT32:
        return raw
    floats, bits = type_like(raw, F32), builder.zext(raw, type_like(raw, I32))
    if pointer == BFLOAT16:
        return builder.bitcast(builder.shl(bits, constant(bits, 16)), floats)
    if _CONVERTS_HALVES:
        return builder.fpext(builder.bitcast(raw, type_like(raw, ir.HalfType())), floats)
    moved = builder.shl(builder.and_(bits, constant(bits, 0x7FFF)), constant(bits, 13))
    scaled = builder.bitcast(moved, floats)
    scaled = builder.bitcast(builder.fmul(scaled, constant(scaled, 2.0**112)), bits.type)
    is_finite = builder.icmp_unsigned("<", moved, constant(bits, 0x7C00 << 13))
    magnitude = builder.select(is_finite, scaled, builder.or_(moved, constant(bits, 0x7F800000)))
    sign = builder.shl(builder.and_(bits, constant(bits, 0x8000)), constant(bits, 16))
    return builder.bitcast(builder.or_(magnitude, sign), floats)


def narrowed(builder: Any, vector: Any, pointer: Any) -> Any:
    """Rounded to the nearest, with ties to even."""
    if pointer == FLOAT32:
        return vector
    if pointer == FLOAT16 and _CONVERTS_HALVES:
        return builder.bitcast(builder.fptrunc(vector, type_like(vector, ir.HalfType())), type_like(vector, I16))
    bits = builder.bitcast(vector, type_like(vector, I32))

    def all_of(value: int) -> Any:
        return constant(bits, value)

    def rounded(bits: Any, dropped: int) -> Any:
        is_odd = builder.and_(builder.lshr(bits, all_of(dropped)), all_of(1))
        return builder.lshr(builder.add(builder.add(bits, all_of((1 << dropped - 1) - 1)), is_odd), all_of(dropped))

    if pointer == BFLOAT16:
        result = rounded(bits, 16)
    else:
        magnitude = builder.and_(bits, all_of(0x7FFFFFFF))
        # Adding a half leaves a subnormal's digits, already rounded, at the end of the mantissa.
        shifted = builder.fadd(builder.bitcast(magnitude, vector.type), constant(vector, 0.5))
        result = builder.sub(builder.bitcast(shifted, bits.type), all_of(0x3F000000))
        normal = rounded(builder.sub(magnitude, all_of(112 << 23)), 13)
        for lowest, value in ((113 << 23, normal), (143 << 23, all_of(0x7C00))):
            result = builder.select(builder.icmp_unsigned(">=", magnitude, all_of(lowest)), value, result)
        result = builder.or_(result, builder.and_(builder.lshr(bits, all_of(16)), all_of(0x8000)))
    result = builder.select(builder.fcmp_unordered("uno", vector, vector), all_of(0x7FFF), result)
    return builder.trunc(result, type_like(vector, I16))
