"""Compiling kernels, and running them on PyTorch's own threads, so that there is only one pool."""

import ctypes
import hashlib
import logging
import math
import struct
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any, get_type_hints

import numba
import torch
from numba.core import event, types
from torch import Tensor

from modelzoo.platforms.cpu import recording
from modelzoo.platforms.cpu.conversions import BFLOAT16, FLOAT16, FLOAT32
from modelzoo.platforms.cpu.disk_cache import cached_cfunc
from modelzoo.platforms.cpu.memory import MIN_SCRATCH_BYTES, scratch
from modelzoo.platforms.launching.repeats import Launch, noted

logger = logging.getLogger(__name__)

#: Floats of any dtype, or none: an address with the dtype's code in its top byte.
Data = Annotated[int, types.int64]
#: Floats of the dtype that the kernel is compiled for.
Typed = Annotated[Any, "typed"]
Floats = Annotated[Any, FLOAT32]
Ints = Annotated[Any, types.CPointer(types.int32)]
Longs = Annotated[Any, types.CPointer(types.int64)]

CODE_SHIFT = 56
BFLOAT16_CODE, FLOAT16_CODE, FLOAT32_CODE = 1, 2, 3
_TAGS = {
    torch.bfloat16: BFLOAT16_CODE << CODE_SHIFT,
    torch.float16: FLOAT16_CODE << CODE_SHIFT,
    torch.float32: FLOAT32_CODE << CODE_SHIFT,
}
_NO_TAGS = dict.fromkeys((*_TAGS, torch.int32, torch.int64), 0)
_POINTERS = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float32: FLOAT32}
_SCALARS = {int: (types.int64, "q"), bool: (types.int64, "q"), float: (types.float32, "f")}
#: Fewer elements than this are not worth waking the other threads for.
_GRAIN = 32768
#: Numba notices a change only to the file that defines a kernel, and not to its helpers.
_SOURCE_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()

_TASKS = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
# PyTorch's stable C interface. The call releases the GIL.
parallel_for = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__).torch_parallel_for
parallel_for.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p]

helper: Callable[[Callable[..., Any]], Any] = numba.njit(
    error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True
)
#: For a helper that is too long to be copied into each of its callers.
routine: Callable[[Callable[..., Any]], Any] = numba.njit(
    error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
)


def _entry(first: int, stop: int, arguments: Any) -> None:
    body(first, stop, *arguments[0])  # type: ignore[name-defined]  # noqa: F821


class Kernel:
    """Decorates a function that does a launch's tasks from `first` to `stop`. Its pointers come before its numbers."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._hints = hints = list(get_type_hints(function, include_extras=True).values())[2:-1]
        self._pack = struct.Struct("".join(_SCALARS.get(hint, (None, "q"))[1] for hint in hints) + "0q").pack
        self._tags = [_TAGS if hint == Data else _NO_TAGS for hint in hints if hint not in _SCALARS]
        self._typed = hints.index(Typed) if Typed in hints else None
        self._compiled: dict[torch.dtype | None, Any] = {}

    def launch(self, tasks: int, elements_each: int, tensors: tuple[Any, ...], *numbers: float) -> None:
        dtype = None if self._typed is None else tensors[self._typed].dtype
        call = (0, tasks, _GRAIN // (elements_each or 1), (self._compiled.get(dtype) or self._compile(dtype)).address)
        pointers = [0 if t is None else t.data_ptr() + tags[t.dtype] for t, tags in zip(tensors, self._tags)]  # noqa: B905
        parallel_for(*call, packed := self._pack(*pointers, *numbers))
        if recording.tape is not None:
            recording.tape.add_launch(*call, packed)
        elif noted.launches is not None:
            given, pack = {place: tensor for place, tensor in enumerate(tensors) if tensor is not None}, self._pack
            for place, tensor in given.items():
                pointers[place] -= tensor.data_ptr()
            # Waking no other thread, a small launch has no need of PyTorch.
            run = partial(_TASKS(call[3]), 0, tasks) if tasks <= max(call[2], 1) else partial(parallel_for, *call)
            noted.launches.append(Launch(lambda *arguments: run(pack(*arguments)), [*pointers, *numbers], given))

    def bound(self, tasks: int, *arguments: Any) -> Callable[[], None]:
        """A call that does all the tasks on the calling thread, which is then free to launch other kernels."""
        compiled = self._compiled.get(None) or self._compile(None)
        return partial(_TASKS(compiled.address), 0, tasks, self._pack(*arguments))

    def _compile(self, dtype: torch.dtype | None) -> Any:
        kinds = [_SCALARS[hint][0] if hint in _SCALARS else hint.__metadata__[0] for hint in self._hints]
        arguments = types.Tuple([_POINTERS[dtype] if kind == "typed" and dtype else kind for kind in kinds])
        name = self._function.__name__.strip("_").removesuffix("_kernel")
        label = name if dtype is None else f"{name}_{str(dtype).removeprefix('torch.')}"
        # With a closure instead of its own globals, Numba would never find the entry in its cache.
        entry = FunctionType(_entry.__code__, {"__name__": __name__, "body": routine(self._function)})
        entry.__qualname__ = f"{label}_{_SOURCE_DIGEST[:12]}"
        signature = types.void(types.int64, types.int64, types.CPointer(arguments))
        with event.install_listener("numba:compile", _announcement):
            compiled = cached_cfunc(entry, signature)
        _announcement.is_due = False
        return self._compiled.setdefault(dtype, compiled)


class _Announcement(event.Listener):
    """Speaks only before the process's first kernel. A later one may be needed in the middle of a streamed answer."""

    is_due = True

    def on_start(self, _: object) -> None:
        if self.is_due:
            logger.warning("Compiling the CPU kernels. Later runs load them from disk.")
        self.is_due = False

    def on_end(self, _: object) -> None:
        """Only the start is announced."""


_announcement = _Announcement()


def empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
    """A kernel's output. A large one, and any within a graph, takes the place of one that is no longer used."""
    dtype = dtype or like.dtype
    if recording.tape is not None:
        return recording.tape.memory.take(shape, dtype)
    kept = scratch.take(shape, dtype) if math.prod(shape) * dtype.itemsize >= MIN_SCRATCH_BYTES else None
    return like.new_empty(shape, dtype=dtype) if kept is None else kept


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
