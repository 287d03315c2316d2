"""Running the model on a scheduled step."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from modelzoo.layers import Attention, PagedKVCache, RaggedBatch
from modelzoo.layers.logits import TokenLogprobs
from modelzoo.platforms import platform_for
from modelzoo.runtime import protocol
from modelzoo.runtime.block_pool import BlockPool
from modelzoo.runtime.graphs import DecodeGraphs, bucket
from modelzoo.runtime.scheduler import Chunk

#: Block tables are this long at least, so that ordinary calls share one batch and its graphs.
_MIN_TABLE_TOKENS = 4096

NOT_FINITE = "The model's logits are not finite. Check its weights or, in float16, try bfloat16."


def empty_cache_for(model: nn.Module, block_size: int, num_blocks: int = 0) -> PagedKVCache:
    """A cache for the model's attention layers, on its device and in its dtype."""
    weight = next(model.parameters())
    layers = [module for module in model.modules() if isinstance(module, Attention)]
    return PagedKVCache(layers, num_blocks, block_size, device=weight.device, dtype=weight.dtype)


def cache_layout(model: nn.Module) -> Hashable:
    """Changes when the model needs a different cache."""
    weight = next(model.parameters())
    layers = (module for module in model.modules() if isinstance(module, Attention))
    return weight.device, weight.dtype, *((m, m.num_kv_heads, m.head_dim, m.sliding_window) for m in layers)


class Runner:
    """Owns the batch and the graphs that read it."""

    def __init__(self, model: nn.Module, pool: BlockPool, max_batch_tokens: int, max_batch_sequences: int) -> None:
        self.model = model
        self.pool = pool
        self.graphs = DecodeGraphs(model)
        self._limits = (max_batch_tokens, min(max_batch_sequences, max_batch_tokens))
        self.batch = RaggedBatch(pool.cache, *self._limits, _MIN_TABLE_TOKENS)

    def start_call(self, max_length: int) -> None:
        if max_length > self.batch.max_length:
            self.reset(1 << (max_length - 1).bit_length())
        self.graphs.start_call()

    def reset(self, max_length: int | None = None) -> None:
        """Start again with a new batch over the pool's cache, and no graphs."""
        self.graphs.drop()
        self.batch = RaggedBatch(self.pool.cache, *self._limits, max_length or self.batch.max_length)

    @property
    def runs_ahead(self) -> bool:
        """Whether a step may start before the last one's tokens are known. A hook would notice the spare step."""
        return self.graphs.obstacle is None

    def upload(self, values: Sequence[float], dtype: torch.dtype = torch.int64) -> Tensor:
        device = self.pool.cache.device
        return platform_for(device).upload(values, dtype, device)

    def next_token_logits(self, chunks: Sequence[Chunk], newest: Tensor | None, newest_rows: Sequence[int]) -> Tensor:
        """A row of logits per chunk. Tokens that the host does not know yet are `newest[newest_rows]`, in order."""
        graphed = self.graphs.obstacle is None and all(chunk.stop - chunk.start == 1 for chunk in chunks)
        unknown = self._fill(chunks, min(bucket(len(chunks)), self.batch.max_sequences) if graphed else None)
        if unknown:
            assert newest is not None
            if unknown == newest_rows == list(range(len(unknown))):
                self.batch.token_ids[: len(unknown)] = newest[: len(unknown)]
            else:
                self.batch.token_ids[self.upload(unknown)] = newest[self.upload(newest_rows)].int()
        if graphed:
            return self.graphs.run(self._next_token_logits, self.batch, self.pool.version)
        return self._next_token_logits()

    def token_logprobs(self, chunks: Sequence[Chunk], rows: Sequence[int], targets: Sequence[int]) -> TokenLogprobs:
        """What these rows of the step give to `targets`."""
        self._fill(chunks, None, all_logits=True)
        return protocol.token_logprobs(self._forward(), self.batch, self.upload(rows), self.upload(targets))

    def _fill(self, chunks: Sequence[Chunk], pad_to: int | None, *, all_logits: bool = False) -> list[int]:
        """Returns the rows that hold a placeholder for a token still on the device."""
        batch, groups = self.batch, len(self.pool.cache.windows)
        batch.clear(all_logits=all_logits)
        unknown, rows = [], 0
        for request, start, stop, _ in chunks:
            tokens = request.tokens[start:stop]
            rows += stop - start
            if len(tokens) < stop - start:
                tokens.append(0)
                unknown.append(rows - 1)
            blocks = [request.blocks] * groups
            batch.insert_sequence(tokens, blocks, cached_length=start, prompt_length=request.prompt_length)
        batch.finalize(pad_to)
        return unknown

    def _next_token_logits(self) -> Tensor:
        return protocol.next_token_logits(self._forward(), self.batch)

    def _forward(self) -> Any:
        self.pool.cache.start_pass()
        return self.model(self.batch.token_ids, batch=self.batch)
