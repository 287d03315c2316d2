"""Graphs in pieces, for a model with hooks or impure code: its Python runs, and skips what lies between those.

The code between pieces may change anything. Once any has run that could, a piece checks its modules before each replay.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from torch import Tensor, nn

from modelzoo.layers import Attention, RaggedBatch, Rotation
from modelzoo.layers.dispatch import stock
from modelzoo.layers.dispatch.snapshot import Snapshot
from modelzoo.layers.state.shape import StepShape
from modelzoo.platforms import platform_for
from modelzoo.runtime.graphs.buffers import Buffers, Given, Unfit, has_rows
from modelzoo.runtime.graphs.recordings import Recordings
from modelzoo.runtime.inspection.model_info import ModelInfo, why_intercepted
from modelzoo.runtime.inspection.purity import why_impure
from modelzoo.runtime.inspection.python_state import PythonState

#: Modules that change more often than this within a call are left to Python.
_MAX_CHANGES = 2
#: Each graph keeps its result alive, so a larger one is moved to memory that they share.
_KEPT_BYTES = 1 << 16


#: A module whose hooks have run, or a run of blocks, and then the modules among the arguments.
_Scope = tuple[Any, ...]


@dataclass(eq=False)
class _Region:
    """All that a piece may read."""

    modules: list[nn.Module]
    snapshot: Snapshot
    python: PythonState | None
    attention: list[Attention]
    is_fit: bool
    #: Whether a try has failed: for decode steps, and for those with a prompt.
    failures: set[bool] = field(default_factory=set)
    #: With the cache's visits after each.
    graphs: dict[Hashable, list[int | None]] = field(default_factory=dict)

    def is_current(self, checks_modules: bool = True) -> bool:
        return (not checks_modules or self.snapshot.is_current()) and (self.python is None or self.python.are_current())


class Pieces:
    def __init__(self) -> None:
        self._terms: object = None
        self._is_trusting = False
        self._info: ModelInfo | None = None
        self._impure: set[nn.Module] = set()
        self._runs: dict[tuple[nn.Module, ...], list[tuple[slice, bool]]] = {}
        self._changes: Counter[_Scope] = Counter()
        self.drop()

    def drop(self) -> None:
        self._recordings = Recordings()
        self._regions: dict[_Scope, _Region] = {}
        self._buffers = Buffers()

    def follow(self, info: ModelInfo, impure: Iterable[str]) -> None:
        """Before a call's first step, and after its caller has changed something. Another hook costs no old piece."""
        self._changes.clear()
        modules = {module for module, name in info.names.items() if name in impure} if impure else set()
        if self._terms != (terms := (info.switches(), modules)):
            self.drop()
        if info is not self._info or self._terms != terms or not self._is_trusting:
            self._runs.clear()
            for scope, region in list(self._regions.items()):
                if not region.is_fit or not info.names.keys() >= set(region.modules) or not region.is_current():
                    self._forget(scope)
        self._info, self._impure, self._terms = info, modules, terms
        self._is_trusting = (
            platform_for(info.device).replays_pieces and not info.user_modules and not info.has_opted_out
        )

    def heed(self, is_contained: Callable[[], bool]) -> None:
        """Before a hook. From the first that could change a module until the next call, pieces check at every step."""
        self._is_trusting = self._is_trusting and is_contained()

    def start_step(self, batch: RaggedBatch, shape: StepShape, cache_version: int) -> RaggedBatch:
        """`batch` is padded to `shape`. Returns it as the code between pieces is to see it."""
        self._recordings.follow_cache(cache_version)
        self._shape, self._kind = shape, (shape, batch.all_logits)
        return self._buffers.start_step(batch)

    def runs_of(self, blocks: tuple[nn.Module, ...]) -> list[tuple[slice, bool]]:
        if (runs := self._runs.get(blocks)) is None:
            groups = groupby(range(len(blocks)), lambda index: self._are_quiet(blocks[index].modules()))
            indices = ((list(run), is_quiet) for is_quiet, run in groups)
            runs = self._runs[blocks] = [(slice(run[0], run[-1] + 1), is_quiet) for run, is_quiet in indices]
        return runs

    def replay(
        self,
        root: nn.Module | tuple[nn.Module, ...],
        function: Callable[..., Tensor],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> Tensor | None:
        buffers = self._buffers
        values, given = (*args, *kwargs.values()), Given({}, {})
        try:
            layout = tuple([buffers.layout_of(value, given) for value in values])
        except Unfit:
            return None
        region = self._region((root, *given.modules))
        if region is None or self._shape.is_decode in region.failures:
            return None
        cache, is_padded = buffers.batch.cache, self._shape.tokens > buffers.rows
        visits = cache.visits_of(region.attention)
        key = region, function, self._kind, layout, *kwargs, *visits
        for value, buffer in given.copies.values():
            (buffer[: buffers.rows] if is_padded else buffer).copy_(value)
        if (replay := self._recordings.replays.get(key)) is not None:
            output = replay()
            cache.set_visits(region.attention, region.graphs[key])
        else:
            padded = [buffers.padded_value(value, given) for value in values]

            def work() -> Tensor:
                cache.set_visits(region.attention, visits)
                result = function(root, *padded[: len(args)], **dict(zip(kwargs, padded[len(args) :], strict=True)))
                is_large = has_rows(result, self._shape.tokens) and result.nbytes > _KEPT_BYTES
                return buffers.shared("output", result).copy_(result) if is_large else result

            output = self._run_new(key, region, work, given.copies)
            region.graphs[key] = cache.visits_of(region.attention)
            if not has_rows(output, self._shape.tokens):
                region.is_fit = False
                cache.set_visits(region.attention, visits)
                return None
        return (output[: buffers.rows] if is_padded else output).clone()

    def _run_new(
        self, key: Hashable, region: _Region, work: Callable[[], Tensor], copies: dict[int, tuple[Tensor, Tensor]]
    ) -> Tensor:
        versions = [buffer._version for _, buffer in copies.values()]
        output, failure = self._recordings.run_new(key, work, self._buffers.padded, region.python)
        if failure is not None:
            region.failures.add(self._shape.is_decode)
        for (value, buffer), version in zip(copies.values(), versions, strict=True):
            if buffer._version != version:  # The user's code works in place, and its caller may count on that.
                value.copy_(buffer[: len(value)])
                region.is_fit = False
        return output

    def _region(self, scope: _Scope) -> _Region | None:
        """None if it must run as Python. That is never wrong, so it needs no check."""
        region = self._regions.get(scope)
        if region is not None and region.is_fit and not region.is_current(not self._is_trusting):
            self._forget(scope)
            self._changes[scope] += 1
            region = None
        if region is None and self._changes[scope] <= _MAX_CHANGES:
            region = self._regions[scope] = self._survey(scope)
        return region if region is not None and region.is_fit else None

    def _survey(self, scope: _Scope) -> _Region:
        info, python = self._info, None
        assert info is not None
        entered, roots = (None, (*scope[0], *scope[1:])) if isinstance(scope[0], tuple) else (scope[0], scope)
        modules = list(dict.fromkeys(module for root in roots for module in root.modules()))
        is_fit = self._are_quiet(modules, entered)
        if is_fit and any(map(stock.own_code_of, modules)):
            python = info.python_state(modules)
            modules = list(dict.fromkeys((*modules, *(each for root in python.modules for each in root.modules()))))
            is_fit = self._are_quiet(modules, entered) and not why_impure(info, python) and not python.sets_attributes
        snapshot = Snapshot(modules, Rotation, Tensor, others=[vars(nn.functional)], but_hooks_of=entered)
        return _Region(modules, snapshot, python, [each for each in modules if isinstance(each, Attention)], is_fit)

    def _are_quiet(self, modules: Iterable[nn.Module], entered: nn.Module | None = None) -> bool:
        """One that has joined the model within this call has not been probed."""
        assert self._info is not None
        return not any(
            module not in self._info.names or module in self._impure or why_intercepted(module, module is not entered)
            for module in modules
        )

    def _forget(self, scope: _Scope) -> None:
        for key in self._regions.pop(scope).graphs:
            self._recordings.replays.pop(key, None)
            self._recordings.warm.discard(key)
