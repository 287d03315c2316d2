"""The gradient of dense causal attention with windows, soft caps and documents, in memory linear in the tokens.

One kernel gives the queries' gradient and another the keys' and values', so that neither needs atomics.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modelzoo.platforms.fused import AttentionSpec
from modelzoo.platforms.triton.launch import await_inputs, ceil_div, launch, operator, power_of_two
from modelzoo.platforms.triton.online_softmax import LOG2_E, log2_scores, sees
from modelzoo.platforms.triton.target import target_of


@triton.jit
def _head_tile(
    first_row: int,
    positions: tl.tensor,
    tokens: int,
    head: int,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For one head at `positions`: its indices in `[rows, heads]`, and its features' offsets and mask."""
    indices = (first_row + positions) * HEADS + head
    features = tl.arange(0, DIM_TILE)[None, :]
    return indices, indices[:, None] * HEAD_DIM + features, (positions < tokens)[:, None] & (features < HEAD_DIM)


@triton.jit
def _tile_gradient(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    grad: tl.tensor,
    log_mass: tl.tensor,
    expected: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    documents: tl.tensor,
    first_row: int,
    tokens: int,
    scale: float,
    SOFT_CAP: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The probabilities of a tile of queries and keys, and the gradient of their products."""
    scores = log2_scores(q, k, scale, SOFT_CAP)
    visible = sees(queries, keys, WINDOW) & (queries < tokens)[:, None]
    if documents is not None:
        own = tl.maximum(tl.load(documents + first_row + queries, queries < tokens, other=0), 0)
        visible &= own[:, None] == tl.load(documents + first_row + keys, keys < tokens, other=-1)[None, :]
    probabilities = tl.exp2(tl.where(visible, scores - log_mass[:, None], float("-inf")))
    product_grad = probabilities * (tl.dot(grad, tl.trans(v), input_precision="ieee") - expected[:, None]) * scale
    if SOFT_CAP is not None:
        capped = scores / (SOFT_CAP * LOG2_E)
        product_grad *= 1 - capped * capped
    return probabilities.to(q.dtype), product_grad.to(q.dtype)


@triton.jit(do_not_specialize=["tokens"])
def _query_gradient_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    grad: tl.tensor,
    log_masses: tl.tensor,
    expectations: tl.tensor,
    documents: tl.tensor,
    out: tl.tensor,
    q_grad: tl.tensor,
    tokens: int,
    scale: float,
    SOFT_CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    head, first_row = tl.program_id(0) % HEADS, (tl.program_id(0) // HEADS).to(tl.int64) * tokens
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * TILE  # The longest rows start first.
    queries = first + tl.arange(0, TILE)
    indices, offsets, mask = _head_tile(first_row, queries, tokens, head, HEADS, HEAD_DIM, DIM_TILE)
    query, incoming = tl.load(q + offsets, mask, other=0.0), tl.load(grad + offsets, mask, other=0.0)
    log_mass = tl.load(log_masses + indices, queries < tokens, other=0.0)
    # The mean of the probabilities' gradient under the probabilities; the keys' kernel needs it too.
    expected = tl.sum(incoming.to(tl.float32) * tl.load(out + offsets, mask, other=0.0).to(tl.float32), 1)
    tl.store(expectations + indices, expected, queries < tokens)

    total = tl.zeros([TILE, DIM_TILE], tl.float32)
    for start in range(0 if WINDOW is None else tl.maximum(first - WINDOW + 1, 0), first + TILE, TILE):
        keys = start + tl.arange(0, TILE)
        _, stored, live = _head_tile(first_row, keys, tokens, head // (HEADS // KV_HEADS), KV_HEADS, HEAD_DIM, DIM_TILE)
        key, value = tl.load(k + stored, live, other=0.0), tl.load(v + stored, live, other=0.0)
        _, product_grad = _tile_gradient(
            query, key, value, incoming, log_mass, expected, queries, keys, documents, first_row, tokens,
            scale, SOFT_CAP, WINDOW,
        )  # fmt: skip
        total = tl.dot(product_grad, key, total, input_precision="ieee")
    tl.store(q_grad + offsets, total, mask)


@triton.jit(do_not_specialize=["tokens"])
def _key_gradient_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    grad: tl.tensor,
    log_masses: tl.tensor,
    expectations: tl.tensor,
    documents: tl.tensor,
    k_grad: tl.tensor,
    v_grad: tl.tensor,
    tokens: int,
    scale: float,
    SOFT_CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    TILE: tl.constexpr,
    RELOADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    kv_head, first_row = tl.program_id(0) % KV_HEADS, (tl.program_id(0) // KV_HEADS).to(tl.int64) * tokens
    first = tl.program_id(1) * TILE
    keys = first + tl.arange(0, TILE)
    _, stored, live = _head_tile(first_row, keys, tokens, kv_head, KV_HEADS, HEAD_DIM, DIM_TILE)
    key, value = tl.load(k + stored, live, other=0.0), tl.load(v + stored, live, other=0.0)

    key_total, value_total = tl.zeros([TILE, DIM_TILE], tl.float32), tl.zeros([TILE, DIM_TILE], tl.float32)
    stop = tokens if WINDOW is None else tl.minimum(first + TILE + WINDOW - 1, tokens)
    for member in range(HEADS // KV_HEADS):
        head = kv_head * (HEADS // KV_HEADS) + member
        for start in range(first, stop, TILE):
            queries = start + tl.arange(0, TILE)
            indices, offsets, mask = _head_tile(first_row, queries, tokens, head, HEADS, HEAD_DIM, DIM_TILE)
            query, incoming = tl.load(q + offsets, mask, other=0.0), tl.load(grad + offsets, mask, other=0.0)
            log_mass = tl.load(log_masses + indices, queries < tokens, other=0.0)
            expected = tl.load(expectations + indices, queries < tokens, other=0.0)
            if RELOADS:  # They then give up their shared memory between uses.
                key = tl.load(k + stored, live, other=0.0, volatile=True)
                value = tl.load(v + stored, live, other=0.0, volatile=True)
            probabilities, product_grad = _tile_gradient(
                query, key, value, incoming, log_mass, expected, queries, keys, documents, first_row, tokens,
                scale, SOFT_CAP, WINDOW,
            )  # fmt: skip
            key_total = tl.dot(tl.trans(product_grad), query, key_total, input_precision="ieee")
            value_total = tl.dot(tl.trans(probabilities), incoming, value_total, input_precision="ieee")
    tl.store(k_grad + stored, key_total, live)
    tl.store(v_grad + stored, value_total, live)


@operator(writes=("q_grad", "k_grad", "v_grad"))
def dense_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_masses: Tensor,
    documents: Tensor | None,
    q_grad: Tensor,
    k_grad: Tensor,
    v_grad: Tensor,
    spec: AttentionSpec,
) -> None:
    """Fill the three dense gradients, given `dense_attention`'s inputs and its results `out` and `log_masses`."""
    sequences, tokens, heads, head_dim = q.shape
    kv_heads, dim_tile = k.shape[2], max(16, power_of_two(head_dim))
    target = target_of(q.device)
    row_bytes = dim_tile * target.operand_size(q.dtype)
    tile = 64 if 8 * 64 * row_bytes <= target.shared_memory else 32 if row_bytes <= 512 else 16
    # Outside the matrix units, the keys' kernel holds four tiles of heads and two of scores in shared memory.
    if is_tight := target.operand_size(q.dtype) == 4 and 4 * tile * (row_bytes + 2 * tile) > target.shared_memory:
        tile = 16
    shared = (
        q.contiguous(), k.contiguous(), v.contiguous(), grad.contiguous(), log_masses, torch.empty_like(log_masses),
        None if documents is None else documents.contiguous(),
    )  # fmt: skip
    options = {
        "SOFT_CAP": spec.soft_cap, "WINDOW": spec.window, "HEADS": heads, "KV_HEADS": kv_heads, "HEAD_DIM": head_dim,
        "DIM_TILE": dim_tile, "TILE": tile, "num_warps": 4 if row_bytes <= 256 else 8,
        "num_stages": 2 if row_bytes <= 256 else 1,
    }  # fmt: skip
    tiles = ceil_div(tokens, tile)
    launch(_query_gradient_kernel, (sequences * heads, tiles), *shared, out, q_grad, tokens, spec.scale, **options)
    options["RELOADS"] = is_tight
    launch(_key_gradient_kernel, (sequences * kv_heads, tiles), *shared, k_grad, v_grad, tokens, spec.scale, **options)
