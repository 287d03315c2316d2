"""The tensor operations of one call of a hook, which can be repeated on other values without calling it again."""

from collections.abc import Callable, Hashable, Iterator
from types import EllipsisType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from modelzoo.models import CausalLMOutput
from modelzoo.platforms.overrides import dispatching

#: A trace keeps its tensors alive, and a hook may run a whole model.
_MAX_OPERATIONS = 256
#: Most edits use nothing else.
_ELEMENTWISE = (
    "add",
    "add_",
    "sub",
    "sub_",
    "mul",
    "mul_",
    "div",
    "neg",
    "clamp",
    "clone",
    "detach",
    "float",
    "to",
    "cpu",
)
_ARITHMETIC = frozenset(getattr(Tensor, name) for name in _ELEMENTWISE)
_TAKE_PROBABILITIES = ("multinomial", "bernoulli", "poisson", "binary_cross_entropy")


class Operation(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def signature(self) -> Hashable:
        """A strength of zero hides what an edit does. Other numbers may change at every step."""
        return getattr(self.function, "__code__", self.function), *(
            value == 0 for value in (*self.args, *self.kwargs.values()) if type(value) in (int, float)
        )

    @property
    def name(self) -> str:
        """For a property too."""
        name = getattr(self.function, "__name__", "")
        return getattr(self.function.__self__, "__name__", "") if name == "__get__" else name  # type: ignore[attr-defined]

    def operands(self) -> list[Tensor]:
        return list(tensors_in((self.args, self.kwargs)))

    def may_assert(self) -> bool:
        """A bad index or probability raises on the host, but on an accelerator it ruins the process."""
        if self.name in ("__getitem__", "__setitem__"):
            return not all(isinstance(each, int | slice | EllipsisType | None) for each in _items(self.args[1]))
        has_indices = any(each.dtype in (torch.int32, torch.int64) for each in self.operands())
        return has_indices or self.name.startswith(_TAKE_PROBABILITIES)

    def written(self) -> list[Tensor]:
        """An operation that works in place returns its operand."""
        result = self.args[0] if self.name in ("__setitem__", "__set__") else self.result
        return [operand for operand in self.operands() if operand is result]


class Trace(TorchFunctionMode):
    only_watches = True

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.is_whole = True

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **(kwargs or {}))
        function = dispatching(function)
        result = function(*args, **(kwargs or {}))
        self.is_whole = len(self.operations) < _MAX_OPERATIONS
        if self.is_whole:
            self.operations.append(Operation(function, args, kwargs or {}, result))
        return result

    def is_plain_arithmetic(self) -> bool:
        """The usual case, told quickly: no operation can tell rows apart, and none reads the batch's integers."""
        return all(
            function in _ARITHMETIC and all(type(arg) is not Tensor or arg.is_floating_point() for arg in args)
            for function, args, _, _ in self.operations
        )

    def reads(self, tensor: Tensor) -> bool:
        """Or any other view of its memory."""
        return storage_of(tensor) in (
            storage_of(each) for operation in self.operations for each in operation.operands()
        )


class Program:
    """Those operations of a trace that the `outputs` depend on, as a function of the `inputs`."""

    def __init__(self, trace: Trace, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.operations: list[Operation] = []
        needed, storages = set(map(id, outputs)), set(map(storage_of, outputs))
        for operation in reversed(trace.operations):
            makes = not needed.isdisjoint(map(id, tensors_in(operation.result)))
            if makes or not storages.isdisjoint(map(storage_of, operation.written())):
                needed.update(map(id, operation.operands()))
                storages.update(map(storage_of, operation.operands()))
                self.operations.insert(0, operation)
        self.is_elementwise = all(operation.function in _ARITHMETIC for operation in self.operations)
        #: What else it reads, such as a steering vector.
        self.constants: list[Tensor] = []
        made = set(map(id, inputs))
        for operation in self.operations:
            self.constants += (each for each in operation.operands() if id(each) not in made)
            made.update(map(id, tensors_in(operation.result)))

    def __call__(self, inputs: list[Tensor], seed: int = 0) -> list[Tensor]:
        """It works on copies, and leaves every random generator as it was."""
        pairs = zip((*self.inputs, *self.constants), (*inputs, *self.constants), strict=True)
        values = {id(old): new.clone() for old, new in pairs}

        def swap(leaf: Any) -> Any:
            if isinstance(leaf, torch.Generator):
                return torch.Generator(leaf.device).manual_seed(seed)
            return values.get(id(leaf), leaf)

        device = inputs[0].device
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            torch.default_generator.manual_seed(seed)
            if device.type != "cpu":
                torch.get_device_module(device).default_generators[device.index].manual_seed(seed)
            for operation in self.operations:
                args, kwargs = tree_map(swap, (operation.args, operation.kwargs))
                if device.type != "cpu" and operation.may_assert():
                    on_host = tree_map(_on_host, (args, kwargs))
                    operation.function(*on_host[0], **on_host[1])
                result = operation.function(*args, **kwargs)
                if "empty" in operation.name:
                    result.zero_()
                values.update(zip(map(id, tensors_in(operation.result)), tensors_in(result), strict=True))
        return list(map(swap, self.outputs))


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
    elif isinstance(value, CausalLMOutput):
        yield from tensors_in(value._logits)


def storage_of(tensor: Tensor) -> int:
    """The same for all views of a tensor."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


def _items(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _on_host(leaf: Any) -> Any:
    if isinstance(leaf, torch.Generator | torch.device):
        return torch.Generator() if isinstance(leaf, torch.Generator) else torch.device("cpu")
    return leaf.to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf
