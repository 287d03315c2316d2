"""Random weights, tensors and caches that hold the same values on any device."""

from collections.abc import Sequence
from itertools import islice
from typing import TypeVar

import torch
from torch import Tensor, nn

from modelzoo.layers import Attention, PagedKVCache, RaggedBatch
from modelzoo.platforms import platform_for

Module = TypeVar("Module", bound=nn.Module)


class Inputs:
    """Values are drawn on the CPU from a fixed seed, and rounded to `dtype`."""

    def __init__(self, device: torch.device, dtype: torch.dtype, block_size: int | None = None) -> None:
        self.device = device
        self.dtype = self.precision = dtype
        self.block_size = block_size or platform_for(device).block_size
        self._generator = torch.Generator("cpu").manual_seed(0)

    def on_cpu(self, dtype: torch.dtype = torch.float32) -> "Inputs":
        """A source of the same values from their start, held in `dtype`."""
        twin = Inputs(torch.device("cpu"), self.precision, self.block_size)
        twin.dtype = dtype
        return twin

    def randn(self, *shape: int, scale: float = 1.0) -> Tensor:
        return self._drawn(shape, scale, 0.0).to(self.device, self.dtype)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator, device="cpu").to(self.device)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator, device="cpu").to(self.device)

    def place(self, module: Module) -> Module:
        """Move a new module here, with noise in every parameter: equal norm weights and tiny matrices hide mistakes."""
        for name, parameter in module.to(dtype=self.dtype).named_parameters():
            start = parameter.detach().cpu().float() if parameter.ndim == 1 and name.endswith("weight") else 0.0
            scale = 0.2 if parameter.ndim == 1 else parameter.shape[-1] ** -0.5
            parameter.detach().copy_(self._drawn(parameter.shape, scale, start))
        return module.to(self.device).eval()

    def heads(self, layer: Attention, *tokens: int) -> tuple[Tensor, ...]:
        """Queries, keys and values as strided views of one projection, which is how a model passes them."""
        heads = [layer.num_heads, layer.num_kv_heads, layer.num_kv_heads]
        return self.randn(*tokens, sum(heads), layer.head_dim).split_with_sizes(heads, -2)

    def batch(self, model: nn.Module, spans: Sequence[tuple[int, int]], pad_to: int | None = None) -> RaggedBatch:
        """A batch of (cached, new) lengths over shuffled blocks. Cached slots are random, and all others NaN."""
        counts = [-(-(cached + new) // self.block_size) for cached, new in spans]
        layers = [module for module in model.modules() if isinstance(module, Attention)]
        cache = PagedKVCache(layers, sum(counts) + 2, self.block_size, device=self.device, dtype=self.dtype)
        blocks = iter(self.shuffled(cache.num_blocks[0]).tolist())
        longest = max((cached + new for cached, new in spans), default=1)
        batch = RaggedBatch(cache, pad_to or sum(new for _, new in spans), len(spans) + 3, longest)
        for (cached, new), count in zip(spans, counts, strict=True):
            batch.insert_sequence([0] * new, [list(islice(blocks, count))] * len(cache.windows), cached_length=cached)
        batch.finalize(pad_to)
        for stored in (stored for layer in layers for stored in (cache[layer].keys, cache[layer].values)):
            stored.fill_(torch.nan)
            for (cached, _), slots in zip(spans, batch.context_slots(0), strict=True):
                stored[slots[:cached]] = self.randn(cached, *stored.shape[1:])
        return batch

    def _drawn(self, shape: Sequence[int], scale: float, mean: Tensor | float) -> Tensor:
        values = torch.randn(shape, generator=self._generator, device="cpu", dtype=torch.float32)
        return (values * scale + mean).to(self.precision)
