"""Running recorded launches one after another, with no Python between them."""

import ctypes
from typing import Any

import numpy as np

from modelzoo.platforms.cpu.launch import Kernel, Longs, parallel_for
from modelzoo.platforms.cpu.simd import call_parallel_for

_FIELDS = 5


@Kernel
def _replay_kernel(first: int, stop: int, launches: Longs, function: int) -> None:
    for at in range(first * _FIELDS, stop * _FIELDS, _FIELDS):
        call_parallel_for(
            function, launches[at], launches[at + 1], launches[at + 2], launches[at + 3], launches[at + 4]
        )


class Launches:
    def __init__(self, launches: list[tuple[Any, ...]]) -> None:
        """Each is what `parallel_for` was given."""
        self._arguments = [ctypes.create_string_buffer(launch[-1]) for launch in launches]
        rows = [(*launch[:-1], ctypes.addressof(kept)) for launch, kept in zip(launches, self._arguments, strict=True)]
        self._table = np.array(rows, np.int64)
        function = ctypes.cast(parallel_for, ctypes.c_void_p).value
        self._run = _replay_kernel.bound(len(launches), self._table.ctypes.data, function)

    def __call__(self) -> None:
        self._run()
