"""Continuous batching: which tokens of which requests run in the next step."""

from collections import deque
from collections.abc import Iterable
from typing import Generic, NamedTuple

from modelzoo.runtime.requests.request import R
from modelzoo.runtime.scheduling.block_manager import BlockManager
from modelzoo.runtime.scheduling.prefix_cache import CachePolicy

#: A step with a prompt in it is no graph, so newcomers wait until one seat in so many is free and then join together.
_SEATS_PER_VACANCY = 16


class Chunk(NamedTuple, Generic[R]):
    """The tokens from `start` to `stop` of a request."""

    request: R
    start: int
    stop: int
    #: Whether it reaches the request's newest token, so that its logits choose the next one.
    is_last: bool


class Scheduler(Generic[R]):
    """Serves requests in order. When the cache is full, the youngest gives up its blocks and is computed again.

    A step's work is in proportion to the requests that run in it, however many are waiting.
    """

    def __init__(
        self, requests: Iterable[R], block_manager: BlockManager, max_batch_tokens: int, max_batch_sequences: int
    ) -> None:
        self._requests = [request for request in requests if request.needs_steps]
        block_manager.prepare(self._requests, max_batch_tokens, max_batch_sequences)
        self._waiting = deque(self._requests)
        self._running: list[R] = []
        self.block_manager = block_manager
        self._max_tokens = max_batch_tokens
        self._max_sequences = max_batch_sequences
        self.preemptions = 0

    @property
    def waiting_tokens(self) -> int:
        return sum(request.length for request in self._waiting)

    def schedule(self) -> list[Chunk[R]]:
        """The next step, or an empty list when all is done. Only its final chunk can be short of `is_last`."""
        if finished := [request for request in self._running if not request.needs_steps]:
            self._running = [request for request in self._running if request.needs_steps]
            for request in finished:
                self.block_manager.release(request)

        chunks: list[Chunk[R]] = []
        running, budget, preemptions = self._running, self._max_tokens, self.preemptions
        while budget and len(chunks) < len(running):
            request = running[len(chunks)]
            wanted = min(request.length, request.computed + budget)
            stop = wanted if wanted <= request.provided else self.block_manager.provide(request, wanted)
            if stop is None:
                self._preempt_youngest()
            else:
                budget = self._add(chunks, request, stop, budget)

        vacancies = self._max_sequences - len(running)
        has_prompt = self._max_tokens - budget > len(chunks)
        is_worthwhile = has_prompt or vacancies >= min(self._max_sequences // _SEATS_PER_VACANCY, len(self._waiting))
        if is_worthwhile and self.preemptions == preemptions:
            while budget and len(running) < self._max_sequences and (stop := self._admit(budget)) is not None:
                budget = self._add(chunks, running[-1], stop, budget)
        if not chunks and self._waiting:
            raise MemoryError("The cache can no longer grow to hold a request: the device's free memory has shrunk.")
        return chunks

    def retract(self, chunks: Iterable[Chunk[R]]) -> None:
        """Take the last step back, which only a call that shares no blocks may do. Its requests keep their blocks."""
        for request, start, _, is_last in chunks:
            request.computed = start
            request.length -= is_last

    def change_policy(self, policy: CachePolicy) -> None:
        """What has run so far may be found under the old salt. Running requests then offer nothing more."""
        for request in self._running if self.block_manager.policy.keeps else ():
            self.block_manager.offer(request)
        self.block_manager.policy = policy

    def evict(self) -> None:
        """Give back every block. Unfinished requests are computed again if `schedule` is called later."""
        while self._running:
            self._preempt_youngest()

    def restart(self) -> None:
        """As `evict`, for a cache that is being thrown away. It trusts nothing that a step may have left half done."""
        self._waiting, self._running = deque(request for request in self._requests if request.needs_steps), []

    def _add(self, chunks: list[Chunk[R]], request: R, stop: int, budget: int) -> int:
        """Returns what is left of the step's budget."""
        start, is_last = request.computed, stop == request.length
        chunks.append(Chunk(request, start, stop, is_last))
        request.computed = stop
        request.length += is_last
        # A layer writes a step's keys before it attends, so later chunks of this step may read them. A fused decode
        # step, in which every chunk is one token, does both at once.
        if stop - start > 1:
            self.block_manager.offer(request)
        return budget - (stop - start) if is_last else 0

    def _admit(self, budget: int) -> int | None:
        """Start the oldest waiting request, if it fits, and return where its first chunk stops."""
        while self._waiting and not self._waiting[0].needs_steps:
            self._waiting.popleft()
        if not self._waiting:
            return None
        request = self._waiting[0]
        self.block_manager.start(request)
        # A spare block for each running request keeps the newcomer from being preempted at once.
        stop = self.block_manager.provide(request, min(request.length, request.computed + budget), len(self._running))
        if stop is None:
            self.block_manager.release(request)
        else:
            self._running.append(self._waiting.popleft())
        return stop

    def _preempt_youngest(self) -> None:
        request = self._running.pop()
        self.block_manager.release(request)
        self._waiting.appendleft(request)
        self.preemptions += 1
