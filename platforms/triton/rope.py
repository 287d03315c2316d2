"""Rotary position embedding of queries and keys in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from modelzoo.platforms.triton.launch import as_rows, await_inputs, ceil_div, launch, operator, power_of_two


@triton.jit
def _rotate_heads(
    x: tl.tensor,
    out: tl.tensor,
    head_stride: int,
    heads: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAIR_TILE: tl.constexpr,
) -> None:
    x += heads.to(tl.int64) * head_stride
    out += heads * HEAD_DIM
    live = heads < NUM_HEADS
    if INTERLEAVED:
        features = tl.arange(0, 2 * PAIR_TILE)[None, :]
        mask = live & (features < 2 * PAIRS)
        first, second = tl.split(tl.load(x + features, mask).to(tl.float32).reshape(heads.shape[0], PAIR_TILE, 2))
        tl.store(out + features, tl.interleave(first * cos - second * sin, second * cos + first * sin), mask)
    else:
        pairs = tl.arange(0, PAIR_TILE)[None, :]
        mask = live & (pairs < PAIRS)
        first = tl.load(x + pairs, mask).to(tl.float32)
        second = tl.load(x + PAIRS + pairs, mask).to(tl.float32)
        tl.store(out + pairs, first * cos - second * sin, mask)
        tl.store(out + PAIRS + pairs, second * cos + first * sin, mask)
    for start in tl.static_range(2 * PAIRS, HEAD_DIM, 64):
        rest = start + tl.arange(0, 64)[None, :]
        tl.store(out + rest, tl.load(x + rest, live & (rest < HEAD_DIM)), live & (rest < HEAD_DIM))


@triton.jit
def _rope_kernel(
    q: tl.tensor,
    k: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    q_token_stride: int,
    q_head_stride: int,
    k_token_stride: int,
    k_head_stride: int,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    PAIR_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    pairs = tl.arange(0, PAIR_TILE)[None, :]
    cos = tl.load(cos + token * PAIRS + pairs, pairs < PAIRS).to(tl.float32)
    sin = tl.load(sin + token * PAIRS + pairs, pairs < PAIRS).to(tl.float32)
    heads = tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE)[:, None]
    _rotate_heads(
        q + token * q_token_stride, q_out + token * Q_HEADS * HEAD_DIM, q_head_stride, heads, cos, sin,
        Q_HEADS, HEAD_DIM, PAIRS, INTERLEAVED, PAIR_TILE,
    )  # fmt: skip
    _rotate_heads(
        k + token * k_token_stride, k_out + token * K_HEADS * HEAD_DIM, k_head_stride, heads, cos, sin,
        K_HEADS, HEAD_DIM, PAIRS, INTERLEAVED, PAIR_TILE,
    )  # fmt: skip


@operator(writes=("q_out", "k_out"))
def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_out: Tensor, k_out: Tensor, interleaved: bool) -> None:
    pairs = cos.shape[-1]
    if cos.shape[:-1] != q.shape[:-2]:
        cos, sin = (table.expand(*q.shape[:-2], pairs) for table in (cos, sin))
    q, k = as_rows(q, 2), as_rows(k, 2)
    heads, pair_tile = max(q.shape[1], k.shape[1]), power_of_two(pairs)
    head_tile = min(power_of_two(heads), max(1, 2048 // pair_tile))
    launch(
        _rope_kernel, (q.shape[0], ceil_div(heads, head_tile)),
        q, k, cos.contiguous(), sin.contiguous(), q_out, k_out, *q.stride()[:2], *k.stride()[:2],
        Q_HEADS=q.shape[1], K_HEADS=k.shape[1], HEAD_DIM=q.shape[2], PAIRS=pairs, INTERLEAVED=interleaved,
        HEAD_TILE=head_tile, PAIR_TILE=pair_tile,
    )  # fmt: skip


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Rotate `q` and `k`, `[..., heads, head_dim]`, by the angles `[..., pairs]`. Other features are copied."""
    q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
    _rotate(q, k, cos, sin, q_out, k_out, interleaved)
    return q_out, k_out
