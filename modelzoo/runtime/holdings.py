"""A call's requests and the cache blocks that they hold: found by prefix, taken as they grow, given back early."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from modelzoo.runtime.block_pool import BlockGroup, BlockPool
from modelzoo.runtime.prompts import Tokens
from modelzoo.runtime.reuse import Reuse

#: Room set aside at the start of a call for each request's new tokens. Past it, the cache grows on demand.
_EXPECTED_NEW_TOKENS = 512


@dataclass(eq=False, kw_only=True)
class Request:
    """A sequence as the scheduler sees it: each time all `length` tokens have run, it gains one, up to `max_length`."""

    #: While the device is still choosing the newest token, this is one shorter than `length`.
    tokens: Tokens
    length: int
    max_length: int
    prompt_length: int
    #: With a token's position, it decides the random number that draws the next.
    seed: int = 0
    #: Set to end it before `max_length`.
    stopped: bool = False
    #: How many of its tokens are in the cache, or will be once the steps already scheduled have run.
    computed: int = 0
    #: Its blocks need no attention until it has computed more tokens than this.
    provided: int = 0
    #: A table for each cache group. Arrays, which a step copies far faster than lists.
    blocks: "list[array[int]]" = field(default_factory=list)
    #: For each group, how many entries at the start of the table have left the window and are no longer its own.
    passed: list[int] = field(default_factory=list)
    #: The names of its first blocks, as far as they have been needed. None if nobody could use its blocks.
    names: list[bytes] | None = None
    #: What those names start from.
    salt: bytes | None = None
    #: How many of its blocks it has offered to others.
    offered: int = 0

    @property
    def needs_steps(self) -> bool:
        return self.length < self.max_length and not self.stopped

    @property
    def skippable(self) -> int:
        """How many of its first tokens may come from the cache, since their logits are not wanted."""
        return self.length - 1


class Holdings:
    def __init__(self, pool: BlockPool, reuse: Reuse, evict_others: Callable[["Holdings"], None]) -> None:
        self._pool = pool
        self.reuse = reuse
        #: Called once, before the next request looks for its prefix. It may change `reuse`.
        self.before_sharing: Callable[[Holdings], None] | None = None
        self._evict_others = evict_others
        self._block_size = pool.cache.block_size

    def prepare(self, requests: Sequence[Request], max_batch_tokens: int, max_batch_sequences: int) -> None:
        """Mark the requests that have a block in common, and grow the cache once for those that will run first."""
        size, pool = self._block_size, self._pool
        if self.reuse.salt is not None:
            openings = [request.tokens[:size].tobytes() for request in requests]
            counts = Counter(openings)
            for request, opening in zip(requests, openings, strict=True):
                request.names = [] if self.reuse.keeps or counts[opening] > 1 else None
                request.salt = self.reuse.salt
        wave = requests[:max_batch_sequences]
        lengths = [min(request.max_length - 1, request.length + _EXPECTED_NEW_TOKENS) for request in wave]
        names = [name for request in wave for name in self._names(request, request.skippable // size)]
        for group in pool.groups:
            needed = sum(map(pool.blocks_for, lengths)) - len(names) + len(set(names))
            if (window := self._window(group)) is not None:
                within = sum(pool.blocks_for(min(length, window + size)) for length in lengths)
                needed = min(needed, within + pool.blocks_for(max_batch_tokens) + len(wave))
            pool.make_free(group, needed)

    def start(self, request: Request) -> None:
        """Give a request that holds nothing the longest prefix that the cache has for it."""
        if self.before_sharing is not None and request.names is not None:
            check, self.before_sharing = self.before_sharing, None
            check(self)
        if request.salt != self.reuse.salt:
            request.salt, request.names = self.reuse.salt, None if None in (request.names, self.reuse.salt) else []
        names = self._names(request, request.skippable // self._block_size)
        count = self._longest_cached(names)
        request.computed, request.offered, request.provided = count * self._block_size, count, 0
        request.passed = [self._first_needed(group, request.computed) for group in self._pool.groups]
        request.blocks = [
            array("i", [0] * first + [group.share(name) for name in names[first:count]])
            for group, first in zip(self._pool.groups, request.passed, strict=True)
        ]

    def provide(self, request: Request, stop: int, spare: int = 0) -> int | None:
        """Blocks for its tokens up to `stop`, or as near as windows allow, which is returned. None if too few are free.

        With full attention it takes blocks for all its known tokens at once, so that a prompt is not left half done.
        """
        pool, size = self._pool, self._block_size
        for group in pool.groups:
            if self._window(group) is not None:
                first = self._slide(request, group)
                stop = min(stop, (first + pool.reachable(group, pool.blocks_for(stop) - first)) * size)
        counts = [
            pool.blocks_for(request.length if self._window(group) is None else stop) - len(table)
            for group, table in zip(pool.groups, request.blocks, strict=True)
        ]
        wanted = [(group, count) for group, count in zip(pool.groups, counts, strict=True) if count > 0]
        if not all(pool.make_free(group, count + spare, spare_named=self.reuse.keeps) for group, count in wanted):
            self._evict_others(self)
            if not all(pool.make_free(group, count + spare) for group, count in wanted):
                return None
        if stop <= request.computed:
            return None
        for group, count in wanted:
            request.blocks[group.index].extend(group.take(count))
        # After a long chunk, the very next step has blocks to give back.
        request.provided = pool.blocks_for(stop) * size if stop - request.computed == 1 else 0
        return stop

    def offer(self, request: Request) -> None:
        """Let others find the request's full blocks. They must be written before anything scheduled later reads."""
        count = min(request.computed, len(request.tokens)) // self._block_size
        if request.names is not None and request.salt == self.reuse.salt and count > request.offered:
            names = self._names(request, count)
            for group, table, first in zip(self._pool.groups, request.blocks, request.passed, strict=True):
                for index in range(max(first, request.offered), count):
                    group.name(table[index], names[index])
            request.offered = count

    def release(self, request: Request) -> None:
        if self.reuse.keeps or request.needs_steps:
            self.offer(request)
        for group in self._pool.groups:
            held = request.blocks[group.index][request.passed[group.index] :]
            group.give_back(held[::-1])  # The end of a prefix is the least likely to be shared.
        request.blocks, request.computed = [], 0

    def _slide(self, request: Request, group: BlockGroup) -> int:
        """Give back the blocks that have left the window. Returns the index of the first that has not."""
        passed, first = request.passed[group.index], self._first_needed(group, request.computed)
        if first > passed:
            if self.reuse.keeps:
                self.offer(request)
            request.passed[group.index] = first
            group.give_back(request.blocks[group.index][passed:first])
        return first

    def _window(self, group: BlockGroup) -> int | None:
        return group.window if self.reuse.slides else None

    def _first_needed(self, group: BlockGroup, position: int) -> int:
        window = self._window(group)
        return 0 if window is None else max(position + 1 - window, 0) // self._block_size

    def _names(self, request: Request, count: int) -> list[bytes]:
        if request.names is None:
            return []
        self.reuse.extend_names(request.names, request.tokens, request.prompt_length, self._block_size, count)
        return request.names[:count]

    def _longest_cached(self, names: list[bytes]) -> int:
        """The most blocks after which every group has all that the next token attends to."""
        groups = self._pool.groups
        usable = zip(*(self._usable_ends(group, names) for group in groups), strict=True)
        return max((count for count, found in enumerate(usable, 1) if all(found)), default=0)

    def _usable_ends(self, group: BlockGroup, names: list[bytes]) -> Iterator[bool]:
        run_start = 0
        for count, name in enumerate(names, 1):
            run_start = run_start if name in group.named else count
            yield run_start < count and run_start <= self._first_needed(group, count * self._block_size)
