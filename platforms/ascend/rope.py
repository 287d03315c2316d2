"""Ascend's rotary embedding: the one operator with both styles and partial widths that leaves its inputs alone."""

import torch
import torch_npu
from torch import Tensor

_ALIGNMENT_BYTES = 64


def why_not_rotate(q: Tensor, k: Tensor, head_dim: int, rotary_dim: int) -> str | None:
    if q.dtype != k.dtype:
        return "the queries and keys differ in dtype"
    multiple = _ALIGNMENT_BYTES // q.itemsize
    if head_dim % multiple or rotary_dim % multiple:
        return f"Ascend's RoPE takes widths that are multiples of {multiple}"
    return None


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Rotate `q` and `k`, `[..., heads, head_dim]`, by the angles `[..., pairs]`."""
    tokens = q.shape[:-2].numel()
    # It looks angles up by position. A row for each token serves every scheme, those that depend on length too.
    table = torch.cat((cos, sin), -1).to(q.dtype).expand(*q.shape[:-2], -1).reshape(tokens, -1)
    q_out, k_out = torch_npu.npu_mrope(
        torch.arange(tokens, device=q.device),
        q.reshape(tokens, -1),
        k.reshape(tokens, -1),
        table,
        q.shape[-1],
        rotary_mode="interleave" if interleaved else "half",
    )
    return q_out.reshape(q.shape), k_out.reshape(k.shape)
