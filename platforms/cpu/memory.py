"""Memory for kernels' outputs, handed out again once its tensor is gone."""

import math
import weakref
from collections import defaultdict

import torch
from torch import Tensor


class Pool:
    """Blocks of a power of two of bytes. Past `limit` bytes in all, it has no more to give."""

    def __init__(self, limit: float = math.inf) -> None:
        self._limit = limit
        self.clear()

    def clear(self) -> None:
        """A block that is in use stays with its tensor."""
        self._blocks: list[Tensor] = []
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
        size = math.prod(shape) * dtype.itemsize
        free = self._free[capacity := 1 << (size - 1).bit_length()]
        try:
            block = free.pop()
        except IndexError:
            if capacity + sum(map(len, self._blocks)) > self._limit:
                return None
            self._blocks.append(block := torch.empty(capacity, dtype=torch.uint8, device="cpu"))
        # The tensor's storage ends with its own bytes, so saving it writes nothing that the block held before.
        lease = block.numpy()[:size]
        weakref.finalize(lease, free.append, block)
        return torch.from_numpy(lease).view(dtype).view(shape)


#: The allocator gives large freed blocks back to the system, and a prefill would fault every page in for every layer.
scratch = Pool(limit=256 << 20)
#: Smaller ones it keeps.
MIN_SCRATCH_BYTES = 128 << 10
