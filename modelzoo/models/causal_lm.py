"""The base class of every family: a decoder and a head over the vocabulary."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig

from modelzoo.layers import Experts, Linear, LogitsProcessor, MoE, RaggedBatch
from modelzoo.layers.dispatch.stock import why_changed
from modelzoo.layers.logits import is_repeatable
from modelzoo.layers.moe.mixture import balancing_loss
from modelzoo.layers.parallel import ParallelLayer
from modelzoo.models.base import ModelBase
from modelzoo.models.checks import check_indices
from modelzoo.models.config import DecoderConfig
from modelzoo.models.decoder import Decoder
from modelzoo.models.loading.matching import replace_weights
from modelzoo.models.output import CausalLMOutput
from modelzoo.models.parallel.gathering import gradient_norm
from modelzoo.models.saving.save import save_model

IGNORED_LABEL = -100


class CausalLM(ModelBase):
    """A family subclasses this, with its architecture's name and a constructor that takes its config alone."""

    #: The transformers class that reads the family's `config.json`.
    source_config_class: ClassVar[type[PreTrainedConfig]]

    def __init__(
        self, config: DecoderConfig, decoder: Decoder, *, logit_scale: float = 1.0, logit_soft_cap: float | None = None
    ) -> None:
        super().__init__()
        self.config, self.generation_config = config, {}
        self.model = decoder
        self.lm_head = Linear(config.hidden_size, config.vocab_size, bias=False)
        self.lm_head.slot = None  # It may share the embedding, so only its name selects it.
        self.logits_processor = LogitsProcessor(config.vocab_size, scale=logit_scale, soft_cap=logit_soft_cap)
        self.tie_weights()
        self.register_load_state_dict_post_hook(_tie_again)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "logits_processor" and isinstance(value, LogitsProcessor):
            value.unpadded_size = self.config.vocab_size
        super().__setattr__(name, value)

    @classmethod
    def text_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """The part of a `config.json` that describes the language model, which is usually all of it."""
        return fields

    @classmethod
    def read_config(cls, source: PreTrainedConfig) -> DecoderConfig:
        """The frozen dataclass that the constructor takes."""
        return DecoderConfig.read(source)

    def initialize(self, name: str, module: nn.Linear | nn.Embedding | Experts) -> None:
        """Draw one module's random weights, for `from_config`."""
        for kind, parameter in module.named_parameters(recurse=False):
            if kind == "bias":
                parameter.zero_()
            elif kind in ("weight", "gate_up_proj", "down_proj"):
                parameter.normal_(std=self.config.initializer_range)
        if isinstance(module, nn.Embedding) and module.padding_idx is not None:
            module.weight[module.padding_idx] = 0

    def tie_weights(self) -> None:
        if self.config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.get_parameter("weight")

    @property
    def vocab_size(self) -> int:
        """How many token ids the model reads, with the embedding that it has now."""
        return _rows_of(self.model.embed_tokens, self.config.vocab_size)

    @property
    def num_logits(self) -> int:
        """How many it predicts, with the head that it has now."""
        rows = _rows_of(self.lm_head, self.config.vocab_size)
        return min(rows, getattr(self.logits_processor, "kept_columns", None) or rows)

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embed_tokens

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head

    @property
    def is_gradient_checkpointing(self) -> bool:
        """Without it, peft hooks the embedding, and no step could be one graph."""
        return bool(getattr(self.model, "gradient_checkpointing", False))

    def gradient_checkpointing_enable(self) -> None:
        """Run each block again in the backward pass instead of keeping its activations."""
        self.model.gradient_checkpointing = True

    def gradient_checkpointing_disable(self) -> None:
        self.model.gradient_checkpointing = False

    def prepare_inputs_for_generation(self, *args: Any, **kwargs: Any) -> Any:
        """peft's CAUSAL_LM wrapper looks this up when it is built."""
        raise TypeError("A modelzoo model generates through modelzoo.Engine(model).")

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        output_hidden_states: bool | None = False,
        output_router_logits: bool | None = None,
        *,
        num_items_in_batch: int | Tensor | None = None,
        batch: RaggedBatch | None = None,
        **wrapper_flags: Any,
    ) -> CausalLMOutput:
        """Run `[batch, tokens]` ids, with transformers' meaning for each argument.

        With `batch`, as under the `Engine`, the ids are `[tokens]` and `logits` has a row per sequence.
        """
        for flag, value in wrapper_flags.items():  # peft passes these whether or not its caller did.
            if not (flag == "return_dict" or (flag in ("output_attentions", "use_cache") and not value)):
                raise TypeError(f"{type(self).__name__}.forward does not take '{flag}'.")
        if batch is None and input_ids is not None:
            check_indices("input_ids", input_ids, self.vocab_size)
        # Checked before any work is queued, since the check waits for the device.
        targets = None if labels is None else _shifted(labels, self.num_logits)
        if batch is None and self.sharding is not None:
            self.sharding.start_pass(self, input_ids, attention_mask, position_ids, inputs_embeds, labels)
        if output_router_logits is None:
            output_router_logits = batch is None and getattr(self.config, "output_router_logits", False)

        routed = [module for module in self.modules() if isinstance(module, MoE)] if output_router_logits else []
        router_logits: list[Tensor] = []
        for module in routed:
            module.recorded_logits = router_logits
        try:
            hidden, hidden_states = self.model(
                input_ids, attention_mask, position_ids, inputs_embeds, bool(output_hidden_states), batch=batch
            )
        finally:
            for module in routed:
                module.recorded_logits = None

        output = CausalLMOutput(hidden, self.logits_processor, self.lm_head, hidden_states)
        share: Tensor | int = 1
        if targets is not None:
            total, count = self._summed_loss(output, targets.to(hidden.device))
            output.loss = total / (count if num_items_in_batch is None else num_items_in_batch)
            share = 1 if num_items_in_batch is None else count / num_items_in_batch
        elif batch is None or not batch.all_logits:
            output.logits = self.logits_processor(hidden, self.lm_head, batch)
        if routed:
            if len(router_logits) < len(routed):
                raise ValueError("output_router_logits needs every MoE layer to call its router_logits method.")
            output.router_logits = tuple(router_logits)
            output.aux_loss = balancing_loss(router_logits, routed[0].router.top_k, attention_mask)
            if output.loss is not None:
                # A mean over this micro-batch, so it counts by its share of the labels.
                output.loss = output.loss + getattr(self.config, "router_aux_loss_coef", 0.0) * share * output.aux_loss
        return output

    def load_weights(
        self, weights: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]], *, partial: bool = False
    ) -> None:
        """Copy tensors into the model in place, so that an `Engine` over it sees them at once.

        They have a checkpoint's names, a transformers model's, or this model's own. With `partial`, some may be left
        out. On an error, nothing has changed.
        """
        replace_weights(self, weights, partial=partial)

    def save_pretrained(self, folder: str | os.PathLike[str], *, max_shard_size: int | str = "5GB") -> None:
        """Write a Hugging Face folder. If the save fails, a checkpoint that was already there stays whole.

        For a model that is split between ranks, all of them call it, and the first writes the whole checkpoint.
        """
        save_model(self, folder, max_shard_size)

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """As `torch.nn.utils.clip_grad_norm_`, which in a split model would see only one rank's share of the norm."""
        if self.sharding is None:
            return nn.utils.clip_grad_norm_(self.parameters(), max_norm)
        norm = gradient_norm(self, self.sharding.group)
        nn.utils.clip_grads_with_norm_(self.parameters(), max_norm, norm)
        return norm

    def _summed_loss(self, output: CausalLMOutput, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Also how many labels count. `output` gets its logits, unless they are large and can be computed again."""
        hidden, processor, head = output.last_hidden_state, self.logits_processor, self.lm_head
        if targets.shape != hidden.shape[:-1]:
            raise ValueError(f"labels must be {list(hidden.shape[:-1])} like the input, not {list(targets.shape)}.")
        counted, targets = targets.flatten() != IGNORED_LABEL, targets.flatten().clamp(min=0)
        if is_deferred := is_repeatable(processor, head) and len(targets) > processor.rows_per_slice():
            output.defer_logits()
        else:
            output.logits = processor(hidden, head)
        if is_deferred or type(processor).token_logprobs is not LogitsProcessor.token_logprobs:
            scored = processor.token_logprobs(hidden.flatten(0, -2), head, targets)
        else:
            scored = processor.logprobs.score(output.logits.flatten(0, -2), targets)
        return -scored.logprobs.where(counted, 0).sum(), counted.sum()


def _rows_of(table: nn.Module, configured: int) -> int:
    """Of an embedding or a head. A user's own may serve more ids than its weight has rows."""
    weight = getattr(table, "weight", None)
    if isinstance(table, ParallelLayer) or not isinstance(weight, Tensor) or weight.ndim != 2:
        return configured
    is_plain = isinstance(table, nn.Embedding | nn.Linear) and why_changed(table) is None
    return len(weight) if is_plain else max(len(weight), configured)


def _tie_again(model: CausalLM, _: object) -> None:
    """`load_state_dict(assign=True)` makes two parameters of one tensor, which would then be trained apart."""
    head, embedding = (getattr(module, "weight", None) for module in (model.lm_head, model.model.embed_tokens))
    if head is not None and embedding is not None and (head.is_meta or head.data_ptr() == embedding.data_ptr()):
        model.tie_weights()


def _shifted(labels: Tensor, vocab_size: int) -> Tensor:
    """What each position should predict."""
    targets = F.pad(labels[..., 1:], (0, 1), value=IGNORED_LABEL)
    check_indices("labels", targets.where(targets != IGNORED_LABEL, 0), vocab_size)
    return targets
