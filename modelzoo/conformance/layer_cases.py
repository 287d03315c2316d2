"""A call of each layer for each way that its kernels can go."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from modelzoo import layers
from modelzoo.conformance.inputs import Inputs
from modelzoo.layers.attention.staged import TokenScores, TokenSoftmax, TokenValues
from modelzoo.layers.logits import Logprobs
from modelzoo.runtime.execution.sampler import Draw
from modelzoo.runtime.requests.options import SamplingParams

#: No multiples of a tile.
_ROWS, _WIDTH, _VOCABULARY = 35, 1152, 5003
#: Each sequence's cached and new tokens.
_PREFILL = ((0, 150), (0, 1), (0, 17))
_MIXED = ((200, 1), (130, 20), (0, 9))
_DECODE = ((1, 1), (127, 1), (128, 1), (700, 1))


class Call(NamedTuple):
    layer: nn.Module
    args: Sequence[Any]
    #: Caches that it writes to. Slots that hold NaN must still do so.
    written: Sequence[Tensor] = ()
    #: How many of the last arguments take no gradient, though they are floats.
    constants: int = 0


class Case(NamedTuple):
    name: str
    build: Callable[[Inputs], Call]
    has_gradient: bool = False


def _on_rows(make: Callable[[], nn.Module], terms: int = 1, width: int = _WIDTH) -> Callable[[Inputs], Call]:
    return lambda inputs: Call(inputs.place(make()), [inputs.randn(_ROWS, width, scale=1.5) for _ in range(terms)])


def _head_norm(inputs: Inputs) -> Call:
    return Call(inputs.place(layers.Gemma3RMSNorm(128)), inputs.heads(layers.Attention(4, 2, 128), _ROWS)[1:2])


def _rope(inputs: Inputs, **options: Any) -> Call:
    rope = layers.RotaryEmbedding(128, **options)
    q, k, _ = inputs.heads(layers.Attention(4, 2, 128), _ROWS)
    return Call(rope, (q, k, *rope.cos_sin(inputs.integers(0, 4096, _ROWS))), constants=2)


def _embedding(inputs: Inputs) -> Call:
    return Call(inputs.place(layers.Embedding(200, 64, scale=8.0)), [inputs.integers(0, 200, _ROWS)])


def _cache_write(inputs: Inputs) -> Call:
    attention = layers.Attention(4, 2, 128)
    batch = inputs.batch(attention, _MIXED, pad_to=_ROWS)
    cache = batch.cache[attention]
    return Call(attention.cache_write, (*inputs.heads(attention, _ROWS)[1:], cache, batch), (cache.keys, cache.values))


def _paged(
    spans: Sequence[tuple[int, int]], *heads: int, kind: type[layers.Attention] = layers.Attention, **options: Any
) -> Callable[[Inputs], Call]:
    def build(inputs: Inputs) -> Call:
        layer, rows = inputs.place(kind(*heads, **options)), sum(new for _, new in spans) + 2
        return Call(layer, (*inputs.heads(layer, rows), inputs.batch(layer, spans, pad_to=rows)))

    return build


def _dense(inputs: Inputs, *, packed: bool = False) -> Call:
    layer = inputs.place(layers.Attention(4, 2, 64))
    documents = torch.tensor([[0] * 20 + [1] * 50, [0] * 61 + [-1] * 9], dtype=torch.int32, device=inputs.device)
    return Call(layer, (*inputs.heads(layer, 2, 70), layers.PaddedBatch(documents) if packed else None))


def _token_stage(kind: type[nn.Module], inputs: Inputs) -> Call:
    lengths = torch.tensor([90, 1, 33], device=inputs.device)
    table = layers.SlotTable.for_decode(inputs.shuffled(270).view(3, 90), lengths)
    q, stored, weights = inputs.randn(3, 4, 64), inputs.randn(270, 2, 64), inputs.randn(4, 124).float()
    arguments: dict[type, Sequence[Any]] = {
        TokenScores: (q, stored, table, 0.125),
        TokenSoftmax: (weights, table),
        TokenValues: (weights, stored, table),
    }
    return Call(kind(), arguments[kind])


def _router(inputs: Inputs, *, renormalize: bool) -> Call:
    # Exact in every dtype and with no ties, which a vendor may break its own way.
    logits = torch.stack([inputs.shuffled(60) for _ in range(_ROWS)]).to(inputs.dtype) / 8
    return Call(layers.TopKRouter(4, renormalize), [logits])


def _experts(tokens: int, activation: str, inputs: Inputs) -> Call:
    chosen = torch.stack([inputs.shuffled(9)[:3] - 1 for _ in range(tokens)])  # -1 drops a choice.
    layer = inputs.place(layers.Experts(8, 128, 96, activation))
    return Call(layer, (inputs.randn(tokens, 128), inputs.randn(tokens, 3).float().abs(), chosen))


def _logits(inputs: Inputs) -> Call:
    head = inputs.place(layers.Linear(128, 512, bias=False))
    return Call(layers.LogitsProcessor(500, soft_cap=3.0), (inputs.randn(_ROWS, 128), head))


def _logprobs(inputs: Inputs) -> Call:
    return Call(Logprobs(), (inputs.randn(5, _VOCABULARY, scale=3), inputs.integers(0, _VOCABULARY, 5)))


def _draw(inputs: Inputs) -> Call:
    seeds, positions = inputs.integers(0, 1 << 62, 3), inputs.integers(0, 4096, 3).int()
    return Call(
        Draw(), (inputs.randn(3, _VOCABULARY, scale=3), seeds, positions, SamplingParams(1.3, 50, 0.9, 0.01, 1.0))
    )


_rms_norm = partial(layers.RMSNorm, _WIDTH)
LAYER_CASES = (
    Case("RMSNorm", _on_rows(_rms_norm), has_gradient=True),
    Case("RMSNorm, Llama's rounding", _on_rows(partial(_rms_norm, cast_x_before_out_mul=True))),
    Case("RMSNorm, residual", _on_rows(_rms_norm, 2), has_gradient=True),
    Case("RMSNorm, every option", _on_rows(partial(_rms_norm, var_hidden_size=500, fp32_residual=True), 3)),
    Case("GemmaRMSNorm", _on_rows(partial(layers.GemmaRMSNorm, _WIDTH))),
    Case("GemmaRMSNorm, residual", _on_rows(partial(layers.GemmaRMSNorm, _WIDTH), 2)),
    Case("Gemma3RMSNorm, on heads", _head_norm, has_gradient=True),
    Case("LayerNorm", _on_rows(partial(layers.LayerNorm, _WIDTH)), has_gradient=True),
    Case("RotaryEmbedding", _rope, has_gradient=True),
    Case("RotaryEmbedding, interleaved half", partial(_rope, rotary_dim=64, interleaved=True)),
    Case("SiluAndMul", _on_rows(layers.SiluAndMul), has_gradient=True),
    Case("GeluAndMul", _on_rows(layers.GeluAndMul), has_gradient=True),
    Case("GeluAndMul, tanh", _on_rows(partial(layers.GeluAndMul, "tanh"))),
    Case("Embedding", _embedding),
    Case("Linear", _on_rows(partial(layers.Linear, _WIDTH, 200))),
    Case("MLP", _on_rows(partial(layers.MLP, _WIDTH, 200))),
    Case("GatedMLP", _on_rows(partial(layers.GatedMLP, _WIDTH, 200))),
    Case("CacheWrite", _cache_write),
    Case("Attention, prefill", _paged(_PREFILL, 4, 2, 128)),
    Case("Attention, mixed step", _paged(_MIXED, 6, 2, 64)),
    Case("Attention, decode", _paged(_DECODE, 8, 1, 128)),
    Case("Attention, window", _paged(_MIXED, 4, 2, 64, sliding_window=48)),
    Case("Attention, soft cap", _paged(_MIXED, 4, 2, 64, soft_cap=2.0)),
    Case("Attention, heads of 256", _paged(_MIXED, 2, 1, 256)),
    Case("Attention, no cache", _dense, has_gradient=True),
    Case("Attention, packed", partial(_dense, packed=True), has_gradient=True),
    Case("TokenAttention", _paged(_DECODE[:2], 4, 2, 64, kind=layers.TokenAttention)),
    Case("TokenAttention, scores", partial(_token_stage, TokenScores)),
    Case("TokenAttention, softmax", partial(_token_stage, TokenSoftmax)),
    Case("TokenAttention, values", partial(_token_stage, TokenValues)),
    Case("TopKRouter", partial(_router, renormalize=False)),
    Case("TopKRouter, renormalized", partial(_router, renormalize=True), has_gradient=True),
    Case("Experts, one token", partial(_experts, 1, "gelu")),
    Case("Experts", partial(_experts, _ROWS, "silu"), has_gradient=True),
    Case("MoE", _on_rows(partial(layers.MoE, 128, 96, 3, 3, shared_intermediate_size=64), width=128)),
    Case("LogitsProcessor", _logits),
    Case("Logprobs", _logprobs, has_gradient=True),
    Case("Sampling", _draw),
)
