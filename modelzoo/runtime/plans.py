"""A step's blocks and head, as a few fused launches over the modules' own parameters."""

from typing import Any

from torch import Tensor

from modelzoo.layers import MLP, LogitsProcessor, MoE, RaggedBatch, Rotation, SiluAndMul
from modelzoo.layers.activation import gelu_named
from modelzoo.layers.attention import check_inputs, update_cache
from modelzoo.layers.experts import check_choices
from modelzoo.layers.kv_cache import pages_of
from modelzoo.layers.moe import check_router_logits
from modelzoo.layers.norm import fused_norm
from modelzoo.models import Gemma2Block
from modelzoo.platforms.fused import FusedKernels, NewToken, Norm, Pages, Rotary


def run_block(
    kernels: FusedKernels,
    block: Any,
    hidden: Tensor,
    rotation: Rotation | None,
    batch: RaggedBatch,
    owns_input: bool,
    feeds_head_alone: bool,
) -> Tensor:
    """With `feeds_head_alone`, the rows that the head does not read are left unfinished."""
    layer = block.self_attn
    packed = kernels.product(hidden, layer.qkv_proj.weight, layer.qkv_proj.bias, norm=fused_norm(block.input_layernorm))
    if batch.is_decode:
        attended = _decode_attention(kernels, layer, packed, rotation, batch)
    elif batch.all_logits or not feeds_head_alone:
        attended = layer.attend(packed, rotation, batch)
    else:
        rows = batch.last_rows()
        attended = _attention_of_rows(kernels, layer, packed, rotation, batch, rows)
        return hidden.index_put_((rows,), _after_attention(kernels, block, hidden[rows], attended, True))
    return _after_attention(kernels, block, hidden, attended, owns_input)


def run_head(kernels: FusedKernels, processor: LogitsProcessor, hidden: Tensor, head: Any) -> Tensor:
    return kernels.product(hidden, head.weight, head.bias, soft_cap=processor.soft_cap)[:, : processor.vocab_size]


def _after_attention(kernels: FusedKernels, block: Any, hidden: Tensor, attended: Tensor, owns_input: bool) -> Tensor:
    o, norm = block.self_attn.o_proj, fused_norm(block.post_attention_layernorm)
    if not isinstance(block, Gemma2Block):
        hidden = kernels.product(attended, o.weight, o.bias, residual=hidden, consumes_residual=owns_input)
        return _feed_forward(kernels, block.mlp, hidden, norm, residual=hidden)
    hidden = kernels.add_normed(hidden, kernels.product(attended, o.weight, o.bias), norm)
    fed = _feed_forward(kernels, block.mlp, hidden, fused_norm(block.pre_feedforward_layernorm), residual=None)
    return kernels.add_normed(hidden, fed, fused_norm(block.post_feedforward_layernorm))


def _decode_attention(
    kernels: FusedKernels, layer: Any, packed: Tensor, rotation: Rotation | None, batch: RaggedBatch
) -> Tensor:
    attention, (q, k, v) = layer.attn, layer.split_heads(packed)
    check_inputs(attention, q, k, v, batch)
    normed = layer.q_norm is not None and layer.k_norm is not None
    q_norm, k_norm = (fused_norm(layer.q_norm), fused_norm(layer.k_norm)) if normed else (None, None)
    for norm in filter(None, (q_norm, k_norm)):
        norm.check(q)
    rotary = None if rotation is None else Rotary(rotation.cos, rotation.sin, rotation.rope.interleaved)
    cache = batch.cache.visit(attention)
    new = NewToken(k, v, batch.group_slots[cache.group], q_norm, k_norm, rotary)
    return _attend(kernels, attention, q, new, pages_of(cache, batch))


def _attention_of_rows(
    kernels: FusedKernels, layer: Any, packed: Tensor, rotation: Rotation | None, batch: RaggedBatch, rows: Tensor
) -> Tensor:
    """Every token is cached, but only these attend."""
    q, k, v = layer.prepare_heads(packed, rotation)
    check_inputs(layer.attn, q, k, v, batch)
    pages = pages_of(update_cache(layer.attn, k, v, batch), batch)
    pages = pages._replace(sequences=pages.sequences[rows], positions=pages.positions[rows])
    return _attend(kernels, layer.attn, q[rows], None, pages)


def _attend(kernels: FusedKernels, attention: Any, q: Tensor, new: NewToken | None, pages: Pages) -> Tensor:
    return kernels.attend(q, new, pages, attention.scale, attention.soft_cap, attention.sliding_window).flatten(1)


def _feed_forward(kernels: FusedKernels, mlp: Any, hidden: Tensor, norm: Norm, residual: Tensor | None) -> Tensor:
    if isinstance(mlp, MoE):
        return _mixture(kernels, mlp, *kernels.norm_for_products(hidden, norm), residual)
    activated, down = _activated(kernels, mlp, hidden, norm), mlp.down_proj
    return kernels.product(activated, down.weight, down.bias, residual=residual, consumes_residual=True)


def _activated(kernels: FusedKernels, mlp: Any, x: Tensor, norm: Norm | None) -> Tensor:
    if isinstance(mlp, MLP):
        return kernels.product(x, mlp.up_proj.weight, mlp.up_proj.bias, norm=norm, activation=mlp.activation)
    act_fn, gate_up = mlp.act_fn, mlp.gate_up_proj
    activation = "silu" if isinstance(act_fn, SiluAndMul) else gelu_named(act_fn.approximate)
    return kernels.product(x, gate_up.weight, gate_up.bias, norm=norm, activation=activation, gated=True)


def _mixture(kernels: FusedKernels, moe: Any, x: Tensor, norm: Norm | None, residual: Tensor | None) -> Tensor:
    logits = kernels.product(x, moe.gate.weight, moe.gate.bias, norm=norm, unrounded=True)
    check_router_logits(logits, moe.router.top_k)
    weights, chosen = kernels.choose_experts(logits, moe.router.top_k, moe.router.renormalize)
    check_choices(moe.experts, x, weights, chosen)
    if (shared := moe.shared_expert) is not None:
        # Each small launch comes just before a large one, whose weights arrive in the meantime.
        activated, gate, down = _activated(kernels, shared, x, norm), moe.shared_expert_gate, shared.down_proj
        opening = kernels.product(x, gate.weight, gate.bias, norm=norm, unrounded=True)
        residual = kernels.product(activated, down.weight, down.bias, gate=opening, residual=residual)
    experts = moe.experts
    matrices = (experts.gate_up_proj, experts.down_proj)
    return kernels.run_experts(x, weights, chosen, *matrices, experts.activation, norm=norm, residual=residual)
