"""Copying attention heads, on their way normalised, rotated and placed in the cache: RoPE and the cache write."""

from typing import Any

from torch import Tensor

from modelzoo.platforms.cpu.launch import Data, Floats, Ints, Kernel, empty, helper
from modelzoo.platforms.cpu.norm import read_affine, rescale, unit_scale
from modelzoo.platforms.cpu.rows import allocate, narrow, padded, release, widen
from modelzoo.platforms.cpu.simd import address_of, load, past, store
from modelzoo.platforms.cpu.vectors import LANES
from modelzoo.platforms.fused import Norm, Rotary

_NO_NORM = (None, 0.0, 0.0)


@helper
def _rotate(head: Floats, cosines: Floats, sines: Floats, pairs: int, interleaved: bool) -> None:
    whole = 0 if interleaved else pairs & -LANES
    for at in range(0, whole, LANES):
        a, b, cos, sin = load(head, at), load(head, pairs + at), load(cosines, at), load(sines, at)
        store(head, at, a * cos - b * sin)
        store(head, pairs + at, b * cos + a * sin)
    for pair in range(whole, pairs):
        i, j = (2 * pair, 2 * pair + 1) if interleaved else (pair, pairs + pair)
        first, second = head[i], head[j]
        head[i], head[j] = first * cosines[pair] - second * sines[pair], second * cosines[pair] + first * sines[pair]


@Kernel
def _heads_kernel(
    first: int, stop: int, q: Data, k: Data, v: Data, q_out: Data, k_out: Data, v_out: Data, cos: Data, sin: Data,
    q_norm: Data, k_norm: Data, slots: Ints, q_stride: int, q_head_stride: int, k_stride: int, k_head_stride: int,
    v_stride: int, v_head_stride: int, q_heads: int, kv_heads: int, head_dim: int, pairs: int, interleaved: bool,
    q_eps: float, q_offset: float, k_eps: float, k_offset: float,
) -> None:  # fmt: skip
    stride = padded(head_dim)
    row = allocate(7 * stride)
    cosines, sines = past(row, stride), past(row, 2 * stride)
    q_affine, k_affine = past(row, 3 * stride), past(row, 5 * stride)
    read_affine(q_norm, q_offset, 0, head_dim, q_affine)
    read_affine(k_norm, k_offset, 0, head_dim, k_affine)
    for token in range(first, stop):
        slot = slots[token] if address_of(slots) else token
        widen(cos, token * pairs, pairs, cosines, False)
        widen(sin, token * pairs, pairs, sines, False)
        for x, out, start, head_stride, heads, place, norm, affine, eps, turned in (
            (q, q_out, token * q_stride, q_head_stride, q_heads, token, q_norm, q_affine, q_eps, pairs),
            (k, k_out, token * k_stride, k_head_stride, kv_heads, slot, k_norm, k_affine, k_eps, pairs),
            (v, v_out, token * v_stride, v_head_stride, kv_heads, slot, 0 * k_norm, k_affine, k_eps, 0 * pairs),
        ):
            for head in range(heads if x and place >= 0 else 0):
                widen(x, start + head * head_stride, head_dim, row, False)
                if norm:
                    rescale(row, head_dim, unit_scale(row, head_dim, head_dim, eps, False), affine, row, row)
                _rotate(row, cosines, sines, turned, interleaved)
                narrow(row, head_dim, out, (place * heads + head) * head_dim)
    release(row)


def copy_heads(
    qkv: tuple[Any, Tensor, Any],
    outputs: tuple[Tensor | None, Tensor, Tensor | None],
    slots: Tensor | None,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    rotary: Rotary | None = None,
) -> None:
    """From `[tokens, heads, head_dim]`, or None, to dense outputs. Keys and values go to `slots`; -1 is nowhere."""
    q, k, _ = qkv
    inputs: list[Tensor | None] = []
    strides: list[int] = []
    for x in qkv:
        steps = (0, 0, 1) if x is None else x.stride()
        if steps[2] != 1:
            x = x.contiguous()
            steps = x.stride()
        inputs.append(x)
        strides += steps[:2]
    (tokens, kv_heads, head_dim), q_heads = k.shape, 0 if q is None else q.shape[1]
    cos, sin, interleaved = rotary or (None, None, False)
    q_weight, q_eps, q_offset = (q_norm or _NO_NORM)[:3]
    k_weight, k_eps, k_offset = (k_norm or _NO_NORM)[:3]
    pairs = 0 if cos is None else cos.shape[-1]
    if 2 * pairs > head_dim:
        raise ValueError(f"{2 * pairs} features cannot be rotated in heads of {head_dim}.")
    _heads_kernel.launch(
        tokens, (q_heads + kv_heads) * head_dim, (*inputs, *outputs, cos, sin, q_weight, k_weight, slots),
        *strides, q_heads, kv_heads, head_dim, pairs, interleaved, q_eps, q_offset, k_eps, k_offset,
    )  # fmt: skip


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Rotate `q` and `k`, `[..., heads, head_dim]`, by the angles `[..., pairs]`. Other features are copied."""
    shape, q_out, k_out = (*q.shape[:-2], cos.shape[-1]), empty(q, q.shape), empty(k, k.shape)
    rotary = Rotary(cos.expand(shape).contiguous(), sin.expand(shape).contiguous(), interleaved)
    q, k = (x[None].flatten(0, -3) for x in (q, k))
    copy_heads((q, k, None), (q_out, k_out, None), None, rotary=rotary)
    return q_out, k_out
