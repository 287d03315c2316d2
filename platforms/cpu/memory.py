"""Memory for kernels' outputs, handed out again once its tensor is gone."""

import math
import threading
import weakref
from collections import defaultdict

import torch
from torch import Tensor


class _Block:
    def __init__(self, capacity: int) -> None:
        self.memory = torch.empty(capacity, dtype=torch.uint8, device="cpu").numpy().data
        #: The part that was last handed out, which lives as long as its tensor's storage.
        self.lease = weakref.ref(self.memory[:0])


class Pool:
    """Blocks of a power of two of bytes. Past `limit` bytes in all, it has no more to give."""

    def __init__(self, limit: float = math.inf) -> None:
        self._limit, self._lock = limit, threading.Lock()
        self.clear()

    def clear(self) -> None:
        """A block that is in use stays with its tensor."""
        self.size = 0
        self._blocks: defaultdict[int, list[_Block]] = defaultdict(list)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
        if not (size := math.prod(shape) * dtype.itemsize):
            return torch.empty(shape, dtype=dtype, device="cpu")
        with self._lock:
            blocks = self._blocks[capacity := 1 << (size - 1).bit_length()]
            for block in blocks:
                if block.lease() is None:
                    break
            else:
                if self.size + capacity > self._limit:
                    return None
                self.size += capacity
                blocks.append(block := _Block(capacity))
            # The tensor's storage ends with its own bytes, so saving it writes nothing that the block held before.
            block.lease = weakref.ref(lease := block.memory[:size])
        return torch.frombuffer(lease, dtype=dtype).view(shape)


#: The allocator gives large freed blocks back to the system, and a prefill would fault every page in for every layer.
scratch = Pool(limit=256 << 20)
#: Smaller ones it keeps.
MIN_SCRATCH_BYTES = 128 << 10
