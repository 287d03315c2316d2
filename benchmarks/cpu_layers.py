"""Each layer that has a CPU kernel, called alone as `layer(...)`, beside a direct call of its `forward_native`."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from modelzoo import layers
from modelzoo.layers.logits import Logprobs
from modelzoo.platforms import use_platform
from modelzoo.runtime.execution.sampler import Draw
from modelzoo.runtime.requests.options import SamplingParams

ROWS, DTYPES = (1, 4096), (torch.bfloat16, torch.float32)
_WIDTH, _VOCABULARY, _HEADS = 2048, 49152, (9, 3, 64)
_ROUNDS, _SECONDS_A_ROUND = 5, 0.01


@torch.no_grad()
def timings() -> Iterator[tuple[str, list[tuple[float, float]]]]:
    """Microseconds for ours and for native, at each dtype and number of rows."""
    for column in zip(*(_cases(rows, dtype) for dtype in DTYPES for rows in ROWS), strict=True):
        yield column[0][0], [_race(layer, inputs) for _, layer, inputs in column]


def _cases(rows: int, dtype: torch.dtype) -> Iterator[tuple[str, Any, Sequence[Any]]]:
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(rows, *shape, dtype=dtype)

    x, rope = random(_WIDTH), layers.RotaryEmbedding(_HEADS[2])
    for norm in (layers.RMSNorm, layers.GemmaRMSNorm, layers.Gemma3RMSNorm, layers.LayerNorm):
        yield norm.__name__, norm(_WIDTH).to(dtype), [x]
    yield "Add + RMSNorm", layers.RMSNorm(_WIDTH).to(dtype), [x, random(_WIDTH)]
    q, k, v = random(_HEADS[0] + 2 * _HEADS[1], _HEADS[2]).split([_HEADS[0], _HEADS[1], _HEADS[1]], 1)
    yield "RotaryEmbedding", rope, [q, k, *rope.cos_sin(torch.arange(rows))]
    for activation in (layers.SiluAndMul(), layers.GeluAndMul(), layers.GeluAndMul("tanh")):
        yield str(activation).replace("approximate=", ""), activation, [random(4 * _WIDTH)]
    yield "Linear", layers.Linear(_WIDTH, _WIDTH, dtype=dtype), [x]

    attention = layers.Attention(*_HEADS)
    batch = layers.RaggedBatch(layers.PagedKVCache([attention], 256, 16, device="cpu", dtype=dtype), rows, 1, 4096)
    batch.insert_sequence([0] * rows, [range(256)], cached_length=255 if rows == 1 else 0)
    batch.finalize()
    cache = batch.cache[attention]
    cache.keys.normal_(), cache.values.normal_()
    yield "CacheWrite", attention.cache_write, [k, v, cache, batch]
    yield "Attention", attention, [q, k, v, batch]

    router = layers.TopKRouter(4)
    yield "TopKRouter", router, [logits := random(60)]
    yield "Experts", layers.Experts(60, 512, 352).to(dtype), [random(512), *router(logits)]
    logits, numbers = random(_VOCABULARY)[:256], torch.arange(min(rows, 256))
    yield "Logprobs", Logprobs(), [logits]
    yield "Sampling with top-p", Draw(), [logits, numbers, numbers, SamplingParams(0.8, 0, 0.9, 0.0, 1.0)]


def _race(layer: Any, inputs: Sequence[Any]) -> tuple[float, float]:
    """They take turns, and each keeps its best round, which is the least disturbed by other work."""
    ours, native = [], []
    for _ in range(_ROUNDS):
        ours.append(_microseconds(partial(layer, *inputs)))
        with use_platform("native"):  # For the layers inside it.
            native.append(_microseconds(partial(layer.forward_native, *inputs)))
    return min(ours), min(native)


def _microseconds(call: Callable[[], object]) -> float:
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _SECONDS_A_ROUND:
        call()
        calls += 1
    return 1e6 * elapsed / calls
