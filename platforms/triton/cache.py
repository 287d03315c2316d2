"""Writing new keys and values to their slots in the paged cache."""

import triton
import triton.language as tl
from torch import Tensor

from modelzoo.platforms.triton.launch import await_inputs, ceil_div, launch, operator, power_of_two, unit_stride


@triton.jit
def _write_cache_kernel(
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    k_token_stride: int,
    k_head_stride: int,
    v_token_stride: int,
    v_head_stride: int,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    DIM_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1).to(tl.int64) * HEAD_TILE + tl.arange(0, HEAD_TILE)[:, None]
    features = tl.arange(0, DIM_TILE)[None, :]
    mask = (heads < HEADS) & (features < HEAD_DIM)
    slot = tl.load(slots + token).to(tl.int64)
    key = tl.load(k + token * k_token_stride + heads * k_head_stride + features, mask)
    value = tl.load(v + token * v_token_stride + heads * v_head_stride + features, mask)
    destination = (slot * HEADS + heads) * HEAD_DIM + features
    if slot >= 0:
        tl.store(keys + destination, key, mask)
        tl.store(values + destination, value, mask)


@operator(writes=("keys", "values"))
def write_cache(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    """Store row `i` of `k` and `v` in slot `slots[i]` of the dense caches `[slots, heads, head_dim]`; skip slot -1."""
    k, v = unit_stride(k), unit_stride(v)
    tokens, heads, head_dim = k.shape
    dim_tile = power_of_two(head_dim)
    head_tile = min(power_of_two(heads), max(1, 2048 // dim_tile))
    launch(
        _write_cache_kernel, (tokens, ceil_div(heads, head_tile)),
        k, v, keys, values, slots, *k.stride()[:2], *v.stride()[:2],
        HEADS=heads, HEAD_DIM=head_dim, HEAD_TILE=head_tile, DIM_TILE=dim_tile,
    )  # fmt: skip
