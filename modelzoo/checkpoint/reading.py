"""Reading safetensors files: the headers first, so that every mismatch is found before any memory is taken."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm.auto import tqdm

from modelzoo.checkpoint.layout import Piece
from modelzoo.checkpoint.source import CheckpointError

_FLOAT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
#: Older checkpoints store these; they follow from the config.
_DERIVED_SUFFIXES = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
_NAMES_SHOWN = 6


class _Header(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: str


class StoredWeights:
    """The tensors in a checkpoint's files, by name."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._files = files
        self._headers: dict[str, _Header] = {}
        for file in files:
            with _opened(file) as shard:
                for name in shard.offset_keys():
                    if name in self._headers:
                        raise CheckpointError(f"{name} is in both {self._headers[name].file.name} and {file.name}.")
                    if not name.endswith(_DERIVED_SUFFIXES):
                        view = shard.get_slice(name)
                        self._headers[name] = _Header(file, tuple(view.get_shape()), view.get_dtype())

    @property
    def names(self) -> Collection[str]:
        return self._headers.keys()

    @property
    def dtype(self) -> torch.dtype | None:
        """That of the largest floating-point tensor."""
        floats = [header for header in self._headers.values() if header.dtype in _FLOAT_DTYPES]
        return _FLOAT_DTYPES[max(floats, key=lambda header: math.prod(header.shape)).dtype] if floats else None

    def are_equal(self, first: str, second: str) -> bool:
        with _opened(self._headers[first].file) as one, _opened(self._headers[second].file) as other:
            return torch.equal(one.get_tensor(first), other.get_tensor(second))

    def check(self, layout: Mapping[str, Piece], tensors: Mapping[str, Tensor]) -> None:
        """Refuse stored tensors whose dtype or shape does not fit their place in `layout`."""
        misshapen = []
        for name, piece in layout.items():
            header = self._headers[name]
            if tensors[piece.name].is_floating_point() and header.dtype not in _FLOAT_DTYPES:
                raise CheckpointError(
                    f"Quantized checkpoints are not supported, and {name} is stored as {header.dtype}."
                )
            if header.shape != piece.shape:
                misshapen.append(f"{name} is {list(header.shape)}, not {list(piece.shape)}")
        if misshapen:
            raise CheckpointError(f"The checkpoint's shapes do not fit the config: {listing(misshapen)}.")

    def load(self, layout: Mapping[str, Piece], tensors: Mapping[str, Tensor]) -> None:
        """Copy each stored tensor of `layout` to its place in `tensors`, with one file mapped at a time."""
        total = sum(piece.of(tensors[piece.name]).nbytes for piece in layout.values())
        with tqdm(total=total, desc="Loading weights", unit="B", unit_scale=True, leave=False, disable=None) as bar:
            for file in self._files:
                with _opened(file) as shard:
                    for name in shard.offset_keys():
                        if name in layout:
                            destination = layout[name].of(tensors[layout[name].name])
                            bar.update(destination.copy_(shard.get_tensor(name)).nbytes)


def listing(items: Collection[str]) -> str:
    """The first few of `items`, for a message."""
    shown = "; ".join(list(items)[:_NAMES_SHOWN])
    return shown if len(items) <= _NAMES_SHOWN else f"{shown}; and {len(items) - _NAMES_SHOWN} more"


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, framework="pt") as shard:
            yield shard
    except SafetensorError as error:
        raise CheckpointError(f"{file} is truncated or is not a safetensors file: {error}") from None
