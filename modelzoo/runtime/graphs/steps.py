"""Whole steps as graphs, one for each shape of step and set of sampling parameters."""

import atexit
import logging
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from torch import Tensor

from modelzoo.layers import RaggedBatch
from modelzoo.layers.dispatch import stock
from modelzoo.layers.state.shape import StepShape
from modelzoo.platforms import platform_for
from modelzoo.platforms.collectives import backend_of
from modelzoo.platforms.switches import switches
from modelzoo.runtime.graphs.recordings import Recordings
from modelzoo.runtime.inspection.model_info import ModelInfo
from modelzoo.runtime.inspection.purity import why_impure
from modelzoo.runtime.inspection.python_state import PythonState
from modelzoo.runtime.rank_group import RankGroup
from modelzoo.runtime.requests.options import SamplingParams

logger = logging.getLogger(__name__)

#: A graph holds its sampling parameters, and a sweep over temperatures should not pile graphs up.
_MAX_PARAMS = 4


class Obstacle(NamedTuple):
    """Why a step cannot be one graph."""

    reason: str
    #: Whether the rest of the model can still be replayed, around the code that must run.
    allows_pieces: bool = False


class StepGraphs:
    """They last for as long as the model, the switches and all that the user's code reads stay as they are."""

    def __init__(self, ranks: RankGroup) -> None:
        self._ranks = ranks
        if ranks.group is not None:
            _drop_at_exit(self)
        self.obstacle: Obstacle | None = Obstacle("no call has started")
        self._valid_for: tuple[ModelInfo, Hashable] | None = None
        #: What the user's code could read when the graphs were made.
        self._python: PythonState | None = None
        #: What only a try has shown: for decode steps, and for those with a prompt.
        self._failures: dict[bool, str] = {}
        self.drop()

    def drop(self) -> None:
        self._recordings = Recordings()
        self._params: set[SamplingParams] = set()

    def follow(self, info: ModelInfo, impure: Mapping[str, str]) -> None:
        """Before a call's first step, and after its caller has changed something."""
        if self._valid_for != (info, info.switches()) or self.are_stale():
            self.drop()
            self._valid_for, self._python, self._failures = (info, info.switches()), None, {}
        self._info, self.obstacle = info, obstacle_to_graphs(info, impure)
        if self._python is None and self.obstacle is None and info.user_modules:
            self._python = info.python_state()
            if reason := why_impure(info, self._python):  # Within a call, it may have changed since it was probed.
                self._failures[True] = f"a module {reason}"
        if self.obstacle is None and True in self._failures:
            self.obstacle = Obstacle(self._failures[True], allows_pieces(info))

    def are_stale(self) -> bool:
        return self._python is not None and not self._python.are_current()

    @property
    def waits_for_hooks(self) -> bool:
        """Whether steps run in pieces for a reason that was known beforehand."""
        return self.obstacle is not None and self.obstacle.allows_pieces and not self._failures

    def takes(self, shape: StepShape) -> bool:
        return self.obstacle is None and shape.is_decode not in self._failures

    def state(self) -> Hashable:
        """What decides which of the coming steps are padded, run, recorded and replayed."""
        recordings = self._recordings
        return recordings.cache_version, tuple(recordings.replays), len(recordings.warm), len(self._failures)

    def find(self, shape: StepShape, params: SamplingParams, cache_version: int) -> Callable[[], Tensor] | None:
        """What replays such a step, if it has a graph. Its result is valid until the next step."""
        self._recordings.follow_cache(cache_version)
        return self._recordings.replays.get((shape, params))

    def run_new(
        self, shape: StepShape, params: SamplingParams, step: Callable[[], Tensor], batch: RaggedBatch
    ) -> Tensor:
        """The result of a step for which `find` has found nothing."""
        if len(self._params | {params}) > _MAX_PARAMS:
            self.drop()
        self._params.add(params)
        output, failure = self._recordings.run_new((shape, params), step, batch, self._python)
        if failure is not None:
            logger.info("A step runs as Python, because %s.", failure)
            self._failures[shape.is_decode] = failure
            if shape.is_decode:
                self.obstacle = Obstacle(failure, allows_pieces(self._info))
                self.drop()
        self._ranks.agree("whether a step can be a graph", failure is None)
        return output


def _drop_at_exit(graphs: StepGraphs) -> None:
    """NCCL would wait for ever to close a group whose collectives are still in a graph."""
    reference = weakref.ref(graphs)

    def drop() -> None:
        if (alive := reference()) is not None:
            alive.drop()

    atexit.register(drop)


def obstacle_to_graphs(info: ModelInfo, impure: Mapping[str, str]) -> Obstacle | None:
    """As far as can be told without running a step. `impure` says, by name, why modules must run as Python."""
    platform = platform_for(info.device)
    if platform.graph_recorder is None:
        return Obstacle(f"the {platform.name} platform has none")
    if platform.layer_kernels and not platform.records_any_kernel:
        return Obstacle(f"the {platform.name} platform cannot record kernels from outside the library")
    if info.group is not None and (backend := backend_of(info.group, info.device)) != platform.distributed_backend:
        return Obstacle(f"{backend} cannot be recorded on the {platform.name} platform")
    if switches.native:
        return Obstacle("the reference path is forced")
    reasons = (f"{name or 'the model'} {reason}" for name, reason in impure.items())
    reason = info.why_python_must_run() or next(reasons, None)
    return None if reason is None else Obstacle(reason, allows_pieces(info))


def allows_pieces(info: ModelInfo) -> bool:
    """Pieces start at seams. Ranks would have to agree on each."""
    platform = platform_for(info.device)
    is_fused = platform.replays_pieces and not switches.batch_invariant and platform.fused_kernels() is not None
    return is_fused and info.group is None and stock.why_all_changed(info.device) is None
