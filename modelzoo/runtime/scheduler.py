"""Continuous batching: which tokens of which requests run in the next step."""

from array import array
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from modelzoo.runtime.block_pool import BlockPool

#: Room set aside at the start of a call for each request's new tokens. Past it, the cache grows on demand.
_EXPECTED_NEW_TOKENS = 512


@dataclass(eq=False, kw_only=True)
class Request:
    """A sequence as the scheduler sees it: each time all `length` tokens have run, it gains one, up to `max_length`."""

    #: While the device is still choosing the newest token, this is one shorter than `length`.
    tokens: list[int]
    length: int
    max_length: int
    prompt_length: int
    #: How many of its tokens are in the cache, or will be once the steps already scheduled have run.
    computed: int = 0
    #: An array, which a step copies to its block table far faster than a list.
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    #: With a token's position, it decides the random number that draws the next.
    seed: int = 0
    #: Set to end it before `max_length`.
    stopped: bool = False

    @property
    def needs_steps(self) -> bool:
        return self.length < self.max_length and not self.stopped


R = TypeVar("R", bound=Request)


class Chunk(NamedTuple, Generic[R]):
    """The tokens from `start` to `stop` of a request."""

    request: R
    start: int
    stop: int
    #: Whether it reaches the request's newest token, so that its logits choose the next one.
    is_last: bool


class Scheduler(Generic[R]):
    """Serves requests in order. When the cache is full, the youngest gives up its blocks and is computed again."""

    def __init__(
        self,
        requests: Iterable[R],
        pool: BlockPool,
        max_batch_tokens: int,
        max_batch_sequences: int,
        evict_others: Callable[["Scheduler[R]"], None],
    ) -> None:
        self._waiting = deque(request for request in requests if request.needs_steps)
        self._running: list[R] = []
        self._pool = pool
        self._max_tokens = max_batch_tokens
        self._max_sequences = max_batch_sequences
        self._evict_others = evict_others
        self.preemptions = 0
        first_wave = zip(self._waiting, range(self._max_sequences), strict=False)
        lengths = (min(request.max_length - 1, request.length + _EXPECTED_NEW_TOKENS) for request, _ in first_wave)
        pool.make_free(sum(map(pool.blocks_for, lengths)))

    @property
    def blocks(self) -> list[int]:
        return [block for request in self._running for block in request.blocks]

    def schedule(self) -> list[Chunk[R]]:
        """The next step, or an empty list when all is done. Only its final chunk can be short of `is_last`."""
        for request in self._running:
            if not request.needs_steps:
                self._release(request)
        self._running = [request for request in self._running if request.needs_steps]

        chunks: list[Chunk[R]] = []
        budget, preemptions = self._max_tokens, self.preemptions
        while budget and (len(chunks) < len(self._running) or (self.preemptions == preemptions and self._admit())):
            request = self._running[len(chunks)]
            if not self._reserve(request):
                self._preempt_youngest()
                continue
            start, stop = request.computed, min(request.length, request.computed + budget)
            chunks.append(Chunk(request, start, stop, is_last=stop == request.length))
            request.computed = stop
            request.length += stop == request.length
            budget -= stop - start
        if not chunks and self._waiting:
            raise MemoryError("The cache can no longer grow to hold a request: the device's free memory has shrunk.")
        return chunks

    def evict(self) -> None:
        """Give back every block. Unfinished requests are computed again if `schedule` is called later."""
        while self._running:
            self._preempt_youngest()

    def _admit(self) -> bool:
        while self._waiting and not self._waiting[0].needs_steps:
            self._waiting.popleft()
        if not self._waiting or len(self._running) == self._max_sequences:
            return False
        # A spare block for each running request keeps the newcomer from being preempted at once.
        if not self._reserve(self._waiting[0], spare=len(self._running)):
            return False
        self._running.append(self._waiting.popleft())
        return True

    def _reserve(self, request: R, spare: int = 0) -> bool:
        needed = self._pool.blocks_for(request.length) - len(request.blocks)
        if needed > 0:
            if not self._pool.make_free(needed + spare):
                self._evict_others(self)
            if self._pool.num_free < needed + spare:
                return False
            request.blocks.extend(self._pool.take(needed))
        return True

    def _preempt_youngest(self) -> None:
        request = self._running.pop()
        self._release(request)
        self._waiting.appendleft(request)
        self.preemptions += 1

    def _release(self, request: R) -> None:
        blocks, request.blocks, request.computed = request.blocks, array("i"), 0
        self._pool.give_back(blocks)
