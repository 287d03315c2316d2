"""A decode step as a list of launches, which compiled code replays with no Python between them."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from modelzoo.platforms.cpu import recording
from modelzoo.platforms.cpu.memory import Pool
from modelzoo.platforms.launching.tracing import uncompiled
from modelzoo.platforms.overrides import dispatching

#: What these operators do, or what follows them, may differ from one step to the next.
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
_HOST_READS = {"__float__", "__int__", "__index__", "__repr__", "__array__", "__dlpack__", "tolist", "apply_", "map_"}
_TAKE_NUMBERS = {"tensor", "as_tensor", "asarray", "new_tensor", "__getitem__", "__setitem__"}
_SIMPLE = {torch.Tag.pointwise, torch.Tag.reduction}
_PLAIN = (Tensor, torch.nn.Parameter)


class Tape(TorchDispatchMode):
    """Takes note of kernels' launches and of PyTorch's operators, in order, while they run."""

    def __init__(self, memory: Pool) -> None:
        super().__init__()
        self.memory = memory
        self.kept: list[Tensor] = []
        self._entries: list[Any] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it means importing it, which takes most of a second.

    def add_launch(self, *launch: Any) -> None:
        if not self._entries or not isinstance(self._entries[-1], list):
            self._entries.append([])
        self._entries[-1].append(launch)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _UNREPEATABLE.intersection(operator.tags):
            raise RuntimeError(f"it reads a tensor's values on the host, through {operator}")
        call = partial(operator, *args, **(kwargs or {}))
        result = call()
        if operator.namespace == "c10d":
            self._entries.append(lambda: _await(call()))
        elif operator._schema.is_mutable:
            self._entries.append(call)
        elif operator is torch.ops.aten.lift_fresh.default:  # A constant, which the step may go on to change.
            self._entries.append(partial(result.copy_, result.clone()))
        elif operator is torch.ops.aten.empty.memory_format:
            self.kept.append(result)  # A launch holds only its address.
        elif not operator.is_view:
            self._entries.append(_in_place(operator, call, result) or partial(_refill, tree_leaves(result), call))
        return result

    def calls(self) -> list[Callable[[], object]]:
        from modelzoo.platforms.cpu.replay import Launches

        return [Launches(entry) if isinstance(entry, list) else entry for entry in self._entries]


class _NoHostReads(TorchFunctionMode):
    """Refuses the reads that pass no operator, and so would pass the tape by."""

    only_watches = True

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, values = getattr(function, "__name__", ""), (*args, *(kwargs or {}).values())
        if name in ("__getitem__", "__setitem__") and isinstance(args[1], tuple):
            values = (*args[1], *args[2:])
        lists = [value for value in values if name in _TAKE_NUMBERS and isinstance(value, list | tuple)]
        if name in _HOST_READS or any(isinstance(leaf, Tensor) for leaf in tree_leaves(lists)):
            raise RuntimeError(f"it reads a tensor's values on the host, through {name}")
        return dispatching(function)(*args, **kwargs or {})


class CpuGraphRecorder:
    def __init__(self, device: torch.device) -> None:
        self._memory = Pool()

    def record(self, step: Callable[[], Tensor], *, refuse_waits: bool) -> Callable[[], Tensor]:
        recording.tape = tape = Tape(self._memory)
        try:
            # The tape would miss compiled kernels.
            with uncompiled(), _NoHostReads() if refuse_waits else nullcontext(), tape:
                output = step()
        finally:
            recording.tape = None
        calls, is_done = tape.calls(), True  # Recording has run the first step.

        def replay(memory: object = (self._memory, tape.kept)) -> Tensor:
            nonlocal is_done
            for call in () if is_done else calls:
                call()
            is_done = False
            return output

        return replay


def _await(results: tuple[Any, ...]) -> None:
    """A collective returns its handle last."""
    from modelzoo.platforms.collectives import naming_failures

    with naming_failures():
        results[-1].wait()


def _in_place(operator: Any, call: "partial[Any]", result: Any) -> Callable[[], object] | None:
    """A call that writes `result` directly, which takes a third of the time, if the operator is a simple one."""
    name, tags = operator.overloadpacket.__name__, set(operator.tags)
    if operator.namespace != "aten" or any(isinstance(arg, Tensor) and type(arg) not in _PLAIN for arg in call.args):
        return None
    if name in ("_to_copy", "clone") and result.layout is call.args[0].layout is torch.strided:
        return partial(result.copy_, call.args[0])
    if tags.isdisjoint(_SIMPLE) or torch.Tag.nondeterministic_seeded in tags or not isinstance(result, Tensor):
        return None
    expected = result.clone()
    with suppress(AttributeError, RuntimeError, TypeError):
        direct = partial(getattr(torch._C._VariableFunctions, name), *call.args, **call.keywords, out=result)
        if direct() is result and torch.equal(result, expected):  # A few accept `out` and ignore it.
            return direct
    result.copy_(expected)
    return None


def _refill(outputs: list[Tensor], call: Callable[[], Any]) -> None:
    results = call()
    for output, result in zip(outputs, (results,) if isinstance(results, Tensor) else results, strict=True):
        output.copy_(result)
