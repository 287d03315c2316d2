"""Llama 1 to 3, and the models that share their architecture, such as SmolLM2."""

from dataclasses import dataclass
from typing import Any, Self

import transformers

from modelzoo.layers import Embedding, RMSNorm, RotaryEmbedding
from modelzoo.models.blocks import DecoderBlock, GatedMLP, SelfAttention
from modelzoo.models.causal_lm import CausalLM
from modelzoo.models.config import DecoderConfig
from modelzoo.models.decoder import Decoder
from modelzoo.models.registry import register_family


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(DecoderConfig):
    hidden_act: str
    rms_norm_eps: float
    attention_bias: bool
    attention_dropout: float | None
    mlp_bias: bool

    @classmethod
    def read(cls, source: transformers.PreTrainedConfig, **values: Any) -> Self:
        if source.rope_parameters.get("partial_rotary_factor") not in (None, 1):
            raise ValueError("partial_rotary_factor is not supported: Llama rotates whole heads.")
        return super().read(source, **values)


def _norm(config: LlamaConfig) -> RMSNorm:
    return RMSNorm(config.hidden_size, eps=config.rms_norm_eps, cast_x_before_out_mul=True)


class LlamaBlock(DecoderBlock):
    def __init__(self, config: LlamaConfig, layer_index: int) -> None:
        super().__init__()
        self.layer_index = layer_index
        self.input_layernorm = _norm(config)
        self.self_attn = SelfAttention(
            config.hidden_size,
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim,
            bias=config.attention_bias,
            dropout=config.attention_dropout or 0.0,
        )
        self.post_attention_layernorm = _norm(config)
        self.mlp = GatedMLP(
            config.hidden_size, config.intermediate_size, activation=config.hidden_act, bias=config.mlp_bias
        )


@register_family("llama")
class LlamaForCausalLM(CausalLM):
    source_config_class = transformers.LlamaConfig
    config_class = LlamaConfig

    def __init__(self, config: LlamaConfig) -> None:
        decoder = Decoder(
            embed_tokens=Embedding(config.vocab_size, config.hidden_size, config.pad_token_id),
            layers=[LlamaBlock(config, index) for index in range(config.num_hidden_layers)],
            norm=_norm(config),
            rotary_emb=RotaryEmbedding(config.head_dim, config.rope_theta, scaling=config.rope_scheme),
        )
        super().__init__(config, decoder)
