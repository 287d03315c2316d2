"""What Ascend's attention wants to know about a step, worked out once for all the layers."""

from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

#: The causal modes take a mask of this size, whatever the lengths.
_MASK_SIZE = 2048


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
        )

    @classmethod
    def of_rectangle(cls, sequences: int, length: int, device: torch.device) -> "Step":
        """Sequences of one length, with no cache."""
        lengths = [length] * sequences
        return cls(list(accumulate(lengths)), lengths, length, _causal_mask(device), [], [], is_fresh=True)


def why_unprepared(batch: Any) -> str | None:
    return None if isinstance(batch.platform_data, Step) else "the batch was finalized for another platform"


@cache
def _causal_mask(device: torch.device) -> Tensor:
    """True hides a key, the reverse of PyTorch's attention."""
    positions = torch.arange(_MASK_SIZE, device=device)
    return positions > positions[:, None]
