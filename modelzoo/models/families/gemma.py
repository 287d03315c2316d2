"""Gemma: Llama with scaled embeddings, GELU, and norms that scale by 1 + weight."""

from typing import Any, ClassVar

import transformers
from torch import nn

from modelzoo.layers import GemmaRMSNorm
from modelzoo.models.decoder import Decoder
from modelzoo.models.families.llama import LlamaBlock, LlamaConfig, LlamaForCausalLM, attention_biases
from modelzoo.models.registry import register_family


def gemma_values(source: transformers.PreTrainedConfig) -> dict[str, Any]:
    """What every generation of Gemma reads alike."""
    if getattr(source, "use_bidirectional_attention", None):
        raise ValueError("use_bidirectional_attention is not supported: attention is always causal.")
    return attention_biases(source)


class GemmaBlock(LlamaBlock):
    @staticmethod
    def build_norm(config: Any, width: int) -> nn.Module:
        return GemmaRMSNorm(width, eps=config.rms_norm_eps)


@register_family("gemma")
class GemmaForCausalLM(LlamaForCausalLM):
    source_config_class: ClassVar[type[transformers.PreTrainedConfig]] = transformers.GemmaConfig
    block_class: ClassVar[type[LlamaBlock]] = GemmaBlock

    @classmethod
    def read_config(cls, source: transformers.PreTrainedConfig) -> LlamaConfig:
        # The published configs say "gelu", but the models were trained with its tanh approximation.
        activation = "gelu_pytorch_tanh" if source.hidden_act == "gelu" else source.hidden_act
        return LlamaConfig.read(source, hidden_act=activation, **gemma_values(source))

    @classmethod
    def build_decoder(cls, config: Any, *, embedding_scale: float | None = None) -> Decoder:
        return super().build_decoder(config, embedding_scale=embedding_scale or config.hidden_size**0.5)
