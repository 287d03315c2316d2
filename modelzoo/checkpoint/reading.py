"""Reading weights from files or memory: shapes first, so that every mismatch is found before anything is copied."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm.auto import tqdm

from modelzoo.checkpoint.layout import Naming, Piece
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
    """A checkpoint's tensors, under the names that `naming` saves them with."""

    def __init__(self, source: Sequence[Path] | Mapping[str, Tensor], naming: Naming) -> None:
        self._headers: dict[str, _Header] = {}
        for header in _headers(source):
            name = naming.read_name(header.key)
            if name in self._headers:
                raise CheckpointError(f"The checkpoint holds {name} twice.")
            self._headers[name] = header

    @property
    def names(self) -> Collection[str]:
        return self._headers.keys()

    @property
    def dtype(self) -> torch.dtype | None:
        """That of the largest floating-point tensor."""
        floats = {math.prod(h.shape): h.dtype for h in self._headers.values() if isinstance(h.dtype, torch.dtype)}
        return floats[max(floats)] if floats else None

    def are_equal(self, first: str, second: str) -> bool:
        return torch.equal(*(stored[...] for _, stored in self._open({first, second})))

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
                tensor, split = tensors[piece.name], splits.get(piece.name)
                for index, view in [(..., piece.of(tensor))] if split is None else piece.within(tensor, split, rank):
                    view.copy_(stored[index])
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
            with _opened(file) as shard:
                yield from ((name, shard.get_slice(self._headers[name].key)) for name in members)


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
        with _opened(file) as shard:
            for key in shard.offset_keys():
                view = shard.get_slice(key)
                yield _Header(file, key, tuple(view.get_shape()), _FLOAT_DTYPES.get(view.get_dtype(), view.get_dtype()))


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, framework="pt") as shard:
            yield shard
    except SafetensorError as error:
        raise CheckpointError(f"{file} is truncated or is not a safetensors file: {error}") from None
