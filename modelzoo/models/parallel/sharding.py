"""Tensor parallelism for a built model: its attention, feed-forward layers and vocabulary are split between ranks."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from modelzoo.checkpoint.layout import packings_of
from modelzoo.checkpoint.reading import listing
from modelzoo.layers import MLP, Experts, GatedMLP, GemmaRMSNorm, Packing, RMSNorm, Split, VocabParallelEmbedding
from modelzoo.layers.parallel import ColumnParallelLinear, ParallelExperts, ParallelLayer, RowParallelLinear
from modelzoo.models.base import ModelBase
from modelzoo.models.blocks import DecoderBlock, SelfAttention
from modelzoo.models.checks import can_read
from modelzoo.models.parallel.splittable import VOCABULARY, candidates
from modelzoo.platforms.ranks import agree, share_random_state

logger = logging.getLogger(__name__)


class Sharding:
    """Splits a model, with no word between the ranks, and remembers how."""

    def __init__(self, model: ModelBase, group: dist.ProcessGroup, by_expert: bool) -> None:
        if by_expert and not any(isinstance(module, Experts) for module in model.modules()):
            raise ValueError(f"expert_parallel needs a mixture of experts, and {type(model).__name__} has none.")
        self.group, self.by_expert = group, by_expert
        #: As they were in the whole model, and are in its checkpoints.
        self.packings = packings_of(model)
        obstacles = dict(candidates(model))
        #: Why each of these modules stays whole on every rank.
        self.kept_whole = {name: reason for name, reason in obstacles.items() if reason is not None}
        self._kinds = {name: _kind(model, name) for name in obstacles if name not in self.kept_whole}
        self.repeat_on(model)
        self._layers = {name: module for name, module in model.named_modules() if isinstance(module, ParallelLayer)}
        if self.kept_whole and group.rank() == 0:
            reasons = [f"{name} ({reason})" for name, reason in self.kept_whole.items()]
            logger.warning("Kept whole on every rank, unless their code sets shardable = True: %s.", listing(reasons))

    def repeat_on(self, model: ModelBase) -> None:
        """Split the same modules of `model`, as far as it has them."""
        for name, kind in self._kinds.items():
            try:
                if kind is not None and _kind(model, name) is kind:
                    self._split(model, name, kind)
            except ValueError as error:
                raise ValueError(f"{name} does not fit tensor_parallel={self.group.size()}. {error}") from None
        for block in (module for module in model.modules() if isinstance(module, DecoderBlock)):
            for norm in (child for child in block.children() if isinstance(child, RMSNorm | GemmaRMSNorm)):
                norm.group = self.group

    def check(self, model: nn.Module) -> None:
        """Whatever wraps or replaces a split layer knows nothing of the other ranks."""
        modules = dict(model.named_modules())
        for name, layer in self._layers.items():
            owner, _, attribute = name.rpartition(".")
            if owner in modules and getattr(modules[owner], attribute, layer) is not layer:
                raise ValueError(f"{name} was replaced after it was split between ranks. Pass it in parts= instead.")

    def start_pass(self, model: ModelBase, *inputs: Tensor | None) -> None:
        """Before a call with no cache: the ranks must have the same inputs and, to train, the same dropout."""
        if any(x is not None and not can_read(x) for x in inputs):
            return
        self.check(model)
        agree(self.group, "the model's inputs or mode", (model.training, *map(_fingerprint, inputs)))
        if model.training:
            share_random_state(self.group, model.device)

    def _split(self, model: Any, name: str, kind: type) -> None:
        if name == VOCABULARY:
            return self._split_vocabulary(model)
        module, ranks = model.get_submodule(name), self.group.size()
        if kind is Experts:
            sizes = (*module.down_proj.shape, module.activation)
            model.set_submodule(name, self._like(module, ParallelExperts, *sizes, by_expert=self.by_expert))
        elif kind is SelfAttention:
            self._split_attention(module)
        else:
            inner = Split.evenly(module.down_proj.in_features, ranks)
            module.down_proj = self._rows(module.down_proj)
            if kind is MLP:
                module.up_proj = self._columns(module.up_proj, inner)
            else:
                module.gate_up_proj = self._columns(module.gate_up_proj, Split.packed([inner, inner]))
                module.packings = {"gate_up_proj": Packing.gate_up(inner.width(self.group.rank()))}
                module.group = self.group

    def _split_attention(self, module: Any) -> None:
        attention, ranks = module.attn, self.group.size()
        heads, kv_heads, head_dim = attention.num_heads, attention.num_kv_heads, attention.head_dim
        fitting = [n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]
        if ranks not in fitting:
            raise ValueError(f"Its {heads} heads and {kv_heads} KV heads can be split between {fitting} ranks.")
        split = Split.packed([Split.by_heads(count, head_dim, ranks) for count in (heads, kv_heads, kv_heads)])
        module.qkv_proj, module.o_proj = self._columns(module.qkv_proj, split), self._rows(module.o_proj)
        attention.num_heads, attention.num_kv_heads = heads // ranks, max(kv_heads // ranks, 1)
        module.packings = {"qkv_proj": Packing.qkv(attention.num_heads, attention.num_kv_heads, head_dim)}
        module.group = self.group

    def _split_vocabulary(self, model: Any) -> None:
        table, head = model.model.embed_tokens, model.lm_head
        sizes = (*table.weight.shape, table.padding_idx)
        model.model.embed_tokens = self._like(table, VocabParallelEmbedding, *sizes, scale=table.scale)
        model.lm_head = self._columns(head, Split.padded(head.out_features, self.group.size()))
        model.logits_processor.group = self.group
        if head.weight is table.weight:
            model.lm_head.weight = model.model.embed_tokens.weight

    def _columns(self, linear: Any, split: Split) -> nn.Module:
        sizes = (linear.in_features, linear.out_features, linear.bias is not None)
        return self._like(linear, ColumnParallelLinear, *sizes, split=split)

    def _rows(self, linear: Any) -> nn.Module:
        return self._like(linear, RowParallelLinear, linear.in_features, linear.out_features, linear.bias is not None)

    def _like(self, whole: nn.Module, cls: type, *args: Any, **options: Any) -> nn.Module:
        """A parallel layer with this rank's share of the values of `whole`, if that has any yet."""
        with torch.device("meta"):
            layer = cls(*args, group=self.group, **options)
        layer.take_shares(whole)
        return layer


def split_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor, Split]]:
    """Each parameter that is a shard, under each of its names."""
    for owner, module in model.named_modules(remove_duplicate=False):
        for name, split in module.splits.items() if isinstance(module, ParallelLayer) else ():
            yield f"{owner}.{name}", getattr(module, name), split


def splits_of(model: nn.Module) -> dict[str, Split]:
    return {name: split for name, _, split in split_tensors(model)}


def _fingerprint(x: Tensor | None) -> Any:
    """The values of ids and masks, and the first feature of embeddings."""
    if x is None:
        return None
    values = x[..., :1] if x.ndim > 2 else x
    return x.shape, blake2b(values.detach().cpu().double().numpy().tobytes()).digest()


def _kind(model: nn.Module, name: str) -> type | None:
    if name == VOCABULARY:
        return nn.Embedding
    try:
        module = model.get_submodule(name)
    except AttributeError:
        return None
    return next((kind for kind in (SelfAttention, GatedMLP, MLP, Experts) if isinstance(module, kind)), None)
