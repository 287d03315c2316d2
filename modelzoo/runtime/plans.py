"""A step's blocks and head, as a few fused launches over the modules' own parameters."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor

from modelzoo.layers import MLP, LogitsProcessor, MoE, ParallelExperts, RaggedBatch, Rotation, SiluAndMul
from modelzoo.layers.activation import gelu_named
from modelzoo.layers.attention import check_inputs, update_cache
from modelzoo.layers.experts import check_choices
from modelzoo.layers.kv_cache import pages_of
from modelzoo.layers.moe import check_router_logits
from modelzoo.layers.norm import fused_norm
from modelzoo.layers.parallel import ParallelLayer
from modelzoo.models import Gemma2Block
from modelzoo.platforms.collectives import gather_columns, sum_into
from modelzoo.platforms.fused import FusedKernels, NewToken, Norm, Pages, Rotary


class Relay:
    """In a split model: lets a block's last sum over the ranks share a launch with the next block's first norm."""

    def __init__(self, blocks: Sequence[Any] = ()) -> None:
        self.next_norms = {block: following.input_layernorm for block, following in pairwise(blocks)}
        self._held: tuple[Any, ...] = (None, None, None)

    def hand_on(self, norm: Any, hidden: Tensor, normed: Tensor) -> None:
        self._held = (norm, hidden, normed)

    def take(self, norm: Any, hidden: Tensor) -> tuple[Tensor, Norm | None]:
        """The input of the products after `norm`, and the norm that they still have to apply."""
        (used, stream, normed), self._held = self._held, (None, None, None)
        return (normed, None) if used is norm and stream is hidden else (hidden, fused_norm(norm))


def run_block(
    kernels: FusedKernels,
    block: Any,
    hidden: Tensor,
    rotation: Rotation | None,
    batch: RaggedBatch,
    owns_input: bool,
    feeds_head_alone: bool,
    relay: Relay,
) -> Tensor:
    """With `feeds_head_alone`, the rows that the head does not read are left unfinished."""
    layer, (x, norm) = block.self_attn, relay.take(block.input_layernorm, hidden)
    packed = kernels.product(x, layer.qkv_proj.weight, layer.qkv_proj.bias, norm=norm)
    if batch.is_decode:
        attended = _decode_attention(kernels, layer, packed, rotation, batch)
    elif batch.all_logits or not feeds_head_alone:
        attended = layer.attend(packed, rotation, batch)
    else:
        rows = batch.last_rows()
        attended = _attention_of_rows(kernels, layer, packed, rotation, batch, rows)
        return hidden.index_put_((rows,), _after_attention(kernels, block, hidden[rows], attended, True, relay))
    return _after_attention(kernels, block, hidden, attended, owns_input, relay)


def run_head(kernels: FusedKernels, processor: LogitsProcessor, hidden: Tensor, head: Any) -> Tensor:
    logits = kernels.product(hidden, head.weight, head.bias, soft_cap=processor.soft_cap)
    return (logits if processor.group is None else gather_columns(logits, processor.group))[:, : processor.kept_columns]


def summing_group(layer: Any) -> Any:
    """The ranks whose shares make up the output of a projection or of a feed-forward layer, or None."""
    last = layer.experts if isinstance(layer, MoE) else getattr(layer, "down_proj", layer)
    return last.group if isinstance(last, ParallelLayer) else None


def _after_attention(
    kernels: FusedKernels, block: Any, hidden: Tensor, attended: Tensor, owns_input: bool, relay: Relay
) -> Tensor:
    o, mlp, norm = block.self_attn.o_proj, block.mlp, block.post_attention_layernorm
    o_group, mlp_group = summing_group(o), summing_group(mlp)
    if isinstance(block, Gemma2Block):
        projected = _summed(kernels.product(attended, o.weight, _bias_share(o)), o_group)
        hidden = kernels.add_normed(hidden, projected, fused_norm(norm))
        fed = _feed_forward(kernels, mlp, hidden, fused_norm(block.pre_feedforward_layernorm), residual=None)
        return kernels.add_normed(hidden, _summed(fed, mlp_group), fused_norm(block.post_feedforward_layernorm))
    if o_group is None:
        hidden = kernels.product(attended, o.weight, o.bias, residual=hidden, consumes_residual=owns_input)
    else:
        hidden = _add_shares(kernels.product(attended, o.weight, _bias_share(o)), o_group, hidden, norm, relay)
    if mlp_group is None:
        return _feed_forward(kernels, mlp, *relay.take(norm, hidden), residual=hidden)
    share = _feed_forward(kernels, mlp, *relay.take(norm, hidden), residual=None)
    return _add_shares(share, mlp_group, hidden, relay.next_norms.get(block), relay)


def _add_shares(share: Tensor, group: Any, hidden: Tensor, norm: Any, relay: Relay) -> Tensor:
    """The stream plus every rank's `share`. Where `norm` can do that as it normalises, `relay` gets its result."""
    is_plain = not getattr(norm, "fp32_residual", False) and getattr(norm, "override_orig_dtype", None) is None
    if not is_plain or getattr(norm, "group", None) is not group:
        return sum_into(share, group).add_(hidden)
    normed, hidden = norm.forward_with_allreduce_fusion(share, hidden, inplace=True)
    relay.hand_on(norm, hidden, normed)
    return hidden


def _summed(share: Tensor, group: Any) -> Tensor:
    return share if group is None else sum_into(share, group)


def _bias_share(linear: Any) -> Tensor | None:
    """Where the ranks' outputs are summed, only the first adds the bias."""
    return None if isinstance(linear, ParallelLayer) and linear.group.rank() else linear.bias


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


def _feed_forward(
    kernels: FusedKernels, mlp: Any, hidden: Tensor, norm: Norm | None, residual: Tensor | None
) -> Tensor:
    """Of a split layer, this rank's share."""
    if isinstance(mlp, MoE):
        hidden, norm = (hidden, None) if norm is None else kernels.norm_for_products(hidden, norm)
        return _mixture(kernels, mlp, hidden, norm, residual)
    activated, down = _activated(kernels, mlp, hidden, norm), mlp.down_proj
    return kernels.product(activated, down.weight, _bias_share(down), residual=residual, consumes_residual=True)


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
        residual = kernels.product(activated, down.weight, _bias_share(down), gate=opening, residual=residual)
    experts = moe.experts
    chosen = experts.own_choices(chosen) if isinstance(experts, ParallelExperts) else chosen
    matrices = (experts.gate_up_proj, experts.down_proj)
    return kernels.run_experts(x, weights, chosen, *matrices, experts.activation, norm=norm, residual=residual)
