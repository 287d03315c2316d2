"""Attention over `[batch, tokens, heads, head_dim]` in PyTorch's operators: the specification, and its fused kernel."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from modelzoo.layers.dispatch.op import widen
from modelzoo.layers.logits import soft_capped
from modelzoo.platforms.fused import AttentionSpec

#: The native path holds so many scores at a time, 256 MiB in fp32, where a long prompt has gigabytes of them.
_SCORES_PER_SLICE = 1 << 26


def reference_attention(
    spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, documents: Tensor | None, dropout: float
) -> Tensor:
    queries, keys = q.shape[1], k.shape[1]
    if documents is None and not torch.compiler.is_compiling():
        rows = max(_SCORES_PER_SLICE // max(len(q) * q.shape[2] * keys, 1), 1)
        if queries > rows:
            ends = range(keys - queries + rows, keys + rows, rows)
            slices = ((part, k[:, :end], v[:, :end]) for part, end in zip(q.split(rows, 1), ends, strict=True))
            return torch.cat([reference_attention(spec, *inputs, None, dropout) for inputs in slices], 1)
    hidden = ~_visibility(queries, keys, spec.window, documents, q.device)[:, None, None]
    grouped = rearrange(widen(q), "b q (kv g) d -> b q kv g d", kv=k.shape[2])
    scores = soft_capped(torch.einsum("bqhgd,bkhd->bhgqk", grouped, widen(k)) * spec.scale, spec.soft_cap)
    # A row of left padding sees no key at all: the finite fill keeps NaN out, and the second fill zeroes the row.
    probabilities = scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(-1).masked_fill(hidden, 0)
    out = torch.einsum("bhgqk,bkhd->bqhgd", F.dropout(probabilities, dropout), widen(v))
    return out.flatten(2, 3).to(q.dtype)


def fused_attention(
    spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, documents: Tensor | None, dropout: float
) -> Tensor:
    queries, keys, window = q.shape[1], k.shape[1], spec.window
    unmasked = documents is None and queries in (1, keys) and (window is None or keys <= window)
    visible = None if unmasked else _visibility(queries, keys, window, documents, q.device)[:, None]
    blind = None
    if visible is not None and documents is not None:
        # Some back ends give NaN for a row that sees no key, so let it see them all and zero it afterwards.
        blind = ~visible.any(-1, keepdim=True)
        visible = visible | blind
    out = F.scaled_dot_product_attention(
        q.transpose(1, 2),
        k.transpose(1, 2).to(q.dtype),
        v.transpose(1, 2).to(q.dtype),
        attn_mask=visible,
        dropout_p=dropout,
        is_causal=bool(unmasked and queries > 1),
        scale=spec.scale,
        enable_gqa=q.shape[2] != k.shape[2],
    )
    return (out if blind is None else out.masked_fill(blind, 0)).transpose(1, 2)


def _visibility(queries: int, keys: int, window: int | None, documents: Tensor | None, device: torch.device) -> Tensor:
    """Which keys each query sees, `[batch or 1, queries, keys]`. The queries are the last of the keys."""
    distance = torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)
    visible = distance >= 0 if window is None else (distance >= 0) & (distance < window)
    if documents is None:
        return visible[None]
    return visible & (documents.clamp(min=0)[:, :, None] == documents[:, None, :])
