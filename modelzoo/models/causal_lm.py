"""The base class of every family: a decoder and a head over the vocabulary."""

import os
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig

from modelzoo.layers import Linear, LogitsProcessor, RaggedBatch
from modelzoo.models.config import DecoderConfig
from modelzoo.models.decoder import Decoder
from modelzoo.models.output import CausalLMOutput
from modelzoo.models.saving import Origin, save_model
from modelzoo.platforms import platform_for

IGNORED_LABEL = -100


class CausalLM(nn.Module):
    """A family subclasses this with a constructor that takes its config alone, and has its architecture's name."""

    #: The transformers class that reads the family's `config.json`.
    source_config_class: ClassVar[type[PreTrainedConfig]]
    #: The frozen dataclass that the constructor takes.
    config_class: ClassVar[type[DecoderConfig]] = DecoderConfig

    def __init__(self, config: DecoderConfig, decoder: Decoder, *, logit_soft_cap: float | None = None) -> None:
        super().__init__()
        self.config = config
        #: The fields of `generation_config.json`, which give the `Engine` its defaults.
        self.generation_config: dict[str, Any] = {}
        self.origin: Origin | None = None
        self.model = decoder
        self.lm_head = Linear(config.hidden_size, config.vocab_size, bias=False)
        self.lm_head.slot = None  # It may share the embedding, so only its name selects it.
        self.logits_processor = LogitsProcessor(config.vocab_size, soft_cap=logit_soft_cap)
        self.tie_weights()

    def tie_weights(self) -> None:
        if self.config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.get_parameter("weight")

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        output_hidden_states: bool = False,
        *,
        num_items_in_batch: int | Tensor | None = None,
        batch: RaggedBatch | None = None,
    ) -> CausalLMOutput:
        """Run `[batch, tokens]` ids, with transformers' meaning for each argument.

        With `batch`, as under the `Engine`, the ids are `[tokens]` and `logits` has a row per sequence.
        """
        if batch is None and input_ids is not None:
            _check_ids("input_ids", input_ids, self.config.vocab_size)
        # An additive mask, with 0 for the tokens to keep, would otherwise be read the wrong way round.
        if attention_mask is not None and _can_read(attention_mask) and (attention_mask != attention_mask.bool()).any():
            raise ValueError("attention_mask must hold only 0 and 1: 1 for a token, 0 for padding.")
        hidden, hidden_states = self.model(
            input_ids, attention_mask, position_ids, inputs_embeds, output_hidden_states, batch=batch
        )
        output = CausalLMOutput(hidden, self.logits_processor, self.lm_head, hidden_states)
        if labels is not None:
            output.loss = self._loss(hidden, labels.to(hidden.device), num_items_in_batch)
        elif batch is None or not batch.all_logits:
            output.logits = self.logits_processor(hidden, self.lm_head, batch)
        return output

    def save_pretrained(self, folder: str | os.PathLike[str], *, max_shard_size: int | str = "5GB") -> None:
        """Write a Hugging Face folder. If the save fails, a checkpoint that was already there stays whole."""
        save_model(self, folder, max_shard_size)

    def _loss(self, hidden: Tensor, labels: Tensor, num_items: int | Tensor | None) -> Tensor:
        if labels.shape != hidden.shape[:-1]:
            raise ValueError(f"labels must be {list(hidden.shape[:-1])} like the input, not {list(labels.shape)}.")
        targets = F.pad(labels[..., 1:], (0, 1), value=IGNORED_LABEL).flatten()
        counted = targets != IGNORED_LABEL
        targets = targets.where(counted, 0)
        _check_ids("labels", targets, self.config.vocab_size)
        logprobs = self.logits_processor.token_logprobs(hidden.flatten(0, -2), self.lm_head, targets).logprobs
        return -logprobs.where(counted, 0).sum() / (counted.sum() if num_items is None else num_items)


def _check_ids(name: str, ids: Tensor, vocab_size: int) -> None:
    """On a GPU a bad id would be a device-side assertion, which ends the process's use of the device."""
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be a tensor of int32 or int64 token ids.")
    if _can_read(ids) and (outside := (ids < 0) | (ids >= vocab_size)).any():
        raise ValueError(f"{name} holds the token id {int(ids[outside][0])}, outside the vocabulary of {vocab_size}.")


def _can_read(tensor: Tensor) -> bool:
    """Whether its values exist, as they do not while a compiler or a graph is recording."""
    if torch.compiler.is_compiling() or tensor.is_meta or torch._C._are_functorch_transforms_active():
        return False
    return not platform_for(tensor.device).is_recording()
