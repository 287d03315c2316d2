"""Norms, RoPE and gated activations."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.case import HAS_FLASHINFER, HAS_LIGER, Call, Case, Contender, calling, compiled, random
from modelzoo.layers import GeluAndMul, Gemma3RMSNorm, GemmaRMSNorm, LayerNorm, RMSNorm, RotaryEmbedding, SiluAndMul

if HAS_FLASHINFER:
    import flashinfer
if HAS_LIGER:
    from liger_kernel.ops.geglu import LigerGELUMulFunction
    from liger_kernel.ops.rope import LigerStridedRopeFunction
    from liger_kernel.ops.swiglu import LigerFusedGateUpSiLUMulFunction
    from liger_kernel.transformers.fused_add_rms_norm import LigerFusedAddRMSNorm
    from liger_kernel.transformers.layer_norm import LigerLayerNorm
    from liger_kernel.transformers.rms_norm import LigerRMSNorm

ROWS = (1, 256, 16384)
_EPS = 1e-6


def norms() -> Iterator[Case]:
    for label, norm, shape in (
        ("RMSNorm", RMSNorm(4096), (4096,)),
        ("GemmaRMSNorm", GemmaRMSNorm(2304), (2304,)),
        ("Gemma3RMSNorm per head", Gemma3RMSNorm(256), (8, 256)),
    ):
        yield from _sizes(label, norm.bfloat16(), shape, 1, _rms_peers(norm))
        if not isinstance(norm, Gemma3RMSNorm):
            cases = list(_sizes(f"Add + {label}", norm, shape, 2, _added_rms_peers(norm)))
            yield from cases
            if isinstance(norm, RMSNorm):
                yield replace(cases[0], label=f"Add + {label}, eager call", eager=True)
    layer_norm = LayerNorm(1600, _EPS).bfloat16()
    yield from _sizes("LayerNorm", layer_norm, (1600,), 1, _layer_norm_peers(layer_norm))


def activations() -> Iterator[Case]:
    for label, layer, function, width, name in (
        ("SiLU", SiluAndMul(), F.silu, 14336, "silu_and_mul"),
        ("GELU, tanh", GeluAndMul("tanh"), partial(F.gelu, approximate="tanh"), 9216, "gelu_tanh_and_mul"),
        ("GELU", GeluAndMul(), F.gelu, 9216, "gelu_and_mul"),
    ):
        peers = {"torch": calling(partial(_gated, function))}
        if HAS_FLASHINFER:
            peers["FlashInfer"] = calling(getattr(flashinfer.activation, name))
        if HAS_LIGER and label == "SiLU":
            peers["Liger"] = calling(LigerFusedGateUpSiLUMulFunction.apply)
        if HAS_LIGER and label == "GELU, tanh":
            peers["Liger"] = Contender(_liger_gelu)
        for case in _sizes(f"Gated {label}", layer, (2 * width,), 1, peers):
            yield replace(case, bytes_written=case.bytes_read / 2)


def ropes() -> Iterator[Case]:
    """On views of a packed projection, with 32 query heads and 8 KV heads of size 128."""
    for label, interleaved in (("RoPE", False), ("RoPE, interleaved", True)):
        rope = RotaryEmbedding(128, interleaved=interleaved)
        peers = compiled(rope.forward_native)
        if HAS_FLASHINFER:
            peers["FlashInfer"] = Contender(partial(_flashinfer_rope, interleaved))
        if HAS_LIGER and not interleaved:
            peers["Liger"] = Contender(_liger_rope)
        for rows in ROWS:
            size = 2 * rows * 40 * 128
            yield Case(f"{label}, {rows:,} x 40 x 128", partial(_heads, rope, rows), calling(rope), peers, size, size)


def _sizes(label: str, layer: Any, shape: tuple[int, ...], inputs: int, peers: dict[str, Contender]) -> Iterator[Case]:
    for rows in ROWS:
        size, dimensions = 2 * inputs * rows * torch.Size(shape).numel(), " x ".join(f"{n:,}" for n in (rows, *shape))
        make_inputs = partial(_tensors, inputs, (rows, *shape))
        yield Case(
            f"{label}, {dimensions}", make_inputs, calling(layer), peers | compiled(layer.forward_native), size, size
        )


def _tensors(count: int, shape: tuple[int, ...]) -> list[Tensor]:
    return [random(*shape) for _ in range(count)]


def _heads(rope: RotaryEmbedding, rows: int) -> tuple[Tensor, ...]:
    return *random(rows, 48, 128).split([32, 8, 8], 1)[:2], *rope.cos_sin(torch.arange(rows))


def _gated(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return function(gate) * up


def _liger_options(norm: Any) -> dict[str, Any]:
    return {} if isinstance(norm, RMSNorm) else {"offset": 1.0, "casting_mode": "gemma", "init_fn": "zeros"}


def _torch_rms(norm: Any) -> Callable[[Tensor], Tensor]:
    weight = norm.weight + (not isinstance(norm, RMSNorm))
    return lambda x: F.rms_norm(x, weight.shape, weight, _EPS)


def _rms_peers(norm: Any) -> dict[str, Contender]:
    peers = {"torch": calling(_torch_rms(norm))}
    if HAS_LIGER:
        peers["Liger"] = calling(LigerRMSNorm(len(norm.weight), _EPS, **_liger_options(norm)).bfloat16())
    if HAS_FLASHINFER:
        function = flashinfer.rmsnorm if isinstance(norm, RMSNorm) else flashinfer.gemma_rmsnorm
        peers["FlashInfer"] = Contender(lambda x: partial(function, x.flatten(0, -2), norm.weight, _EPS))
    return peers


def _added_rms_peers(norm: Any) -> dict[str, Contender]:
    normalize = _torch_rms(norm)
    peers = {"torch": calling(lambda x, residual: normalize(x + residual))}
    if HAS_LIGER:
        peers["Liger"] = calling(LigerFusedAddRMSNorm(len(norm.weight), _EPS, **_liger_options(norm)).bfloat16())
    if HAS_FLASHINFER:
        in_place = flashinfer.fused_add_rmsnorm if isinstance(norm, RMSNorm) else flashinfer.gemma_fused_add_rmsnorm
        weight = norm.weight
        peers["FlashInfer"] = calling(lambda x, residual: in_place(x, residual, weight, _EPS) or x)
    return peers


def _layer_norm_peers(norm: Any) -> dict[str, Contender]:
    peers = {"torch": calling(lambda x: F.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, _EPS))}
    if HAS_LIGER:
        peers["Liger"] = calling(LigerLayerNorm(len(norm.weight), _EPS).bfloat16())
    if HAS_FLASHINFER:
        weight, bias = norm.weight.float(), norm.bias.float()
        peers["FlashInfer"] = calling(lambda x: flashinfer.norm.layernorm(x, weight, bias, _EPS))
    return peers


def _liger_gelu(x: Tensor) -> Call:
    return partial(LigerGELUMulFunction.apply, *(half.contiguous() for half in x.chunk(2, -1)))


def _liger_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Call:
    return partial(LigerStridedRopeFunction.apply, q[:, None], k[:, None], cos, sin)


def _flashinfer_rope(interleaved: bool, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Call:
    arguments = (torch.arange(len(q)), q.flatten(1), k.flatten(1), q.shape[-1], torch.cat((cos, sin), -1))
    return partial(flashinfer.rope.apply_rope_with_cos_sin_cache, *arguments, is_neox=not interleaved)
