"""How a step's tokens are laid out: in a padded rectangle, or packed end to end over a paged cache."""

import copy
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from modelzoo.layers.state.kv_cache import PagedKVCache
from modelzoo.layers.state.shape import StepShape
from modelzoo.platforms import platform_for
from modelzoo.platforms.memory.pinned import PinnedBuffers

#: Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes: four of our integers.
_ALIGNMENT = 4
_TOKEN_FIELDS = 4
_SEQUENCE_FIELDS = 3
_COUNTERS = 1024


@dataclass(frozen=True)
class PaddedBatch:
    """Which tokens of a `[batch, tokens]` rectangle belong together.

    `documents` numbers each token's document from 0, or is -1 for padding. A token attends to the earlier tokens of
    its document. Nothing attends to padding, which itself looks at document 0, as in transformers.
    """

    documents: Tensor


class SequenceSpan(NamedTuple):
    """A sequence's share of a step: `new_length` rows from `start`, after `cached_length` tokens already cached."""

    start: int
    new_length: int
    cached_length: int
    prompt_length: int
    #: Its blocks, for each cache group.
    blocks: Sequence[Sequence[int]]

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + self.new_length)

    @property
    def length(self) -> int:
        return self.cached_length + self.new_length


class RaggedBatch:
    """One step's sequences, packed with no padding between them. Fill it with `clear`, `insert_sequence`, `finalize`.

    After `finalize`, these int32 tensors are on the cache's device, at addresses that depend only on the batch's size:

    - per token: `token_ids`, `positions`, `token_to_sequence` (-1 for padding), `rope_lengths`, and
      `slots` `[groups, tokens]` (-1 for padding);
    - per sequence: `starts`, `new_lengths`, `cached_lengths`, and `block_tables` `[groups, max_sequences, blocks]`.

    `sequences`, `num_sequences`, `num_tokens` and `max_new_length` come from the host and never wait for the device.
    """

    token_ids: Tensor
    positions: Tensor
    token_to_sequence: Tensor
    #: The length that picks a token's rotary frequencies: its prompt's, or past the prompt its own position plus one.
    rope_lengths: Tensor
    slots: Tensor
    #: Its rows, which every layer would otherwise index for itself.
    group_slots: tuple[Tensor, ...]
    starts: Tensor
    new_lengths: Tensor
    cached_lengths: Tensor

    def __init__(self, cache: PagedKVCache, max_tokens: int, max_sequences: int, max_length: int) -> None:
        self.cache = cache
        self.max_tokens = max_tokens
        self.max_sequences = max_sequences
        self.max_length = max_length
        #: Set while a graph is recorded, when reading a host value is an error: the graph would freeze it.
        self.capturing = False
        self.host_reads = self._num_attributes = 0
        self._groups = len(cache.windows)
        fields_size = self._fields_size(max_tokens, max_sequences)
        table_shape = (self._groups, _aligned(max_sequences), math.ceil(max_length / cache.block_size))
        self._fields = torch.zeros(fields_size, dtype=torch.int32, device=cache.device)
        self.block_tables = torch.zeros(table_shape, dtype=torch.int32, device=cache.device)
        #: Zeros on which a kernel's programs count each other in, and which it leaves zero.
        self.counters = torch.zeros(_COUNTERS, dtype=torch.int32, device=cache.device)
        self._pinned = PinnedBuffers(fields_size + self.block_tables.numel(), cache.device)
        self._view_sizes = (-1, -1)
        #: In a step that may become a graph: the bounds that launches go by.
        self.shape: StepShape | None = None
        self.clear()

    def clear(self, *, all_logits: bool = False) -> None:
        """Start a step. With `all_logits` it wants logits for every token, not for each sequence's last alone."""
        self.all_logits = all_logits
        self.finalized = False
        self.platform_data: Any = None
        self._token_ids = array("I")
        self._sequences: list[SequenceSpan] = []

    def insert_sequence(
        self,
        token_ids: Sequence[int],
        blocks: Sequence[Sequence[int]],
        *,
        cached_length: int = 0,
        prompt_length: int | None = None,
    ) -> None:
        """Add the tokens that follow `cached_length` cached ones. On an error, the batch stays as it was.

        `blocks` lists, for each cache group, the blocks that hold the sequence, new tokens included. Give
        `prompt_length` when the prompt does not end with these tokens.
        """
        start, new_length = len(self._token_ids), len(token_ids)
        length = cached_length + new_length
        needed = math.ceil(length / self.cache.block_size)
        if new_length == 0 or cached_length < 0:
            raise ValueError("A sequence needs at least one new token and a cached_length of 0 or more.")
        if start + new_length > self.max_tokens:
            raise ValueError(f"{start + new_length} tokens exceed the batch's max_tokens of {self.max_tokens}.")
        if len(self._sequences) == self.max_sequences:
            raise ValueError(f"The batch already holds its max_sequences of {self.max_sequences}.")
        if length > self.max_length:
            raise ValueError(f"A sequence of {length} tokens exceeds the batch's max_length of {self.max_length}.")
        if len(blocks) != self._groups or any(not hasattr(table, "__len__") or len(table) < needed for table in blocks):
            raise ValueError(f"{length} tokens need a list of {needed} blocks for each of {self._groups} cache groups.")
        span = SequenceSpan(start, new_length, cached_length, prompt_length or length, [t[:needed] for t in blocks])
        self._token_ids += array("I", token_ids if isinstance(token_ids, array) else list(token_ids))
        self._sequences.append(span)
        self.finalized = False

    def finalize(self, pad_to: int | StepShape | None = None) -> None:
        """Start copying the batch to the device. `pad_to` adds padding rows, and as many empty sequences as fit."""
        self.shape = shape = pad_to if isinstance(pad_to, StepShape) else None
        real_tokens, real_sequences = len(self._token_ids), len(self._sequences)
        tokens = real_tokens if pad_to is None else pad_to if isinstance(pad_to, int) else pad_to.tokens
        if not real_tokens <= tokens <= self.max_tokens:
            raise ValueError(f"pad_to must be from {real_tokens} to the batch's max_tokens of {self.max_tokens}.")
        sequences = shape.sequences if shape else min(real_sequences + tokens - real_tokens, self.max_sequences)
        fields_size = self._fields_size(tokens, sequences)
        width = max((len(span.blocks[0]) for span in self._sequences), default=0)

        with self._pinned.borrow() as (host, values):
            tables = slice(fields_size, fields_size + self._groups * real_sequences * width)
            table_shape = (self._groups, real_sequences, width)
            values[: tables.stop] = 0
            self._fill(*self._split(values, tokens, sequences), values[tables].reshape(table_shape))
            self._fields[:fields_size].copy_(host[:fields_size], non_blocking=True)
            self.block_tables[:, :real_sequences, :width].copy_(host[tables].view(table_shape), non_blocking=True)

        if self._view_sizes != (tokens, sequences):
            self._show(*self._split(self._fields, tokens, sequences))
            self._view_sizes = (tokens, sequences)
        #: Whether every sequence brings one token, so that row `i` is sequence `i`.
        self.is_decode = real_tokens == real_sequences
        self._context_slots: dict[int, list[Tensor]] = {}
        self.finalized = True
        self.platform_data = platform_for(self.cache.device).prepare_step(self)
        self._num_attributes = self._num_attributes or len(vars(self))

    def carries_extras(self) -> bool:
        """Whether code has left attributes of its own on it, for later layers."""
        return len(vars(self)) != self._num_attributes

    def without_padding(self) -> "RaggedBatch":
        """The same step in the same memory, for code that must see only real rows."""
        real = self.num_tokens, self.num_sequences
        if real == self._view_sizes:
            return self
        narrowed, (per_token, per_sequence) = copy.copy(self), self._split(self._fields, *self._view_sizes)
        narrowed._show(per_token[:, : real[0]], per_sequence[:, : real[1]])
        narrowed.shape = None
        return narrowed

    @property
    def sequences(self) -> list[SequenceSpan]:
        if self.capturing:
            raise RuntimeError("it reads the batch's lengths on the host, which a graph would freeze")
        self.host_reads += 1
        return self._sequences

    @property
    def num_sequences(self) -> int:
        return len(self.sequences)

    @property
    def num_tokens(self) -> int:
        """Without padding."""
        return self.sequences[-1].rows.stop if self.sequences else 0

    @property
    def max_new_length(self) -> int:
        return self._max_new_length if self.sequences else 0

    @property
    def num_decodes(self) -> int:
        """How many sequences at the front bring one token each."""
        return self._num_decodes if self.sequences else 0

    @property
    def num_fresh(self) -> int:
        """How many sequences at the back have nothing cached."""
        return self._num_fresh if self.sequences else 0

    def last_tokens(self, rows: Tensor) -> Tensor:
        """Of a tensor with a row per token, the row of each sequence's last token. A decode step keeps its padding."""
        return rows if self.is_decode or len(rows) == self.num_last_rows else rows[self.last_rows()]

    def last_rows(self) -> Tensor:
        return (self.starts + self.new_lengths - 1)[: self.num_last_rows]

    @property
    def num_last_rows(self) -> int:
        return len(self.token_ids) if self.is_decode else self.shape.sequences if self.shape else self.num_sequences

    def context_slots(self, group: int) -> list[Tensor]:
        """For each sequence, the cache slot of each of its tokens, cached and new. Computed once a step."""
        sequences = self.sequences
        if group not in self._context_slots:
            size = self.cache.block_size
            offsets = torch.arange(size, device=self.cache.device)
            self._context_slots[group] = [
                (table[: len(span.blocks[group]), None] * size + offsets).flatten()[: span.length]
                for table, span in zip(self.block_tables[group, : len(sequences)], sequences, strict=True)
            ]
        return self._context_slots[group]

    def _show(self, per_token: Tensor, per_sequence: Tensor) -> None:
        self.token_ids, self.positions, self.token_to_sequence, self.rope_lengths = per_token[:_TOKEN_FIELDS]
        self.slots = per_token[_TOKEN_FIELDS:]
        self.group_slots = self.slots.unbind()
        self.starts, self.new_lengths, self.cached_lengths = per_sequence

    def _fields_size(self, tokens: int, sequences: int) -> int:
        return (_TOKEN_FIELDS + self._groups) * _aligned(tokens) + _SEQUENCE_FIELDS * _aligned(sequences)

    def _split(self, buffer: Any, tokens: int, sequences: int) -> tuple[Any, Any]:
        """Views of a host array or device tensor as `[token fields, tokens]` and `[sequence fields, sequences]`."""
        boundary, end = self._fields_size(tokens, 0), self._fields_size(tokens, sequences)
        per_token = buffer[:boundary].reshape(_TOKEN_FIELDS + self._groups, _aligned(tokens))
        per_sequence = buffer[boundary:end].reshape(_SEQUENCE_FIELDS, _aligned(sequences))
        return per_token[:, :tokens], per_sequence[:, :sequences]

    def _fill(self, per_token: np.ndarray, per_sequence: np.ndarray, tables: np.ndarray) -> None:
        count, size = len(self._token_ids), self.cache.block_size
        for index, span in enumerate(self._sequences):
            for group, blocks in enumerate(span.blocks):
                tables[group, index, : len(blocks)] = blocks
        for table, num_blocks in zip(tables, self.cache.num_blocks, strict=True):
            if table.size and not 0 <= table.min() <= table.max() < num_blocks:
                raise ValueError(f"A block table names a block outside the cache, which has {num_blocks}.")
        lengths = np.fromiter(chain.from_iterable(span[:4] for span in self._sequences), np.int32).reshape(-1, 4).T
        starts, new_lengths, cached_lengths, prompt_lengths = lengths
        owners = np.arange(len(starts), dtype=np.int32).repeat(new_lengths)
        positions = np.arange(count, dtype=np.int32) + (cached_lengths - starts).repeat(new_lengths)

        per_sequence[:, : len(starts)] = lengths[:_SEQUENCE_FIELDS]
        per_token[2, count:] = per_token[_TOKEN_FIELDS:, count:] = -1
        rope_lengths = np.maximum(prompt_lengths.repeat(new_lengths), positions + 1)
        per_token[:_TOKEN_FIELDS, :count] = (self._token_ids, positions, owners, rope_lengths)
        columns = positions // size
        blocks = tables.reshape(self._groups, -1).take(owners * tables.shape[-1] + columns, 1)
        per_token[_TOKEN_FIELDS:, :count] = (blocks - columns) * size + positions
        self._max_new_length = int(new_lengths.max(initial=0))
        self._num_fresh = int(np.argmax(np.append(cached_lengths[::-1], 1) > 0))
        self._num_decodes = len(starts) if count == len(starts) else int(np.argmax(new_lengths > 1))


def _aligned(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT
