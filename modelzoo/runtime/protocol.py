"""What the engine needs of a model, which may be a `CausalLM`, a wrapper around one, or a user's own module."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from modelzoo.layers import Attention, PagedKVCache, RaggedBatch
from modelzoo.layers.logits import Logprobs, TokenLogprobs
from modelzoo.platforms import platform_for

#: The longest sequence, whatever the model.
MAX_TOKENS = 1 << 24


def check_runnable(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Engine takes a model, not a {type(model).__name__}. To load one, use Engine.from_pretrained.")
    if not any(isinstance(module, Attention) for module in model.modules()):
        raise TypeError(
            f"{type(model).__name__} has no modelzoo Attention layer, so it cannot read the engine's cache. "
            "Build it from modelzoo.layers, or load its checkpoint with modelzoo.from_pretrained."
        )
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("The model is on the meta device and has no weights to run.")


def vocab_size_of(model: nn.Module) -> int:
    embeddings = (module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding))
    size = _setting(model, "vocab_size") or next(embeddings, None)
    if size is None:
        raise TypeError(f"{type(model).__name__} needs a vocab_size attribute.")
    return size


def num_logits_of(model: nn.Module) -> int:
    return getattr(model, "num_logits", None) or vocab_size_of(model)


def context_length_of(model: nn.Module) -> int:
    return min(_setting(model, "context_length") or MAX_TOKENS, MAX_TOKENS)


def width_of(model: nn.Module) -> int | None:
    return _setting(model, "hidden_size")


def empty_cache_for(model: nn.Module, block_size: int, num_blocks: int = 0) -> PagedKVCache:
    """A cache for the model's attention layers, on its device and in its dtype."""
    weight = next(model.parameters())
    layers = [module for module in model.modules() if isinstance(module, Attention)]
    return PagedKVCache(layers, num_blocks, block_size, device=weight.device, dtype=weight.dtype)


def dummy_steps(model: nn.Module, lengths: Sequence[tuple[int, int]]) -> Iterator[RaggedBatch]:
    """For each count of cached and of new tokens: a step of one sequence, whose results mean nothing."""
    cache = empty_cache_for(model, platform_for(next(model.parameters()).device).block_size, num_blocks=1)
    for layer in (module for module in model.modules() if isinstance(module, Attention)):
        cache[layer].keys[:] = cache[layer].values[:] = 0
    batch = RaggedBatch(cache, max(new for _, new in lengths), max_sequences=1, max_length=max(map(sum, lengths)))
    tables = [[0] * batch.block_tables.shape[-1]] * len(cache.windows)  # One block stands for the whole context.
    for cached, new in lengths:
        batch.clear()
        batch.insert_sequence([0] * new, tables, cached_length=cached)
        batch.finalize()
        cache.start_pass()
        yield batch


def next_token_logits(output: Any, batch: RaggedBatch) -> Tensor:
    """A row per sequence, from a model that returns that or a row per token."""
    logits = logits_of(output)
    if not batch.is_decode and len(logits) == len(batch.token_ids):
        return batch.last_tokens(logits)
    _check_rows(logits, batch.num_last_rows)
    return logits


def token_logprobs(output: Any, batch: RaggedBatch, rows: Tensor, targets: Tensor) -> TokenLogprobs:
    if hasattr(output, "token_logprobs"):
        return output.token_logprobs(rows, targets)
    logits = logits_of(output)
    _check_rows(logits, batch.num_tokens)
    return Logprobs().score(logits[rows], targets)


def _setting(model: nn.Module, name: str) -> int | None:
    return getattr(model, name, None) or getattr(getattr(model, "config", None), name, None)


def logits_of(output: Any) -> Tensor:
    logits = output if isinstance(output, Tensor) else getattr(output, "logits", None)
    if not isinstance(logits, Tensor):
        raise TypeError(f"The model must return logits, or an object with .logits, not a {type(output).__name__}.")
    return logits


def _check_rows(logits: Tensor, rows: int) -> None:
    if logits.ndim != 2 or len(logits) != rows:
        raise ValueError(f"The model's logits must be [{rows}, vocabulary] in this step, not {list(logits.shape)}.")
