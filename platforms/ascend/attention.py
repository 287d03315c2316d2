"""Ascend's cache write, and its attention over packed sequences."""

from typing import Any

import torch
import torch_npu
from torch import Tensor

from modelzoo.platforms.ascend import BLOCK_SIZE
from modelzoo.platforms.ascend.step import Call, Step
from modelzoo.platforms.fused import AttentionSpec

#: Which others the packed layout takes varies with the release of CANN.
_HEAD_DIMS = (64, 128)
_MAX_HEADS, _MAX_GROUP, _MAX_SEQUENCES = 256, 64, 4096
#: Causal, with the queries at the end of the keys.
_BOTTOM_RIGHT = 3


def write_cache(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor, block_size: int) -> None:
    """Store the first rows, one for each of `slots`. The operator has no slot that means nowhere."""
    k, v = (new[: len(slots)].to(keys.dtype).contiguous() for new in (k, v))
    caches = (stored.unflatten(0, (-1, block_size)) for stored in (keys, values))
    torch_npu.npu_scatter_pa_kv_cache(k, v, *caches, slots, cache_mode="Norm")


def why_not_attend(q: Tensor, kv_heads: int, step: Step, spec: AttentionSpec) -> str | None:
    heads, head_dim = q.shape[-2:]
    if q.dtype == torch.float32:
        return "Ascend's attention takes only float16 and bfloat16"
    if spec.soft_cap is not None:
        return "Ascend's attention has no soft cap"
    if head_dim not in _HEAD_DIMS:
        return f"Ascend's attention takes heads of 64 or 128 features, not {head_dim}"
    # The vendor documents its window as ignored for single queries.
    if spec.window is not None and step.longest > spec.window:
        return "a sequence is longer than the sliding window"
    if heads > _MAX_HEADS or heads > _MAX_GROUP * kv_heads:
        return f"Ascend's attention takes up to {_MAX_HEADS} heads, and {_MAX_GROUP} for each key"
    if not 0 < len(step.ends) <= _MAX_SEQUENCES:
        return f"Ascend's attention takes from 1 to {_MAX_SEQUENCES} sequences"
    return None


def attend(q: Tensor, keys: Tensor, values: Tensor, step: Step, scale: float, group: int | None = None) -> Tensor:
    """Attend over the cache of that `group` or, with none, over the step's own keys. Padding rows give zeros."""
    rows = step.ends[-1]
    options = {"num_key_value_heads": keys.shape[1], "scale": scale, "atten_mask": step.mask}
    if group is None:
        parts = [_attend(q[:rows], keys[:rows].contiguous(), values[:rows].contiguous(), step.ends, step.ends, options)]
    else:
        keys, values = (stored.flatten(1).unflatten(0, (-1, BLOCK_SIZE)) for stored in (keys, values))
        parts = [_attend_paged(q, keys, values, call, options) for call in step.calls_for(group, len(keys))]
    if rows < len(q):
        parts.append(torch.zeros_like(q[rows:]))
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _attend_paged(q: Tensor, keys: Tensor, values: Tensor, call: Call, options: dict[str, Any]) -> Tensor:
    table = call.block_table
    if call.lengths[0] > len(keys) * BLOCK_SIZE:  # Alone it is longer than the cache, so it names a block twice.
        keys, values = keys.index_select(0, table[0]), values.index_select(0, table[0])
        table = torch.arange(len(keys), dtype=table.dtype, device=table.device)[None]
    paging = {"block_table": table, "block_size": BLOCK_SIZE}
    return _attend(q[call.rows], keys, values, call.ends, call.lengths, options | paging)


def _attend(
    q: Tensor, keys: Tensor, values: Tensor, ends: list[int], key_lengths: list[int], options: dict[str, Any]
) -> Tensor:
    """`key_lengths` are running totals, unless there is a block table."""
    return torch_npu.npu_fused_infer_attention_score(
        q.contiguous(),
        keys,
        values,
        input_layout="TND",
        num_heads=q.shape[1],
        sparse_mode=_BOTTOM_RIGHT,
        actual_seq_lengths=ends,
        actual_seq_lengths_kv=key_lengths,
        **options,
    )[0]
