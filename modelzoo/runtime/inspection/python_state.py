"""What the user's code in a model can reach from Python, noted so that it can be compared or put back."""

import dis
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from modelzoo.layers.dispatch.stock import is_patched, names_used_by, settings_of
from modelzoo.runtime.inspection.places import (
    ABSENT,
    SCALARS,
    Place,
    Values,
    address_of,
    contents_of,
    in_array,
    in_class,
    in_collection,
    in_generator,
    in_namespace,
    state_of_generator,
)

#: Their functions depend on their arguments alone, or on random generators that are watched. Objects of the first
#: hold users' settings, and those of the others only their own business.
_CONTAINERS = frozenset({"argparse", "collections", "functools", "peft", "transformers", "types"})
_STATELESS = _CONTAINERS | {
    "modelzoo", "torch", "triton", "numba", "numpy", "einops", "abc", "_abc", "builtins", "contextlib", "copy",
    "dataclasses", "enum", "logging", "math", "operator", "_operator", "random", "re", "typing", "warnings",
}  # fmt: skip
_REACH_OUTSIDE = frozenset({"open", "input", "eval", "exec", "globals", "__import__"})
#: A graph would skip these, or freeze what they return.
_EFFECTS = frozenset({"print", "breakpoint", "item", "tolist", "save", "load"})
_PACKAGES_WITH_EFFECTS = ("logging.", "warnings.", "_warnings.", "random.", "numpy.random.")
_MEMORY = frozenset({"numpy", "numba", "triton", "data_ptr", "untyped_storage", "storage", "__array__", "__dlpack__"})
_SETS_ATTRIBUTES = frozenset({"setattr", "delattr", "__setattr__", "vars", "__dict__", "locals"})
_NAMES_ANYTHING = frozenset({"getattr", "vars", "__dict__", "attrgetter", "methodcaller"})
_PLAIN_OBJECTS = (dict, list, set, frozenset, tuple, slice, range, torch.dtype, torch.device)
_NEVER_RUN = ("__init__", "__repr__", "__annotat", "__dict__", "__weakref__", "__slotnames__")
_MAX_OBJECTS = 200_000


class PythonState(Values):
    """The attributes of `modules`, and all that their code names: globals, enclosing variables, helpers and theirs."""

    def __init__(self, modules: Iterable[Any], stock: Iterable[nn.Module], max_objects: int = _MAX_OBJECTS) -> None:
        walk = _Walk(modules, stock, max_objects)
        super().__init__(walk.places)
        self.tensors = walk.tensors
        #: The code's own random generators, which are not among the values.
        self.generators = walk.generators
        #: Whether the code may read something that is not noted here, such as a file, the clock or the environment.
        self.is_opaque = walk.is_opaque
        #: Every module that it can reach. What a stock one holds is left to a `Snapshot`.
        self.modules = walk.modules
        #: Something that it names, and that only Python can do at each step.
        self.effect = walk.effect or next(iter(sorted(_EFFECTS & walk.names)), None)
        #: If it does so on the batch or the rotation, then on copies within a piece of a graph.
        self.sets_attributes = not _SETS_ATTRIBUTES.isdisjoint(walk.names)
        #: Such as an engine or a hook's handle, whose contents are not followed.
        self.holds_library_objects = walk.holds_library_objects
        #: Whether it may work on a tensor's memory without PyTorch.
        self.reads_memory = walk.reads_memory or not _MEMORY.isdisjoint(walk.names)


def random_state(code: PythonState, device: torch.device | None = None) -> Values:
    """That of the code's generators, the process's and `device`'s."""
    pairs: list[tuple[Any, Any]] = [
        (random.getstate, random.setstate),
        (np.random.get_state, np.random.set_state),
        (torch.get_rng_state, torch.set_rng_state),
    ]
    if device is not None and device.type != "cpu":
        module = torch.get_device_module(device)
        pairs.append((partial(module.get_rng_state, device), lambda state: module.set_rng_state(state, device)))
    return Values([*code.generators, *(in_generator(*pair) for pair in pairs)])


class _Walk:
    def __init__(self, modules: Iterable[Any], stock: Iterable[nn.Module], max_objects: int) -> None:
        self.places: list[Place] = []
        self.generators: list[Place] = []
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.is_opaque = self.reads_memory = self.holds_library_objects = False
        self.effect: str | None = None
        self._stock = set(map(id, stock))
        self._queue: deque[Any] = deque(module for module in modules if id(module) not in self._stock)
        self._own_packages = {_package(cls.__module__) for module in self._queue for cls in type(module).__mro__}
        #: All that the code names. Of a Python module, and of a layer or its class, only those members are followed.
        self.names: set[str] = set()
        self._python_modules: list[ModuleType] = []
        self._members: list[tuple[str, Any]] = []
        self._library_names = {"cos_sin"}
        seen: dict[int, Any] = {}
        while self._queue:
            while self._queue and len(seen) < max_objects:
                if not isinstance(value := self._queue.popleft(), SCALARS) and id(value) not in seen:
                    seen[id(value)] = value
                    self._visit(value)
            if self._queue:
                self.is_opaque = True
                return
            self._queue += (
                value for value in self._named() if not isinstance(value, SCALARS) and id(value) not in seen
            )

    def _named(self) -> Iterator[Any]:
        for value in (vars(module).get(name) for module in self._python_modules for name in self.names):
            yield from (value, _constructor_of(value))
        names, names_anything = self.names | self._library_names, not _NAMES_ANYTHING.isdisjoint(self.names)
        for name, member in self._members:
            if names_anything or name in names or name.startswith(("__", "forward_", "decline_")):
                yield member

    def _follow_members(self, cls: type, members: Iterable[tuple[str, Any]]) -> None:
        """Of a layer's, only those that the library or the user's code names. Another library's code may use any."""
        packages = {_package(base.__module__) for base in cls.__mro__} - {"modelzoo", "torch", "builtins"}
        if issubclass(cls, nn.Module) and packages.isdisjoint(_STATELESS):
            self._library_names |= names_used_by(cls)
            self._members += members
        else:
            self._queue += (member for _, member in members)

    def _visit(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self.tensors.append(value)
            self.places.append(Place(partial(address_of, value), lambda _: None))
        elif isinstance(value, ModuleType):
            if self._is_followed(value.__name__):
                self._python_modules.append(value)
                self.places.append(in_namespace(vars(value)))
            elif value is np:  # For `np.random`.
                self._members.append(("random", np.random))
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            self._queue += (value.__func__, value.__self__)
        elif isinstance(value, BuiltinFunctionType):
            self._queue.append(value.__self__)  # Its module, or its object.
            self.effect = "print" if value is print else self.effect
            self.reads_memory |= _package(value.__module__ or "builtins") not in _STATELESS
        elif isinstance(value, CellType):
            self._watch(Place(partial(contents_of, value), lambda held: setattr(value, "cell_contents", held[0])))
        elif (generator := state_of_generator(value)) is not None:
            self.generators.append(generator)
            self.effect = self.effect if isinstance(value, torch.Generator) else "random numbers from the host"
        elif isinstance(value, np.ndarray):
            self.is_opaque, self.reads_memory = self.is_opaque or value.dtype.hasobject, True
            self.places.append(in_array(value))
        elif id(value) not in self._stock:
            self._visit_object(value)
        if isinstance(value, nn.Module):
            self.modules.append(value)

    def _visit_class(self, cls: type) -> None:
        if self._is_followed(cls.__module__) or (issubclass(cls, nn.Module) and is_patched(cls)):
            self.places.append(in_class(cls))
            self._follow_members(cls, [member for member in vars(cls).items() if not member[0].startswith(_NEVER_RUN)])
        self._queue += cls.__bases__

    def _visit_function(self, function: FunctionType) -> None:
        if (compiled := vars(function).get("_torchdynamo_orig_callable")) is not None:
            self.reads_memory = True
            return self._queue.append(compiled)
        self._queue += function.__closure__ or ()  # A decorator keeps what it wraps there.
        if self._is_followed(function.__globals__.get("__name__") or ""):
            variables, attributes, imports = _names_in(function.__code__)
            self.names.update(attributes)
            self.is_opaque |= any(name in _REACH_OUTSIDE and name not in function.__globals__ for name in variables)
            self.is_opaque |= any(name not in sys.modules for name in imports)
            self._queue += (*map(sys.modules.get, imports), function.__defaults__, function.__kwdefaults__)
            self._watch(in_namespace(function.__globals__, variables))
            self._watch(in_namespace(vars(function)))
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            enclosed = (contents_of(cell)[0] for name, cell in cells if name != "__class__")
            named = (*map(function.__globals__.get, variables), *enclosed)
            self._queue += (_constructor_of(each) for each in named)

    def _visit_object(self, value: Any) -> None:
        cls = type(value)
        self._queue.append(cls)
        if isinstance(value, dict):
            self._watch(in_namespace(value))
        elif isinstance(value, list | set | deque):
            self._watch(in_collection(value))
        elif isinstance(value, tuple | frozenset):
            self._queue += value
        elif isinstance(value, partial):
            self._queue += (value.func, value.args, value.keywords)
        elif isinstance(value, property | staticmethod | classmethod):
            self._queue += (getattr(value, name, None) for name in ("fget", "__func__"))
        elif hasattr(cls, "__next__") or isinstance(value, bytearray | memoryview):
            self.is_opaque = True
        elif cls.__name__ == "cython_function_or_method":
            self._is_followed(value.__module__)

        if isinstance(value, nn.Module):
            self.places.append(in_namespace(vars(value)))
            self._follow_members(cls, settings_of(value).items())
            self._queue += (value._parameters, value._buffers, *value._modules.values())
        elif (is_followed := self._is_followed(cls.__module__)) or _package(cls.__module__) in _CONTAINERS:
            if isinstance(attributes := getattr(value, "__dict__", None), dict):
                self._watch(in_namespace(attributes))
            has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
            self.is_opaque |= is_followed and (has_slots or (attributes is None and not isinstance(value, tuple)))
        elif not isinstance(value, _PLAIN_OBJECTS) and value is not ABSENT:
            self.holds_library_objects = True

    def _watch(self, place: Place) -> None:
        self.places.append(place)
        self._queue += place.read()

    def _is_followed(self, module_name: str) -> bool:
        """Whether this is the user's own Python module. Other libraries' state is not ours to put back."""
        if f"{module_name}.".startswith(_PACKAGES_WITH_EFFECTS):
            self.effect = module_name.strip("_")
        self.reads_memory |= (package := _package(module_name)) in _MEMORY
        if package in _STATELESS:
            return False
        is_installed = "-packages" in str(getattr(sys.modules.get(package), "__file__", ""))
        is_library = package in sys.stdlib_module_names or (is_installed and package not in self._own_packages)
        self.is_opaque |= is_library
        return not is_library


def _constructor_of(value: Any) -> Any:
    """Only a class that the code names can be built during a step."""
    return value.__init__ if isinstance(value, type) and isinstance(value.__init__, FunctionType) else None  # type: ignore[misc]


def _package(module_name: str) -> str:
    return module_name.partition(".")[0]


@lru_cache(4096)
def _names_in(code: CodeType) -> tuple[tuple[str, ...], ...]:
    """The global variables that it names, all its names, and the modules that it imports."""
    instructions = list(dis.get_instructions(code))
    variables = [each.argval for each in instructions if each.opname.endswith("_GLOBAL")]
    imports = [each.argval for each in instructions if each.opname == "IMPORT_NAME"]
    texts = [constant for constant in code.co_consts if isinstance(constant, str)]  # For `getattr`.
    texts += ["setattr" for each in instructions if each.opname in ("STORE_ATTR", "DELETE_ATTR")]
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    kinds = zip((variables, [*code.co_names, *texts], imports), *inner, strict=True)
    return tuple(tuple({name for names in kind for name in names}) for kind in kinds)
