"""Graphs in pieces, for a model with hooks or impure code: its Python runs, and skips what lies between those.

The code between pieces may change anything. Once any has run that could, a piece checks its modules before each replay.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from modelzoo.layers import Attention, RaggedBatch, Rotation
from modelzoo.layers.dispatch import stock
from modelzoo.layers.dispatch.snapshot import Snapshot
from modelzoo.layers.state.shape import StepShape
from modelzoo.runtime.graphs.recordings import Recordings
from modelzoo.runtime.inspection.model_info import ModelInfo, why_intercepted
from modelzoo.runtime.inspection.purity import why_impure
from modelzoo.runtime.inspection.python_state import PythonState

#: Modules that change more often than this within a call are left to Python.
_MAX_CHANGES = 2
_ROTATION_FIELDS = 4


class _Unfit(Exception):
    """An argument that a graph could not be given anew at each step."""


#: A module whose hooks have run, or a run of blocks, and then the modules among the arguments.
_Scope = tuple[Any, ...]


class _Given(NamedTuple):
    """What a piece's arguments hold."""

    #: By its id: each tensor, and the buffer that the graph reads in its place.
    copies: dict[int, tuple[Tensor, Tensor]]
    modules: dict[nn.Module, None]


class _Angles(NamedTuple):
    """A rotation's tensors when they were copied, and the rotation that graphs are given."""

    cos: Tensor
    sin: Tensor
    versions: tuple[int, int]
    padded: Rotation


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
        self._cache_version = -1
        self._is_trusting = False
        self._info: ModelInfo | None = None
        self._impure: set[nn.Module] = set()
        self._runs: dict[tuple[nn.Module, ...], list[tuple[slice, bool]]] = {}
        self._changes: Counter[_Scope] = Counter()
        self.drop()

    def drop(self) -> None:
        self._recordings = Recordings()
        self._regions: dict[_Scope, _Region] = {}
        #: Pieces run one at a time, so they share the memory for their inputs and their results.
        self._buffers: dict[Hashable, Tensor] = {}
        self._angles: dict[nn.Module, _Angles] = {}
        self._batch: Any = None
        self._padded: Any = None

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
        self._is_trusting = not info.user_modules and not info.has_opted_out

    def distrust(self) -> None:
        """Code has run that may have changed a module. Until the next call, each piece checks at every step."""
        self._is_trusting = False

    def start_step(self, batch: RaggedBatch, shape: StepShape, cache_version: int) -> RaggedBatch:
        """`batch` is padded to `shape`. Returns it as the code between pieces is to see it."""
        if self._cache_version != cache_version:
            self._recordings.replays.clear()
            self._cache_version = cache_version
        self._padded, self._shape, self._batch = batch, shape, batch.without_padding()
        self._rows = len(self._batch.token_ids)
        self._kind = shape, batch.all_logits
        self._angles.clear()
        return self._batch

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
        values, given = (*args, *kwargs.values()), _Given({}, {})
        try:
            layout = tuple([self._layout_of(value, given) for value in values])
        except _Unfit:
            return None
        region = self._region((root, *given.modules))
        if region is None or self._shape.is_decode in region.failures:
            return None
        cache, is_padded = self._batch.cache, self._shape.tokens > self._rows
        visits = cache.visits_of(region.attention)
        key = region, function, self._kind, layout, *kwargs, *visits
        for value, buffer in given.copies.values():
            (buffer[: self._rows] if is_padded else buffer).copy_(value)
        if (replay := self._recordings.replays.get(key)) is not None:
            output = replay()
            cache.set_visits(region.attention, region.graphs[key])
        else:
            padded = [self._padded_value(value, given) for value in values]

            def work() -> Tensor:
                cache.set_visits(region.attention, visits)
                result = function(root, *padded[: len(args)], **dict(zip(kwargs, padded[len(args) :], strict=True)))
                is_rows = _has_rows(result, self._shape.tokens)
                return self._buffer("output", result).copy_(result) if is_rows else result

            output = self._run_new(key, region, work, given.copies)
            region.graphs[key] = cache.visits_of(region.attention)
            if not _has_rows(output, self._shape.tokens):
                region.is_fit = False
                cache.set_visits(region.attention, visits)
                return None
        return (output[: self._rows] if is_padded else output).clone()

    def _run_new(
        self, key: Hashable, region: _Region, work: Callable[[], Tensor], copies: dict[int, tuple[Tensor, Tensor]]
    ) -> Tensor:
        versions = [buffer._version for _, buffer in copies.values()]
        output, failure = self._recordings.run_new(key, work, self._padded, region.python)
        if failure is not None:
            region.failures.add(self._shape.is_decode)
        for (value, buffer), version in zip(copies.values(), versions, strict=True):
            if buffer._version != version:  # The user's code works in place, and its caller may count on that.
                value.copy_(buffer[: self._rows])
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

    def _layout_of(self, value: Any, given: _Given) -> Hashable:
        """What a graph freezes of an argument."""
        if (kind := type(value)) is Tensor:
            if (copied := given.copies.get(id(value))) is None:
                copied = given.copies[id(value)] = value, self._input(len(given.copies), value)
            return id(copied[1])
        if kind is Rotation:
            given.modules[value.rope] = None
            return id(self._padded_rotation(value).cos)
        if kind is list:  # A stack's rotations, which are mostly one.
            layouts = {each: self._layout_of(each, given) for each in dict.fromkeys(value)}
            return tuple(map(layouts.get, value))
        if value is self._batch and not value.carries_extras():
            return RaggedBatch
        if isinstance(value, nn.Module):
            given.modules[value] = None
        elif value is not None and kind is not bool:
            raise _Unfit
        return value

    def _padded_value(self, value: Any, given: _Given) -> Any:
        if type(value) is Tensor:
            return given.copies[id(value)][1]
        if type(value) is Rotation:
            return self._padded_rotation(value)
        if type(value) is list:
            return [self._padded_value(each, given) for each in value]
        return self._padded if value is self._batch else value

    def _padded_rotation(self, rotation: Rotation) -> Rotation:
        """All the pieces of a step share one copy of the angles."""
        cos, sin, rope = rotation.cos, rotation.sin, rotation.rope
        is_usual = len(vars(rotation)) == _ROTATION_FIELDS and rotation.positions is self._batch.positions
        if not is_usual or type(cos) is not Tensor or type(sin) is not Tensor:
            raise _Unfit
        known, versions = self._angles.get(rope), (cos._version, sin._version)
        if known is None or known.cos is not cos or known.sin is not sin or known.versions != versions:
            padded = object.__new__(Rotation)
            padded.rope, padded.positions = rope, self._padded.positions
            padded.cos, padded.sin = self._input((rope, "cos"), cos), self._input((rope, "sin"), sin)
            padded.cos[: self._rows], padded.sin[: self._rows] = cos, sin
            known = self._angles[rope] = _Angles(cos, sin, versions, padded)
        return known.padded

    def _input(self, name: Hashable, like: Tensor) -> Tensor:
        key = name, self._shape.tokens, self._rows, like.shape, like.dtype, like.device, like.layout
        if (buffer := self._buffers.get(key)) is None:
            if not _has_rows(like, self._rows) or like.device != self._batch.cache.device:
                raise _Unfit
            buffer = self._buffers[key] = self._buffer(name, like)
        return buffer

    def _buffer(self, name: Hashable, like: Tensor) -> Tensor:
        key = name, shape, _ = name, (self._shape.tokens, *like.shape[1:]), like.dtype
        if key not in self._buffers:
            self._buffers[key] = like.new_zeros(shape)
        return self._buffers[key]


def _has_rows(value: Any, rows: int) -> bool:
    return type(value) is Tensor and value.layout is torch.strided and value.shape[:1] == (rows,)
