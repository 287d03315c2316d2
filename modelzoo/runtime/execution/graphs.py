"""Decode steps as replayed graphs, one for each bucket of batch sizes and set of sampling parameters."""

import atexit
import logging
import weakref
from collections.abc import Callable, Hashable

from torch import Tensor

from modelzoo.layers import RaggedBatch
from modelzoo.platforms import platform_for
from modelzoo.platforms.base import GraphRecorder
from modelzoo.platforms.collectives import CollectiveError, backend_of
from modelzoo.platforms.switches import switches
from modelzoo.runtime.inspection.model_info import ModelInfo
from modelzoo.runtime.inspection.python_state import PythonState, random_state
from modelzoo.runtime.rank_group import RankGroup
from modelzoo.runtime.requests.options import SamplingParams

logger = logging.getLogger(__name__)

#: A graph holds its sampling parameters, and a sweep over temperatures should not pile graphs up.
_MAX_PARAMS = 4
_Key = tuple[int, SamplingParams]


class DecodeGraphs:
    """A bucket's first step runs as Python, which compiles its kernels. The second is recorded; later ones replay."""

    def __init__(self, ranks: RankGroup) -> None:
        self._ranks = ranks
        if ranks.group is not None:
            _drop_at_exit(self)
        self._cache_version = -1
        #: Why graphs are off in this call, if they are.
        self.obstacle: str | None = "no call has started"
        #: The model and the switches that the graphs are right for. None if they must not outlast the call.
        self._valid_for: tuple[ModelInfo, Hashable] | None = None
        self.drop()

    def drop(self) -> None:
        self._replays: dict[_Key, Callable[[], Tensor]] = {}
        self._warm: set[_Key] = set()
        self._recorder: GraphRecorder | None = None
        #: What the user's code could read when the first of the graphs was warmed up.
        self._python: PythonState | None = None

    def start_call(self, info: ModelInfo) -> None:
        self._info, self.obstacle = info, obstacle_to_graphs(info)
        if self.obstacle is not None or self._valid_for != (info, info.switches()):
            self.drop()
        # User code can depend on anything, globals included, so its graphs last for one call.
        self._valid_for = None if info.user_modules else (info, info.switches())

    def are_stale(self) -> bool:
        """Whether the caller, between two steps, may have changed something that the user's code reads."""
        return self._python is not None and (self._python.is_opaque or not self._python.are_current())

    def start_again(self, info: ModelInfo) -> None:
        """Within a call. What cannot be watched would otherwise be recorded again after each of the caller's turns."""
        is_opaque = self._python is not None and self._python.is_opaque
        self.start_call(info)
        self.drop()
        if is_opaque and self.obstacle is None:
            self._switch_off("the caller runs between steps, and may change what a module reads unseen")

    def state(self) -> Hashable:
        """What decides which of the coming steps are padded, run, recorded and replayed."""
        return self._cache_version, tuple(self._replays), len(self._warm)

    def find(self, size: int, params: SamplingParams, cache_version: int) -> Callable[[], Tensor] | None:
        """What replays such a step, if it has a graph. Its result is valid until the next step."""
        if self._cache_version != cache_version:
            self.drop()
            self._cache_version = cache_version
        return self._replays.get((size, params))

    def run_new(self, size: int, params: SamplingParams, step: Callable[[], Tensor], batch: RaggedBatch) -> Tensor:
        """The result of a step for which `find` has found nothing."""
        key = (size, params)
        if key in self._warm:
            return self._replays[key]() if self._record(step, batch, key) else step()
        if len({params, *(known for _, known in self._warm)}) > _MAX_PARAMS:
            self.drop()
        return self._warm_up(step, key)

    def _warm_up(self, step: Callable[[], Tensor], key: _Key) -> Tensor:
        python = self._info.python_state() if self._info.user_modules else None
        watched = () if python is None else (python, random_state(python))
        output = step()
        if not all(values.are_current() for values in watched):
            self._switch_off("a module changes Python state as it runs")
        else:
            self._warm.add(key)
            self._python = self._python or python
        self._ranks.agree("whether a step can be a graph", self.obstacle is None)
        return output

    def _record(self, step: Callable[[], Tensor], batch: RaggedBatch, key: _Key) -> bool:
        if self._recorder is None:
            recorder = platform_for(batch.cache.device).graph_recorder
            assert recorder is not None
            self._recorder = recorder(batch.cache.device)
        batch.capturing = True
        try:
            self._replays[key] = self._recorder.record(step, refuse_waits=bool(self._info.user_modules))
        except CollectiveError:
            raise
        except RuntimeError as error:
            self._switch_off(f"the step could not be recorded: {str(error).splitlines()[0]}")
        finally:
            batch.capturing = False
        self._ranks.agree("whether a step can be a graph", self.obstacle is None)
        return key in self._replays

    def _switch_off(self, reason: str) -> None:
        logger.info("Decoding without graphs, because %s.", reason)
        self.obstacle = reason
        self.drop()


def _drop_at_exit(graphs: DecodeGraphs) -> None:
    """NCCL would wait for ever to close a group whose collectives are still in a graph."""
    reference = weakref.ref(graphs)

    def drop() -> None:
        if (alive := reference()) is not None:
            alive.drop()

    atexit.register(drop)


def obstacle_to_graphs(info: ModelInfo) -> str | None:
    """Why decode steps cannot be graphs, as far as can be told without running one."""
    platform = platform_for(info.device)
    if platform.graph_recorder is None:
        return f"the {platform.name} platform has none"
    if (info.user_modules or platform.layer_kernels) and not platform.records_user_code:
        return f"the {platform.name} platform cannot record code from outside the library"
    if info.group is not None and (backend := backend_of(info.group, info.device)) != platform.distributed_backend:
        return f"{backend} cannot be recorded on the {platform.name} platform"
    return "the reference path is forced" if switches.native else info.why_python_must_run()
