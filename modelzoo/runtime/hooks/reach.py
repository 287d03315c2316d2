"""Hooks that have no way to the model. After one of those, pieces need not check their modules again."""

import dis
import inspect
from types import FunctionType
from typing import Any

from torch import Tensor

from modelzoo.runtime.inspection.model_info import ModelInfo
from modelzoo.runtime.inspection.python_state import PythonState

#: A hook that records may hold ever more, and this is asked in every call.
_MAX_OBJECTS = 300


def used_arguments(hook: Any, info: ModelInfo) -> list[int] | None:
    """The places of the arguments that it uses, if it could reach the model only through those."""
    if type(hook) is not FunctionType or (code := hook.__code__).co_flags & (
        inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
    ):
        return None
    state = PythonState([hook], info.modules, _MAX_OBJECTS)
    if state.is_opaque or state.modules or state.sets_attributes or state.holds_library_objects:
        return None
    if not set(map(id, info.tensors)).isdisjoint(map(id, state.tensors)):
        return None
    values = (each.argval for each in dis.get_instructions(code) if each.opcode in (*dis.haslocal, *dis.hasfree))
    used = {name for value in values for name in (value if isinstance(value, tuple) else (value,))}
    return [index for index, name in enumerate(code.co_varnames[: code.co_argcount]) if name in used]


def are_tensors(value: Any) -> bool:
    return type(value) is Tensor or (type(value) is tuple and all(map(are_tensors, value)))
