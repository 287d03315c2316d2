"""Host buffers for copies that the host does not wait for."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from modelzoo.platforms import platform_for


class PinnedBuffers:
    """Two pinned int32 buffers used in turn, so that the host fills one while the device reads the other."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._device = device
        self._platform = platform_for(device)
        pinned = self._platform.asynchronous
        self._buffers = deque(torch.empty(size, dtype=torch.int32, device="cpu", pin_memory=pinned) for _ in range(2))
        self._copied: deque[torch.Event | None] = deque([None, None])

    @contextmanager
    def borrow(self) -> Iterator[tuple[Tensor, np.ndarray]]:
        """A buffer, as a tensor and an array, that no copy is reading. Start its copies inside the block."""
        self._buffers.rotate()
        self._copied.rotate()
        if self._copied[0] is not None:
            self._copied[0].synchronize()
        try:
            yield self._buffers[0], self._buffers[0].numpy()
        finally:
            self._copied[0] = self._platform.record_event(self._device)
