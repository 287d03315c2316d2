"""Reading weights from files or memory: shapes first, so that every mismatch is found before anything is copied."""

import math
import pickle
import struct
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm.auto import tqdm

from modelzoo.checkpoint.layout import Piece
from modelzoo.checkpoint.source import CheckpointError
from modelzoo.layers import Split

_FLOAT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
_NAMES_SHOWN = 6


class _Header(NamedTuple):
    #: Its file's path, or the tensor itself if that is in memory.
    place: Path | Tensor
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype | str


class StoredWeights:
    """A checkpoint's tensors, by name. `respell` turns the list of its keys into those names."""

    def __init__(
        self, source: Sequence[Path] | Mapping[str, Tensor], respell: Callable[[list[str]], list[str]] = list
    ) -> None:
        self._headers: dict[str, _Header] = {}
        headers = list(_headers(source))
        for name, header in zip(respell([header.key for header in headers]), headers, strict=True):
            if name in self._headers:
                raise CheckpointError(f"The checkpoint holds {name} twice.")
            self._headers[name] = header

    @property
    def names(self) -> Collection[str]:
        return self._headers.keys()

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: header.shape for name, header in self._headers.items()}

    @property
    def dtype(self) -> torch.dtype | None:
        """That of the largest floating-point tensor."""
        floats = {math.prod(h.shape): h.dtype for h in self._headers.values() if h.dtype in _FLOAT_DTYPES.values()}
        return floats[max(floats)] if floats else None  # type: ignore[return-value]

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, stored[...]) for name, stored in self._open(self.names))

    def put(self, name: str, tensor: Tensor) -> None:
        """Read `tensor` in place of what is stored under `name`."""
        (self._headers[name],) = _headers({name: tensor})

    def share(self, names: Sequence[str]) -> None:
        """Give those of `names` that are absent the tensor of one that is stored."""
        for header in [self._headers[name] for name in names if name in self._headers][:1]:
            self._headers = dict.fromkeys(names, header) | self._headers

    def are_equal(self, first: str, second: str) -> bool:
        one, other = (stored[...] for _, stored in self._open({first, second}))
        return one.shape == other.shape and torch.equal(one, other)

    def check(self, layout: Mapping[str, Piece], tensors: Mapping[str, Tensor]) -> None:
        """Refuse stored tensors whose dtype or shape does not fit their place in `layout`."""
        misshapen = []
        for name, piece in layout.items():
            header = self._headers[name]
            if tensors[piece.name].is_floating_point() and header.dtype not in _FLOAT_DTYPES.values():
                raise CheckpointError(
                    f"Quantized checkpoints are not supported, and {name} is stored as {header.dtype}."
                )
            if header.shape != piece.shape:
                misshapen.append(f"{name} is {list(header.shape)}, not {list(piece.shape)}")
        if misshapen:
            raise CheckpointError(f"The checkpoint's shapes do not fit the config: {listing(misshapen)}.")

    def load(
        self, layout: Mapping[str, Piece], tensors: Mapping[str, Tensor], splits: Mapping[str, Split], rank: int
    ) -> None:
        """Copy each stored tensor of `layout` to its place in `tensors`; with a split, only this rank's slices."""
        total = sum(math.prod(piece.shape) for piece in layout.values())
        hidden = True if rank else None
        with tqdm(
            total=total, desc="Loading weights", unit="", unit_scale=True, delay=0.5, leave=False, disable=hidden
        ) as bar:
            for name, stored in self._open(layout):
                piece = layout[name]
                for index, view in piece.within(tensors[piece.name], splits.get(piece.name), rank):
                    view.copy_(stored[index or ...])
                bar.update(math.prod(piece.shape))

    def _open(self, names: Collection[str]) -> Iterator[tuple[str, Any]]:
        """Something to index for each tensor's values, in the order of the files, with one mapped at a time."""
        by_file: dict[Path, list[str]] = {}
        for name, header in self._headers.items():
            if name in names and isinstance(header.place, Path):
                by_file.setdefault(header.place, []).append(name)
            elif name in names and isinstance(header.place, Tensor):
                yield name, header.place.detach()
        for file, members in by_file.items():
            with _opened(file) as (_, find):
                yield from ((name, find(self._headers[name].key)) for name in members)


def listing(items: Collection[str]) -> str:
    """The first few of `items`, for a message."""
    shown = "; ".join(list(items)[:_NAMES_SHOWN])
    return shown if len(items) <= _NAMES_SHOWN else f"{shown}; and {len(items) - _NAMES_SHOWN} more"


def _headers(source: Sequence[Path] | Mapping[str, Tensor]) -> Iterator[_Header]:
    if isinstance(source, Mapping):
        for key, tensor in source.items():
            if not isinstance(tensor, Tensor) or tensor.is_meta:
                raise CheckpointError(f"{key} must be a tensor that holds values.")
            yield _Header(tensor, key, tuple(tensor.shape), tensor.dtype)
        return
    for file in source:
        with _opened(file) as (keys, find):
            for key, view in zip(keys, map(find, keys), strict=True):
                if isinstance(view, Tensor):
                    yield _Header(file, key, tuple(view.shape), view.dtype)
                else:
                    dtype = view.get_dtype()
                    yield _Header(file, key, tuple(view.get_shape()), _FLOAT_DTYPES.get(dtype, dtype))


@contextmanager
def _opened(file: Path) -> Iterator[tuple[list[str], Callable[[str], Any]]]:
    """A file's keys, and what gives something to index for each."""
    if file.suffix == ".bin":
        tensors = _unpickled(file)
        yield list(tensors), lambda key: tensors[key].detach()
        return
    try:
        with safe_open(file, framework="pt") as shard:
            yield shard.offset_keys(), shard.get_slice
    except SafetensorError as error:
        raise CheckpointError(f"{file} is truncated or is not a safetensors file: {error}") from None


def _unpickled(file: Path) -> dict[str, Tensor]:
    try:
        # Files from before PyTorch 1.6 are no archives, and cannot be mapped.
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError:
        raise CheckpointError(f"{file} is damaged or holds more than weights, and code in it is never run.") from None
    except (EOFError, LookupError, OSError, RuntimeError, ValueError, struct.error) as error:
        raise CheckpointError(f"{file} is truncated or is not a PyTorch file: {error}") from None
    if not isinstance(content, dict) or not all(isinstance(value, Tensor) for value in content.values()):
        raise CheckpointError(f"{file} must hold only a state dict: tensors by name.")
    return content
