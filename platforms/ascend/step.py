"""What Ascend's attention wants to know about a step, worked out once for all the layers."""

from functools import cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modelzoo.platforms.ascend import BLOCK_SIZE

#: The causal modes take a mask of this size, whatever the lengths.
_MASK_SIZE = 2048


class Call(NamedTuple):
    """The neighbouring sequences that one call of the operator serves from the cache."""

    rows: slice
    #: Counted from its first row.
    ends: list[int]
    lengths: list[int]
    block_table: Tensor


class Step(NamedTuple):
    """Lengths are on the host, as the operator demands, and come from there: nothing waits for the device."""

    #: The row after each sequence's last.
    ends: list[int]
    #: Of each sequence, cached tokens included.
    lengths: list[int]
    longest: int
    mask: Tensor
    #: For each cache group: the slots of the real tokens, and a dense block table.
    slots: list[Tensor]
    block_tables: list[Tensor]
    #: Whether it is a prefill with nothing cached, which need not read the cache.
    is_fresh: bool
    #: For each cache group that a layer has read.
    calls: dict[int, list[Call]]

    @classmethod
    def of_batch(cls, batch: Any) -> "Step":
        """From a finalized `RaggedBatch`."""
        spans = batch.sequences
        ends, lengths = [span.rows.stop for span in spans], [span.length for span in spans]
        longest = max(lengths, default=0)
        tables = batch.block_tables[:, : len(spans), : -(-longest // batch.cache.block_size)]
        return cls(
            ends,
            lengths,
            longest,
            _causal_mask(batch.cache.device),
            list(batch.slots[:, : batch.num_tokens]),
            [table.contiguous() for table in tables],
            is_fresh=batch.num_fresh == len(spans),
            calls={},
        )

    @classmethod
    def of_rectangle(cls, sequences: int, length: int, device: torch.device) -> "Step":
        """Sequences of one length, with no cache."""
        lengths = [length] * sequences
        return cls(list(accumulate(lengths)), lengths, length, _causal_mask(device), [], [], is_fresh=True, calls={})

    def calls_for(self, group: int, num_blocks: int) -> list[Call]:
        """A call's sequences may not add up to more blocks than the cache has, though they share them."""
        if group not in self.calls:
            firsts, total = [0], 0
            for index, length in enumerate(self.lengths):
                blocks = -(-length // BLOCK_SIZE)
                if index and total + blocks > num_blocks:
                    firsts.append(index)
                    total = 0
                total += blocks
            self.calls[group] = [self._call(group, *span) for span in pairwise([*firsts, len(self.lengths)])]
        return self.calls[group]

    def _call(self, group: int, first: int, stop: int) -> Call:
        start = self.ends[first - 1] if first else 0
        ends, table = [end - start for end in self.ends[first:stop]], self.block_tables[group][first:stop]
        return Call(slice(start, self.ends[stop - 1]), ends, self.lengths[first:stop], table)


def why_unprepared(batch: Any) -> str | None:
    return None if isinstance(batch.platform_data, Step) else "the batch was finalized for another platform"


@cache
def _causal_mask(device: torch.device) -> Tensor:
    """True hides a key, the reverse of PyTorch's attention."""
    positions = torch.arange(_MASK_SIZE, device=device)
    return positions > positions[:, None]
