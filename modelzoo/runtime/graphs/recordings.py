"""Work that first runs as Python, which compiles its kernels, is recorded the second time, and is then replayed."""

from collections.abc import Callable, Hashable

from torch import Tensor

from modelzoo.layers import RaggedBatch
from modelzoo.platforms import platform_for
from modelzoo.platforms.base import GraphRecorder
from modelzoo.platforms.collectives import CollectiveError
from modelzoo.runtime.inspection.python_state import PythonState, random_state


class Recordings:
    """They share their memory, so a replay's result is valid until the next replay."""

    def __init__(self) -> None:
        self.replays: dict[Hashable, Callable[[], Tensor]] = {}
        self.warm: set[Hashable] = set()
        self.cache_version = -1
        self._recorder: GraphRecorder | None = None

    def follow_cache(self, version: int) -> None:
        """A graph holds the cache's addresses. Kernels stay compiled when those move."""
        if self.cache_version != version:
            self.replays.clear()
            self.cache_version = version

    def run_new(
        self, key: Hashable, work: Callable[[], Tensor], batch: RaggedBatch, python: PythonState | None
    ) -> tuple[Tensor, str | None]:
        """Do work that has no replay yet, and say why it cannot get one, if so. `python` is that of the user's code."""
        if key in self.warm:
            failure = self._record(key, work, batch, refuse_waits=python is not None)
            return (work() if failure else self.replays[key]()), failure
        watched = () if python is None else (python, random_state(python))
        output = work()
        if not all(values.are_current() for values in watched):
            return output, "a module changes Python state as it runs"
        self.warm.add(key)
        return output, None

    def _record(self, key: Hashable, work: Callable[[], Tensor], batch: RaggedBatch, refuse_waits: bool) -> str | None:
        if self._recorder is None or not self.replays:  # A pool that has lost its last graph cannot be used again.
            recorder = platform_for(batch.cache.device).graph_recorder
            assert recorder is not None
            self._recorder = recorder(batch.cache.device)
        batch.capturing = True
        try:
            self.replays[key] = self._recorder.record(work, refuse_waits=refuse_waits)
        except CollectiveError:
            raise
        except RuntimeError as error:
            return f"the step could not be recorded: {str(error).splitlines()[0]}"
        finally:
            batch.capturing = False
        return None
