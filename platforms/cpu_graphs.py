"""A decode step as a list of launches, which compiled code replays with no Python between them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from modelzoo.platforms.cpu import recording
from modelzoo.platforms.cpu.memory import Pool

#: What these operators do, or what follows them, may differ from one step to the next.
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}


class Tape(TorchDispatchMode):
    """Takes note of kernels' launches and of PyTorch's operators, in order, while they run."""

    def __init__(self, memory: Pool) -> None:
        super().__init__()
        self.memory = memory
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
        elif not operator.is_view and operator is not torch.ops.aten.empty.memory_format:
            self._entries.append(partial(_refill, tree_leaves(result), call))
        return result

    def calls(self) -> list[Callable[[], object]]:
        from modelzoo.platforms.cpu.replay import Launches

        return [Launches(entry) if isinstance(entry, list) else entry for entry in self._entries]


class CpuGraphRecorder:
    def __init__(self, device: torch.device) -> None:
        self._memory = Pool()

    def record(self, step: Callable[[], Tensor], *, refuse_waits: bool) -> Callable[[], Tensor]:
        recording.tape = tape = Tape(self._memory)
        try:
            with tape:
                output = step()
        finally:
            recording.tape = None
        calls, is_done = tape.calls(), True  # Recording has run the first step.

        def replay(memory: Pool = self._memory) -> Tensor:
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


def _refill(outputs: list[Tensor], call: Callable[[], Any]) -> None:
    results = call()
    for output, result in zip(outputs, (results,) if isinstance(results, Tensor) else results, strict=True):
        output.copy_(result)
