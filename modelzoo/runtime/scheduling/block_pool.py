"""Who uses which block of the cache, which blocks hold a prefix worth finding again, and how large the cache is."""

import math
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from modelzoo.layers import PagedKVCache
from modelzoo.platforms import platform_for
from modelzoo.runtime.rank_group import RankGroup


@dataclass(frozen=True)
class Limits:
    block_size: int
    max_batch_tokens: int
    max_batch_sequences: int
    kv_cache_tokens: int | None
    memory_share: float
    context_length: int


class BlockGroup:
    """The blocks of one cache group. A cached block may have several users, and keeps its contents while it can."""

    def __init__(self, index: int, window: int | None) -> None:
        self.index = index
        self.window = window
        self.size = 0
        self._never_used_from = 0
        self._blank: list[int] = []
        self._other_users: Counter[int] = Counter()
        self._hashes: dict[int, bytes] = {}
        self.cached: dict[bytes, int] = {}
        #: Cached blocks that nobody uses, in the order in which they will be overwritten.
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def num_blank(self) -> int:
        return len(self._blank) + self.size - self._never_used_from

    @property
    def num_free(self) -> int:
        return self.num_blank + len(self._idle)

    def take(self, count: int) -> list[int]:
        blocks = self._blank[: -count - 1 : -1]
        del self._blank[len(self._blank) - len(blocks) :]
        first = self._never_used_from
        self._never_used_from = min(first + count - len(blocks), self.size)
        blocks += range(first, self._never_used_from)
        while len(blocks) < count:
            block, _ = self._idle.popitem(last=False)
            del self.cached[self._hashes.pop(block)]
            blocks.append(block)
        return blocks

    def cache(self, block: int, digest: bytes) -> None:
        if digest not in self.cached and block not in self._hashes:
            self.cached[digest], self._hashes[block] = block, digest

    def share(self, digest: bytes) -> int:
        """Become a user of the block with this hash."""
        block = self.cached[digest]
        if block in self._idle:
            del self._idle[block]
        else:
            self._other_users[block] += 1
        return block

    def give_back(self, blocks: Sequence[int]) -> None:
        """Of those that are cached, the first is overwritten first."""
        if not self._hashes and not self._other_users:
            self._blank += blocks
            return
        for block in blocks:
            if block in self._other_users:
                self._other_users[block] -= 1
                if not self._other_users[block]:
                    del self._other_users[block]
            elif block in self._hashes:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def forget_idle(self) -> None:
        for block in self._idle:
            del self.cached[self._hashes.pop(block)]
        self._blank += self._idle
        self._idle.clear()


class BlockPool:
    """Hands out a cache's blocks. Each group grows with demand, up to a number of tokens or a share of free memory."""

    def __init__(self, cache: PagedKVCache, limits: Limits, ranks: RankGroup) -> None:
        self._limits = limits
        self._ranks = ranks
        #: Counts the times that the cache's tensors have moved.
        self.version = 0
        self.replace(cache)

    def replace(self, cache: PagedKVCache) -> None:
        """Start again with an empty cache."""
        self.cache = cache
        self.groups = [BlockGroup(index, window) for index, window in enumerate(cache.windows)]
        self.forget_free_memory()

    def forget_free_memory(self) -> None:
        """Ask the device again when a limit is next needed."""
        self._max_sizes: list[int] | None = None

    def blocks_for(self, tokens: int) -> int:
        return math.ceil(tokens / self.cache.block_size)

    def fit(self, tokens: int, *, slides: bool) -> int:
        """The smaller of `tokens` and the longest sequence that the cache can grow to serve."""
        for group in self.groups:
            needed = self.blocks_for(tokens)
            if slides and group.window is not None:
                needed = min(needed, self.blocks_for(group.window) + 1)
            if self.reachable(group, needed) < needed:
                tokens = self.reachable(group, needed) * self.cache.block_size
        return tokens

    def reachable(self, group: BlockGroup, size: int) -> int:
        """The smaller of `size` and what the group can grow to."""
        if size <= group.size:
            return size
        if self._max_sizes is None:
            self._max_sizes = self._affordable_sizes()
        return min(size, max(group.size, self._max_sizes[group.index]))

    def make_free(self, group: BlockGroup, count: int, *, spare_cached: bool = False) -> bool:
        """Grow the group towards having `count` free blocks, or blank ones. Returns whether so many are free."""
        if (missing := count - (group.num_blank if spare_cached else group.num_free)) > 0:
            # By half at least, since each move means recording the graphs again.
            size = self.reachable(group, group.size + max(missing, group.size // 2))
            if size > group.size:
                self._grow(group, size)
        return count <= group.num_free

    def _affordable_sizes(self) -> list[int]:
        limits, cache = self._limits, self.cache
        if limits.kv_cache_tokens is not None:
            return [self.blocks_for(limits.kv_cache_tokens)] * len(self.groups)
        costs = [max(cache.bytes_per_block(group.index), 1) for group in self.groups]
        held = sum(cost * group.size for cost, group in zip(costs, self.groups, strict=True))
        budget = int(limits.memory_share * (self._ranks.free_memory(cache.device) + held))
        # A windowed group has use for only so much, and leaves the rest of its share to the others.
        sizes, cost_of_rest = [0] * len(costs), sum(costs)
        for group in sorted(self.groups, key=lambda group: group.window or math.inf):
            size = budget // cost_of_rest
            if group.window is not None:
                windows = limits.max_batch_sequences * (group.window + 2 * limits.block_size)
                size = min(size, self.blocks_for(max(windows + limits.max_batch_tokens, limits.context_length)))
            sizes[group.index] = size
            budget, cost_of_rest = budget - size * costs[group.index], cost_of_rest - costs[group.index]
        return sizes

    def _grow(self, group: BlockGroup, size: int) -> None:
        self.version += 1
        self.cache.grow(size, group.index)
        if group.size:
            platform_for(self.cache.device).release_memory()
        group.size = size
