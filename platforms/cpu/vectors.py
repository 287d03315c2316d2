"""A vector type for Numba, and the means to define its operations in LLVM's instructions.

The vectors are LLVM's generic ones, of fp32, which it maps onto the processor's registers. One may be several registers
long, and is then a list of `LANES`-wide parts: a tile that never leaves them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, config, types
from numba.core.codegen import get_host_cpu_features
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model

FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
LANES = 16 if "+avx512f" in FEATURES else 8 if "+avx" in FEATURES else 4
I16, I32, I64, F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


class Vector(types.Type):
    def __init__(self, length: int) -> None:
        self.length = length
        super().__init__(f"Vector({length})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(F32, vector.length))


class Operand(NamedTuple):
    type: Any
    value: Any


def primitive(result: Any, name: Any = None) -> Callable[[Callable[..., Any]], Any]:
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
            value = emit(builder, *map(Operand, called.args, args))
            if isinstance(value, tuple):
                return context.make_tuple(builder, called.return_type, value)
            return context.get_dummy_value() if value is None else value

        infer_global(name or emit, types.Function(Template))
        patterns = [(Vector, types.Any), (types.Number, Vector)] if name else [(types.VarArg(types.Any),)]
        for pattern in patterns:
            lower_builtin(name or emit, *pattern)(lower)
        return emit

    return define


def type_like(vector: Any, element: Any) -> Any:
    return ir.VectorType(element, vector.type.count)


def constant(vector: Any, value: float) -> Any:
    return ir.Constant(vector.type, [value] * vector.type.count)


def pick(builder: Any, vector: Any, lanes: Sequence[int], second: Any = None) -> Any:
    return builder.shuffle_vector(vector, second or vector, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def repeat(builder: Any, scalar: Any, length: int) -> Any:
    return pick(builder, builder.insert_element(ir.VectorType(F32, 1)(ir.Undefined), scalar, I32(0)), [0] * length)


def concatenate(builder: Any, parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    low, high = concatenate(builder, parts[: len(parts) // 2]), concatenate(builder, parts[len(parts) // 2 :])
    return pick(builder, low, range(2 * low.type.count), high)


def broadcast(builder: Any, *operands: Operand) -> list[Any]:
    """With each number repeated to the length of the first vector."""
    length = next(kind.length for kind, _ in operands if isinstance(kind, Vector))
    values = [builder.sitofp(value, F32) if kind == types.int64 else value for kind, value in operands]
    return [repeat(builder, value, length) if value.type == F32 else value for value in values]


def call_intrinsic(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)
