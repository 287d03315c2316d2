"""The cache blocks that a call's requests hold: found by prefix, taken as they grow, given back early."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from modelzoo.runtime.requests.request import Request
from modelzoo.runtime.scheduling.block_pool import BlockGroup, BlockPool
from modelzoo.runtime.scheduling.prefix_cache import CachePolicy

#: Room set aside at the start of a call for each request's new tokens. Past it, the cache grows on demand.
_EXPECTED_NEW_TOKENS = 512


class BlockManager:
    def __init__(self, pool: BlockPool, policy: CachePolicy, evict_others: Callable[["BlockManager"], None]) -> None:
        self._pool = pool
        self.policy = policy
        #: Called once, before the next request looks for its prefix. It may change `reuse`.
        self.before_sharing: Callable[[BlockManager], None] | None = None
        self._evict_others = evict_others
        self._block_size = pool.cache.block_size

    def prepare(self, requests: Sequence[Request], max_batch_tokens: int, max_batch_sequences: int) -> None:
        """Mark the requests that have a block in common, and grow the cache once for those that will run first."""
        size, pool = self._block_size, self._pool
        if self.policy.salt is not None:
            openings = [request.tokens[:size].tobytes() for request in requests]
            counts = Counter(openings)
            for request, opening in zip(requests, openings, strict=True):
                request.hashes = [] if self.policy.keeps or counts[opening] > 1 else None
                request.salt = self.policy.salt
        wave = requests[:max_batch_sequences]
        lengths = [min(request.max_length - 1, request.length + _EXPECTED_NEW_TOKENS) for request in wave]
        hashes = [digest for request in wave for digest in self._hashes(request, request.skippable // size)]
        for group in pool.groups:
            needed = sum(map(pool.blocks_for, lengths)) - len(hashes) + len(set(hashes))
            if (window := self._window(group)) is not None:
                within = sum(pool.blocks_for(min(length, window + size)) for length in lengths)
                needed = min(needed, within + pool.blocks_for(max_batch_tokens) + len(wave))
            pool.make_free(group, needed)

    def start(self, request: Request) -> None:
        """Give a request that holds nothing the longest prefix that the cache has for it."""
        if self.before_sharing is not None and request.hashes is not None:
            check, self.before_sharing = self.before_sharing, None
            check(self)
        if request.salt != self.policy.salt:
            request.salt, request.hashes = self.policy.salt, None if None in (request.hashes, self.policy.salt) else []
        hashes = self._hashes(request, request.skippable // self._block_size)
        count = self._longest_cached(hashes)
        request.computed, request.offered, request.provided = count * self._block_size, count, 0
        request.passed = [self._first_needed(group, request.computed) for group in self._pool.groups]
        request.blocks = [
            array("i", [0] * first + [group.share(digest) for digest in hashes[first:count]])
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
        if not all(pool.make_free(group, count + spare, spare_cached=self.policy.keeps) for group, count in wanted):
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
        if request.hashes is not None and request.salt == self.policy.salt and count > request.offered:
            hashes = self._hashes(request, count)
            for group, table, first in zip(self._pool.groups, request.blocks, request.passed, strict=True):
                for index in range(max(first, request.offered), count):
                    group.cache(table[index], hashes[index])
            request.offered = count

    def release(self, request: Request) -> None:
        if self.policy.keeps or request.needs_steps:
            self.offer(request)
        for group in self._pool.groups:
            held = request.blocks[group.index][request.passed[group.index] :]
            group.give_back(held[::-1])  # The end of a prefix is the least likely to be shared.
        request.blocks, request.computed = [], 0

    def _slide(self, request: Request, group: BlockGroup) -> int:
        """Give back the blocks that have left the window. Returns the index of the first that has not."""
        passed, first = request.passed[group.index], self._first_needed(group, request.computed)
        if first > passed:
            if self.policy.keeps:
                self.offer(request)
            request.passed[group.index] = first
            group.give_back(request.blocks[group.index][passed:first])
        return first

    def _window(self, group: BlockGroup) -> int | None:
        return group.window if self.policy.slides else None

    def _first_needed(self, group: BlockGroup, position: int) -> int:
        window = self._window(group)
        return 0 if window is None else max(position + 1 - window, 0) // self._block_size

    def _hashes(self, request: Request, count: int) -> list[bytes]:
        if request.hashes is None:
            return []
        self.policy.extend_hashes(request.hashes, request.tokens, request.prompt_length, self._block_size, count)
        return request.hashes[:count]

    def _longest_cached(self, hashes: list[bytes]) -> int:
        """The most blocks after which every group has all that the next token attends to."""
        groups = self._pool.groups
        usable = zip(*(self._usable_ends(group, hashes) for group in groups), strict=True)
        return max((count for count, found in enumerate(usable, 1) if all(found)), default=0)

    def _usable_ends(self, group: BlockGroup, hashes: list[bytes]) -> Iterator[bool]:
        run_start = 0
        for count, digest in enumerate(hashes, 1):
            run_start = run_start if digest in group.cached else count
            yield run_start < count and run_start <= self._first_needed(group, count * self._block_size)
