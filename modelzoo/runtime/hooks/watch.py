"""Watching the hooks while a step calls them. The probe may not, so each edit is judged by what it really does."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils._python_dispatch import _disable_current_modes

from modelzoo.layers import RaggedBatch
from modelzoo.layers.attention.staged import TokenScores, TokenSoftmax, TokenValues
from modelzoo.layers.dispatch.stock import names_in
from modelzoo.layers.fusion.step import running
from modelzoo.models import CausalLMOutput
from modelzoo.runtime import protocol
from modelzoo.runtime.hooks.reach import are_tensors, used_arguments
from modelzoo.runtime.hooks.rows import Finding, Habit, examine
from modelzoo.runtime.hooks.trace import Trace, tensors_in
from modelzoo.runtime.inspection.model_info import ModelInfo

#: Their rows are heads, not tokens.
_STAGES = (TokenScores, TokenSoftmax, TokenValues)
_MAX_FINDINGS = 1024


@dataclass(frozen=True, eq=False)
class _Watched:
    """Stands in a hook's place for the length of a step."""

    watch: "weakref.ref[HookWatch]"
    hook: Callable[..., Any]
    key: int
    is_after: bool

    def __call__(self, module: nn.Module, *seen: Any) -> Any:
        return self.hook(module, *seen) if (watch := self.watch()) is None else watch.call(self, module, seen)


class HookWatch:
    """For one state of a model. It raises where a hook's edit would be another under the model's own forward."""

    def __init__(self, model: nn.Module, info: ModelInfo, heed: Callable[[Callable[[], bool]], None]) -> None:
        """Before each hook, `heed` may ask whether that has no way to the model. The answer is costly."""
        self._info, self._names, self._heed = info, info.names, heed
        self._used: dict[_Watched, list[int] | None] = {}
        self._num_logits = protocol.num_logits_of(model)
        self._before = [torch_module._global_forward_pre_hooks, *(each._forward_pre_hooks for each in self._names)]
        self._after = [torch_module._global_forward_hooks, *(each._forward_hooks for each in self._names)]
        self._first: Callable[[], None] | None = None
        self._watched: dict[int, _Watched] = {}
        self._findings: dict[Hashable, Finding] = {}
        self._batch: Any = None
        #: Whether a hook has read this step's ids or positions, and so may have told later ones which rows to pick.
        self._knows_rows = False
        #: The thread whose step is running, unless it is within a hook.
        self._thread: int | None = None

    def start_call(self) -> None:
        self._findings = {key: found for key, found in self._findings.items() if found.lasts}
        self.after_caller()

    def after_caller(self) -> None:
        """The caller may have handed a hook anything."""
        self._used.clear()

    @contextmanager
    def during(self, batch: RaggedBatch, before_hooks: Callable[[], None] | None) -> Iterator[None]:
        tables = [
            (table, tables is self._after) for tables in (self._before, self._after) for table in filter(None, tables)
        ]
        try:
            self._batch, self._thread, self._knows_rows, self._first = batch, threading.get_ident(), False, before_hooks
            for table, is_after in tables:
                for key, hook in list(table.items()):
                    table[key] = self._stand_in(hook, key, is_after)
            yield
        finally:
            self._thread = self._first = self._batch = None
            for table, _ in tables:
                table.update({key: _own(hook) for key, hook in table.items()})

    def call(self, watched: _Watched, module: nn.Module, seen: tuple[Any, ...]) -> Any:
        if self._thread != threading.get_ident() or module not in self._names:
            return watched.hook(module, *seen)
        first, self._first = self._first, None
        if first is not None:
            first()
        self._heed(lambda: self._is_contained(watched, (module, *seen)))
        shown = seen
        if type(output := seen[-1]) is CausalLMOutput:
            # In scoring, logits would be computed within the trace, and be no input of it.
            shown = (*seen[:-1], output.logits if "logits" in names_in(watched.hook) else output._logits)
        reads, trace, self._thread = self._batch.host_reads, Trace(), None
        fusion: Any = running.fusion or SimpleNamespace(pieces=None)
        pieces, fusion.pieces = fusion.pieces, None  # A replay would leave a gap in the trace.
        try:
            with trace:
                result = watched.hook(module, *seen)
        except (IndexError, RuntimeError, TypeError) as error:
            shapes = ", ".join(str(list(each.shape)) for each in tensors_in(shown))
            error.add_note(f"Under the engine, hooks see [tokens, hidden]. This one was given {shapes}.")
            raise
        finally:
            self._thread, fusion.pieces = threading.get_ident(), pieces
        if reads != self._batch.host_reads or not trace.is_plain_arithmetic():
            with torch._C.DisableTorchFunction():
                if reads != self._batch.host_reads or trace.reads(self._batch.positions):
                    self._knows_rows = True
                elif not isinstance(module, _STAGES):
                    passed_on = result if result is not None else output if watched.is_after else seen
                    self._check(watched.key, module, trace, shown, passed_on)
        return result

    def _is_contained(self, watched: _Watched, arguments: tuple[Any, ...]) -> bool:
        if watched not in self._used:
            self._used[watched] = used_arguments(watched.hook, self._info)
        used = self._used[watched]
        return used is not None and all(are_tensors(arguments[index]) for index in used if index < len(arguments))

    def _stand_in(self, hook: Any, key: int, is_after: bool) -> _Watched:
        """The same one at every step, or fusion would see a change."""
        if (known := self._watched.get(key)) is None or known.hook is not _own(hook):
            known = self._watched[key] = _Watched(weakref.ref(self), _own(hook), key, is_after)
        return known

    def _check(self, hook_id: int, module: nn.Module, trace: Trace, shown: Any, passed: Any) -> None:
        key = hook_id, module, *(operation.signature for operation in trace.operations)
        found = self._findings.get(key, Finding())
        if found.habit is None and found.rows < min(self._batch.num_tokens, 2):  # A lone row may have shown too little.
            if len(self._findings) > _MAX_FINDINGS:
                self._findings.clear()
            found = self._findings[key] = self._examine(trace, list(tensors_in(shown)), list(tensors_in(passed)))
        if found.habit is not None and not self._is_harmless(found):
            raise ValueError(f"A hook on {self._names[module] or 'the model'} {found.habit.value}.")

    def _is_harmless(self, found: Finding) -> bool:
        """Alone, a prompt has the rows of the model's own forward, and an answer those of transformers' `generate`."""
        picks, (span, *others) = found.habit is Habit.PICKS_ROWS, self._batch.sequences
        if picks and self._knows_rows:
            return True
        if others or found.habit is Habit.COUNTS_FROM_FRONT:
            return False
        if self._batch.all_logits:  # Scoring leaves out the last token.
            return span.cached_length == 0 and found.is_causal
        return span.cached_length == 0 or (picks and span.cached_length >= span.prompt_length)

    def _examine(self, trace: Trace, shown: list[Tensor], passed: list[Tensor]) -> Finding:
        """The head gets only the rows that are wanted."""
        logits = [len(each) for each in passed if each.shape[1:] == (self._num_logits,)]
        for rows in (*logits, self._batch.num_tokens, self._batch.num_sequences):
            inputs, outputs = ([each for each in found if each.shape[:1] == (rows,)] for found in (shown, passed))
            if inputs and outputs:
                with _disable_current_modes():
                    return examine(trace, inputs, outputs, is_logits=bool(logits))
        return Finding()


def _own(hook: Any) -> Any:
    """Ctrl-C may have left a stand-in behind."""
    return hook.hook if isinstance(hook, _Watched) else hook
