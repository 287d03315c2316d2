"""Who may use which block of the cache, and how large the cache is."""

import math
from collections.abc import Sequence, Set

from modelzoo.layers import PagedKVCache
from modelzoo.platforms import platform_for


class BlockPool:
    """Hands out a cache's blocks. The cache grows with demand, up to a number of tokens or a share of free memory."""

    def __init__(self, cache: PagedKVCache, max_tokens: int | None, memory_share: float) -> None:
        self.cache = cache
        self._max_tokens = max_tokens
        self._memory_share = memory_share
        #: Counts the times that the cache's tensors have moved.
        self.version = 0
        self.reset()

    def reset(self, held: Set[int] = frozenset()) -> None:
        """Take back every block but those in `held`."""
        self._never_used_from = max(held, default=-1) + 1
        self._returned = [block for block in range(self._never_used_from) if block not in held]
        self._limit: int | None = None

    @property
    def num_free(self) -> int:
        return len(self._returned) + self.cache.num_blocks - self._never_used_from

    def blocks_for(self, tokens: int) -> int:
        return math.ceil(tokens / self.cache.block_size)

    def fit(self, tokens: int) -> int:
        """The smaller of `tokens` and what the cache can grow to hold."""
        if self.blocks_for(tokens) <= self.cache.num_blocks:
            return tokens
        return min(tokens, self._max_blocks() * self.cache.block_size)

    def make_free(self, count: int) -> bool:
        """Grow the cache towards having `count` free blocks. Returns whether it has them."""
        size = self.cache.num_blocks
        if count > self.num_free and size < self._max_blocks():
            # By half at least, since each move means recording the graphs again.
            self._grow(min(max(size + count - self.num_free, size + size // 2), self._max_blocks()))
        return count <= self.num_free

    def take(self, count: int) -> list[int]:
        reused = [self._returned.pop() for _ in range(min(count, len(self._returned)))]
        first = self._never_used_from
        self._never_used_from += count - len(reused)
        return [*reused, *range(first, self._never_used_from)]

    def give_back(self, blocks: Sequence[int]) -> None:
        self._returned.extend(reversed(blocks))

    def _max_blocks(self) -> int:
        if self._max_tokens is not None:
            return self.blocks_for(self._max_tokens)
        if self._limit is None:
            cache = self.cache
            affordable = platform_for(cache.device).free_memory(cache.device) // max(cache.bytes_per_block, 1)
            self._limit = max(cache.num_blocks, int(self._memory_share * (affordable + cache.num_blocks)))
        return self._limit

    def _grow(self, num_blocks: int) -> None:
        had_memory = self.cache.num_blocks > 0
        self.version += 1
        self.cache.grow(num_blocks)
        if had_memory:
            platform_for(self.cache.device).release_memory()
