"""Causal attention, over dense keys and values or over a paged cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from modelzoo.layers.attention.cache_write import CacheWrite, pages_of, prefill, stores_as_given
from modelzoo.layers.attention.dense import fused_attention, reference_attention
from modelzoo.layers.attention.invariant import attend_cached, attend_dense
from modelzoo.layers.dispatch.gradients import differentiable, is_tracked
from modelzoo.layers.dispatch.op import KernelOp, kernel
from modelzoo.layers.state.batch import PaddedBatch, RaggedBatch
from modelzoo.layers.state.kv_cache import LayerCache
from modelzoo.platforms import ascend, cpu, triton
from modelzoo.platforms.ascend.step import Step, why_unprepared
from modelzoo.platforms.fused import AttentionSpec
from modelzoo.platforms.switches import switches

Batch = RaggedBatch | PaddedBatch | None

_NO_SOFT_CAP = "PyTorch's fused attention has no soft cap"
#: With no more queries than this for each key, the CPU's prefill kernel would leave most of its lanes empty.
_FEW_QUERY_HEADS = 24
_LONG_PROMPT = 512


class Attention(KernelOp):
    """Causal multi-head, grouped-query or multi-query attention: `attention(q, k, v, batch)`.

    With a `RaggedBatch`, the inputs are `[tokens, heads, head_dim]`. The layer adds the new keys and values to the
    batch's cache and attends to each sequence's whole context. Otherwise they are `[batch, tokens, heads, head_dim]`
    and there is no cache. The output has the shape of `q`.

    Args:
        scale: the factor on scores; `head_dim ** -0.5` by default.
        sliding_window: how many keys a query sees, itself included.
        soft_cap: scores become `soft_cap * tanh(scores / soft_cap)`.
        dropout: applies to the probabilities, in training mode with no cache.
    """

    slot = "attention"

    def __init__(
        self,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        scale: float | None = None,
        sliding_window: int | None = None,
        soft_cap: float | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if num_kv_heads < 1 or num_heads % num_kv_heads:
            raise ValueError(f"num_heads ({num_heads}) must be a multiple of num_kv_heads ({num_kv_heads}).")
        for name, value in (("sliding_window", sliding_window), ("soft_cap", soft_cap)):
            if value is not None and value <= 0:
                raise ValueError(f"{name} must be positive or None, not {value}.")
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_dim = head_dim
        self.scale = head_dim**-0.5 if scale is None else scale
        self.sliding_window = sliding_window
        self.soft_cap = soft_cap
        self.dropout = dropout
        self.cache_write = CacheWrite()

    def forward_native(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch = None) -> Tensor:
        if _must_be_invariant(self, batch):
            return _invariant(self, Attention.forward_native, q, k, v, batch)
        return _attend(reference_attention, self, q, k, v, batch)

    def decline_cpu(
        self, q: Tensor, k: Tensor, v: Tensor, batch: Batch = None, *args: Any, **kwargs: Any
    ) -> str | None:
        has_kernel = self.soft_cap is None or _must_be_invariant(self, batch) or _suits_cpu_kernel(q, k, v, batch)
        return None if has_kernel else _NO_SOFT_CAP

    @kernel(backward=True)
    def forward_cpu(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch = None) -> Tensor:
        if _must_be_invariant(self, batch):
            ordinary = Attention.forward_cpu if self.soft_cap is None else Attention.forward_native
            return _invariant(self, ordinary, q, k, v, batch)
        if isinstance(batch, RaggedBatch) and _suits_cpu_kernel(q, k, v, batch) and not _suits_amx(self, batch):
            return _cpu_paged(self, q, k, v, batch)
        return _attend(fused_attention, self, q, k, v, batch)

    def decline_cuda(
        self, q: Tensor, k: Tensor, v: Tensor, batch: Batch = None, *args: Any, **kwargs: Any
    ) -> str | None:
        if _leaves_to_pytorch(self, q, k, v, batch):
            return None if self.soft_cap is None else _NO_SOFT_CAP
        if self.head_dim > triton.MAX_HEAD_DIM:
            return f"the Triton kernels take heads of up to {triton.MAX_HEAD_DIM} features"
        return _mixed_dtypes(q, k, v, batch) or super().decline_cuda(q)

    @kernel(backward=True)
    def forward_cuda(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch = None) -> Tensor:
        if _must_be_invariant(self, batch):
            return _invariant(self, Attention.forward_cuda, q, k, v, batch)
        if _leaves_to_pytorch(self, q, k, v, batch):
            return _attend(fused_attention, self, q, k, v, batch)

        check_inputs(self, q, k, v, batch)
        if isinstance(batch, RaggedBatch):
            return _triton_paged(self, q, k, v, batch)
        return _triton_dense(self, q, k, v, None if batch is None else batch.documents)

    def decline_npu(
        self, q: Tensor, k: Tensor, v: Tensor, batch: Batch = None, *args: Any, **kwargs: Any
    ) -> str | None:
        if reason := super().decline_npu(q, k, v) or _mixed_dtypes(q, k, v, batch):
            return reason
        check_inputs(self, q, k, v, batch)
        reason = _layout_beyond_ascend(self, batch)
        return reason or ascend.attention.why_not_attend(q, self.num_kv_heads, _ascend_step(q, batch), spec_of(self))

    def forward_npu(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch = None) -> Tensor:
        check_inputs(self, q, k, v, batch)
        attend, step = ascend.attention.attend, _ascend_step(q, batch)
        if not isinstance(batch, RaggedBatch):
            return attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), step, self.scale).view(q.shape)
        cache = update_cache(self, k, v, batch)
        if step.is_fresh and stores_as_given(self.cache_write):
            return attend(q, k, v, step, self.scale)
        return attend(q, cache.keys, cache.values, step, self.scale, cache.group)

    def _why_not_fused(self, kernels: Any) -> str | None:
        return f"has heads of over {kernels.MAX_HEAD_DIM} features" if self.head_dim > kernels.MAX_HEAD_DIM else None

    def extra_repr(self) -> str:
        options = {"sliding_window": self.sliding_window, "soft_cap": self.soft_cap, "dropout": self.dropout}
        chosen = "".join(f", {name}={value}" for name, value in options.items() if value)
        return f"{self.num_heads}, {self.num_kv_heads}, {self.head_dim}{chosen}"


def spec_of(layer: Attention) -> AttentionSpec:
    return AttentionSpec(layer.scale, layer.soft_cap, layer.sliding_window)


def check_inputs(layer: Attention, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> None:
    if isinstance(batch, RaggedBatch):
        if not batch.finalized:
            raise ValueError("Call batch.finalize() before using the batch.")
        tokens = batch.token_ids.shape
    elif batch is not None:
        tokens = batch.documents.shape
    elif q.ndim == 4:
        tokens = q.shape[:2]
    else:
        raise ValueError(f"With no RaggedBatch, q must be [batch, tokens, heads, head_dim], not {tuple(q.shape)}.")
    for name, tensor, heads in (("q", q, layer.num_heads), ("k", k, layer.num_kv_heads), ("v", v, layer.num_kv_heads)):
        if tensor.shape != (*tokens, heads, layer.head_dim):
            raise ValueError(f"{name} must have shape {(*tokens, heads, layer.head_dim)}, not {tuple(tensor.shape)}.")


def update_cache(layer: Attention, k: Tensor, v: Tensor, batch: RaggedBatch) -> LayerCache:
    """Add the step's keys and values to the layer's cache, and return that cache."""
    cache = batch.cache.visit(layer)
    layer.cache_write(k, v, cache, batch)
    return cache


def _must_be_invariant(layer: Attention, batch: Batch) -> bool:
    """With dropout, no two calls agree anyway."""
    drops = layer.training and layer.dropout > 0 and not isinstance(batch, RaggedBatch)
    return bool(switches.batch_invariant) and not drops


def _invariant(layer: Attention, ordinary: Any, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
    check_inputs(layer, q, k, v, batch)
    if not isinstance(batch, RaggedBatch):
        documents = None if batch is None else batch.documents
        return attend_dense(layer, spec_of(layer), q, k, v, documents, lambda: ordinary(layer, q, k, v, batch))
    if is_tracked(q, k, v):
        raise ValueError("Batch-invariant attention has no gradient through a cache.")
    return attend_cached(spec_of(layer), q, update_cache(layer, k, v, batch), batch)


def _leaves_to_pytorch(layer: Attention, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> bool:
    """Our kernels have no dropout and no gradient through the cache. For plain causal training, cuDNN is faster."""
    if isinstance(batch, RaggedBatch):
        return is_tracked(q, k, v)
    if layer.training and layer.dropout > 0:
        return True
    plain = batch is None and layer.soft_cap is None and q.shape[1] <= (layer.sliding_window or q.shape[1])
    return plain and q.dtype != torch.float32 and is_tracked(q, k, v)


def _mixed_dtypes(q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> str | None:
    if not q.dtype == k.dtype == v.dtype or (isinstance(batch, RaggedBatch) and batch.cache.dtype != q.dtype):
        return "the queries, keys, values and cache differ in dtype"
    return None


def _layout_beyond_ascend(layer: Attention, batch: Batch) -> str | None:
    if isinstance(batch, RaggedBatch):
        if batch.cache.block_size != ascend.BLOCK_SIZE:
            return f"Ascend's attention takes blocks of {ascend.BLOCK_SIZE} tokens, not {batch.cache.block_size}"
        return why_unprepared(batch)
    if batch is not None:
        return "the lengths of padded or packed sequences are known only to the device"
    return "Ascend's attention has no dropout" if layer.training and layer.dropout > 0 else None


def _ascend_step(q: Tensor, batch: Batch) -> Step:
    return batch.platform_data if isinstance(batch, RaggedBatch) else Step.of_rectangle(len(q), q.shape[1], q.device)


def _suits_cpu_kernel(q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> bool:
    if not isinstance(batch, RaggedBatch) or is_tracked(q, k, v) or cpu.why_unusable(q, k, v):
        return False
    return (batch.cache.dtype, batch.cache.device) == (q.dtype, q.device)


def _suits_amx(layer: Attention, batch: RaggedBatch) -> bool:
    """PyTorch's attention uses the matrix unit, which over long prompts makes up for gathering their keys."""
    if not batch.finalized or batch.is_decode or layer.soft_cap is not None:
        return False
    return cpu.has_matrix_unit(batch.cache.dtype) and batch.num_tokens >= _LONG_PROMPT * batch.num_sequences


def _cpu_paged(layer: Attention, q: Tensor, k: Tensor, v: Tensor, batch: RaggedBatch) -> Tensor:
    check_inputs(layer, q, k, v, batch)
    cache = update_cache(layer, k, v, batch)
    pages, spec = pages_of(cache, batch), spec_of(layer)
    if batch.is_decode or batch.max_new_length * layer.num_heads <= _FEW_QUERY_HEADS * layer.num_kv_heads:
        return cpu.kernels.attend(q, None, pages, spec)
    out = q.new_empty(q.shape) if batch.num_tokens == len(q) else q.new_zeros(q.shape)
    if decodes := batch.num_decodes:
        cpu.kernels.decode_attention(out, q[:decodes], pages, spec)
    cpu.kernels.prefill_attention(out, range(decodes, batch.num_tokens), q, pages, spec)
    return out


def _triton_paged(layer: Attention, q: Tensor, k: Tensor, v: Tensor, batch: RaggedBatch) -> Tensor:
    cache, shape, spec = update_cache(layer, k, v, batch), batch.shape, spec_of(layer)
    is_padded = not batch.is_decode and (shape is not None or batch.num_tokens < len(q))
    out = q.new_zeros(q.shape) if is_padded else q.new_empty(q.shape)
    paged, decodes = (q, cache.keys, cache.values, out, batch.block_tables[cache.group]), len(q)
    if not batch.is_decode:
        if shape is None:
            decodes, stop, longest, fresh = (
                batch.num_decodes,
                batch.num_sequences,
                batch.max_new_length,
                batch.num_fresh,
            )
            first = decodes
        else:
            decodes, first, stop, longest = shape.decodes, shape.first_prompt, shape.sequences, shape.longest
            fresh = stop if shape.are_fresh else 0
        # Where nothing came before, the step's own keys are all that there is, and are faster to read than the cache.
        first_fresh = max(stop - (fresh if stores_as_given(layer.cache_write) else 0), first)
        prefill(paged, batch, range(first, first_fresh), longest, spec)
        prefill((q, k, v, out, None), batch, range(first_fresh, stop), longest, spec)
    if decodes:  # Last, since a graph's prompts may have taken in a few of these as fresh.
        rows = (batch.token_to_sequence, batch.positions, batch.counters)
        triton.decode_attention.decode_attention(*paged, *rows, batch.cache.block_size, decodes, spec)
    return out


def _triton_dense(layer: Attention, q: Tensor, k: Tensor, v: Tensor, documents: Tensor | None) -> Tensor:
    spec = spec_of(layer)

    def backward(grads: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_masses: Tensor) -> Any:
        results = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
        triton.attention_backward.dense_attention_backward(
            grads[0], q, k, v, out, log_masses, documents, *results, spec
        )
        return results

    return differentiable(
        lambda q, k, v: triton.prefill_attention.dense_attention(q, k, v, documents, spec),
        backward,
        lambda q, k, v: reference_attention(spec, q, k, v, documents, 0.0),
        *(q, k, v),
        keeps_outputs=True,
    )[0]


def _attend(dense: Callable[..., Tensor], layer: Attention, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
    """Apply `dense` to the whole padded batch, or to each sequence of a ragged one with its cached context."""
    check_inputs(layer, q, k, v, batch)
    if not isinstance(batch, RaggedBatch):
        documents = None if batch is None else batch.documents
        return dense(spec_of(layer), q, k, v, documents, layer.dropout if layer.training else 0.0)
    cache = update_cache(layer, k, v, batch)
    out = q.new_zeros(q.shape)
    for sequence, slots in zip(batch.sequences, batch.context_slots(cache.group), strict=True):
        if layer.sliding_window is not None:
            slots = slots[max(0, sequence.cached_length + 1 - layer.sliding_window) :]
        keys, values = (stored.index_select(0, slots).to(q.dtype)[None] for stored in (cache.keys, cache.values))
        out[sequence.rows] = dense(spec_of(layer), q[None, sequence.rows], keys, values, None, 0.0)[0]
    return out
