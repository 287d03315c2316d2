"""How a tensor is divided between ranks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from torch import Tensor

#: Kernels read rows fastest when their length is a multiple of this.
_ALIGNMENT = 8


@dataclass(frozen=True)
class Split:
    """Each rank holds some ranges of the dimension `dim`, end to end. Ranks may hold copies of the same range."""

    dim: int
    length: int
    #: By rank. One that reaches past `length` is padded with zeros.
    ranges: tuple[tuple[range, ...], ...]

    @classmethod
    def evenly(cls, length: int, ranks: int, dim: int = 0) -> Self:
        """As evenly as it goes."""
        if length < ranks:
            raise ValueError(f"A size of {length} cannot be split between {ranks} ranks.")
        unit = 1 if length % ranks == 0 or length < 8 * _ALIGNMENT * ranks else math.gcd(length, _ALIGNMENT)
        bounds = [length // unit * rank // ranks * unit for rank in range(ranks + 1)]
        return cls(dim, length, tuple((range(*pair),) for pair in pairwise(bounds)))

    @classmethod
    def padded(cls, length: int, ranks: int) -> Self:
        """Into equal parts, as gathering them needs."""
        part = math.ceil(length / (ranks * _ALIGNMENT)) * _ALIGNMENT
        return cls(0, length, tuple((range(rank * part, (rank + 1) * part),) for rank in range(ranks)))

    @classmethod
    def by_heads(cls, heads: int, head_dim: int, ranks: int) -> Self:
        """Whole heads. With fewer heads than ranks, neighbouring ranks share a copy of one."""
        if heads % ranks and ranks % heads:
            raise ValueError(f"{heads} heads cannot be split between {ranks} ranks.")
        starts, width = (rank * heads // ranks * head_dim for rank in range(ranks)), max(heads // ranks, 1) * head_dim
        return cls(0, heads * head_dim, tuple((range(start, start + width),) for start in starts))

    @classmethod
    def packed(cls, parts: Sequence["Split"]) -> Self:
        """For projections that are packed end to end, each with a split of its own."""
        offsets = [sum(part.length for part in parts[:index]) for index in range(len(parts))]
        ranges = (
            tuple(range(r.start + at, r.stop + at) for own, at in zip(shares, offsets, strict=True) for r in own)
            for shares in zip(*(part.ranges for part in parts), strict=True)
        )
        return cls(parts[0].dim, sum(part.length for part in parts), tuple(ranges))

    def width(self, rank: int) -> int:
        return sum(map(len, self.ranges[rank]))

    def spans(self, rank: int) -> Iterator[tuple[int, int, int]]:
        """For each of the rank's ranges, without padding: its start in the whole and in the shard, and its length."""
        offset = 0
        for span in self.ranges[rank]:
            if span.start < self.length:
                yield span.start, offset, min(span.stop, self.length) - span.start
            offset += len(span)

    def holders(self, start: int) -> list[int]:
        """The ranks that hold the range which begins at `start`."""
        return [rank for rank, spans in enumerate(self.ranges) if any(span.start == start for span in spans)]

    def resized(self, tensor: Tensor, length: int) -> tuple[int, ...]:
        return (*tensor.shape[: self.dim], length, *tensor.shape[self.dim + 1 :])

    def cut(self, whole: Tensor, rank: int) -> Tensor:
        """A copy of the rank's shard."""
        shard = whole.new_zeros(self.resized(whole, self.width(rank)))
        for start, offset, length in self.spans(rank):
            shard.narrow(self.dim, offset, length).copy_(whole.narrow(self.dim, start, length))
        return shard

    def paste(self, whole: Tensor, shard: Tensor, rank: int) -> None:
        for start, offset, length in self.spans(rank):
            whole.narrow(self.dim, start, length).copy_(shard.narrow(self.dim, offset, length))
