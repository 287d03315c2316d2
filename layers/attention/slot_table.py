"""The layout of token attention's scores: one column for each pair of a query and a key that it sees."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class SlotTable:
    """Says what each column of a `[heads, cached tokens]` tensor stands for. Each query's columns are adjacent."""

    #: `[queries + 1]`: query `i` has the columns from `starts[i]` up to `starts[i + 1]`, oldest key first.
    starts: Tensor
    #: `[columns]`: the query that the column belongs to.
    queries: Tensor
    #: `[columns]`: the cache slot that holds its key and value.
    slots: Tensor
    #: `[columns]`: its key's position in the sequence, counted from the first real token.
    positions: Tensor
    #: `[queries]`: each query's own position.
    query_positions: Tensor

    @classmethod
    def for_decode(cls, slots: Tensor, lengths: Tensor) -> "SlotTable":
        """One query per sequence, which sees the first `lengths[i]` of the slots in row `i` of `slots`."""
        lengths = lengths.long()
        first = torch.arange(len(slots), device=slots.device) * slots.shape[1]
        return cls.of_ranges(slots.flatten(), first, lengths, lengths - 1)

    @classmethod
    def of_ranges(
        cls, slots: Tensor, first: Tensor, counts: Tensor, query_positions: Tensor, columns: int | None = None
    ) -> "SlotTable":
        """Query `i` sees `counts[i]` entries of `slots` from `first[i]` on, the last at its own position.

        Giving `columns`, the sum of the counts, spares a wait for the device.
        """
        starts = torch.cat((counts.new_zeros(1), counts.cumsum(0)))
        queries = torch.repeat_interleave(counts, output_size=columns)
        offsets = torch.arange(queries.shape[0], device=slots.device) - starts[queries]
        positions = (query_positions - counts + 1)[queries] + offsets
        return cls(starts, queries, slots[first[queries] + offsets], positions, query_positions)

    @property
    def num_queries(self) -> int:
        return self.query_positions.shape[0]

    def sum_per_query(self, values: Tensor) -> Tensor:
        """Each column's entry replaced by the sum over its query's columns; divide by it to renormalise."""
        sums = values.new_zeros(values.shape[0], self.num_queries).index_add(1, self.queries, values)
        return sums[:, self.queries]
