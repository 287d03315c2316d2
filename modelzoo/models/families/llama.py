"""Llama 1 to 3, and the models that share their architecture, such as SmolLM2. Most other families start from it."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import transformers
from torch import nn

from modelzoo.layers import Embedding, GatedMLP, RMSNorm, RotaryEmbedding
from modelzoo.layers.rope.schemes import RopeScheme, read_scheme
from modelzoo.models.blocks import DecoderBlock, SelfAttention
from modelzoo.models.causal_lm import CausalLM
from modelzoo.models.config import DecoderConfig
from modelzoo.models.decoder import Decoder
from modelzoo.models.registry import register_family


def read_rope(source: transformers.PreTrainedConfig, parameters: dict[str, Any]) -> tuple[float, RopeScheme]:
    """The base and the scheme in one block of `rope_parameters`."""
    if parameters.get("partial_rotary_factor") not in (None, 1):
        raise ValueError(f"partial_rotary_factor is not supported: {source.model_type} rotates whole heads.")
    return parameters["rope_theta"], read_scheme(
        {**parameters, "max_position_embeddings": source.max_position_embeddings}
    )


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(DecoderConfig):
    rms_norm_eps: float
    pad_token_id: int | None
    rope_theta: float
    rope_scheme: RopeScheme
    qk_norm: bool = False

    @property
    def context_length(self) -> int:
        return self.rope_scheme.context_length(self.max_position_embeddings)

    @classmethod
    def read(cls, source: transformers.PreTrainedConfig, **values: Any) -> Self:
        if source.pad_token_id is not None and abs(source.pad_token_id) >= source.vocab_size:
            raise ValueError(f"pad_token_id {source.pad_token_id} is outside the vocabulary of {source.vocab_size}.")
        if "rope_scheme" not in values:
            values["rope_theta"], values["rope_scheme"] = read_rope(source, source.rope_parameters)
        return super().read(source, **values)


def attention_biases(source: transformers.PreTrainedConfig) -> dict[str, bool]:
    return {"qkv_bias": source.attention_bias, "o_proj_bias": source.attention_bias}


class LlamaBlock(DecoderBlock):
    def __init__(self, config: LlamaConfig, layer_index: int) -> None:
        super().__init__(layer_index)
        norm = partial(self.build_norm, config)
        self.input_layernorm = norm(config.hidden_size)
        self.self_attn = SelfAttention(
            config, layer_index, qk_norm=norm if config.qk_norm else None, **self.attention_options(config)
        )
        self.post_attention_layernorm = norm(config.hidden_size)
        self.mlp = self.build_mlp(config)

    @staticmethod
    def build_norm(config: Any, width: int) -> nn.Module:
        return RMSNorm(width, eps=config.rms_norm_eps, cast_x_before_out_mul=True)

    def build_mlp(self, config: Any) -> nn.Module:
        return GatedMLP(
            config.hidden_size, config.intermediate_size, activation=config.hidden_act, bias=config.mlp_bias
        )

    def attention_options(self, config: Any) -> dict[str, Any]:
        """Further keywords for `Attention`."""
        return {}


@register_family("llama")
class LlamaForCausalLM(CausalLM):
    source_config_class: ClassVar[type[transformers.PreTrainedConfig]] = transformers.LlamaConfig
    block_class: ClassVar[type[LlamaBlock]] = LlamaBlock

    @classmethod
    def read_config(cls, source: transformers.PreTrainedConfig) -> LlamaConfig:
        return LlamaConfig.read(source, mlp_bias=source.mlp_bias, **attention_biases(source))

    def __init__(self, config: LlamaConfig, **options: Any) -> None:
        super().__init__(config, self.build_decoder(config), **options)

    @classmethod
    def build_decoder(cls, config: Any, *, embedding_scale: float | None = None) -> Decoder:
        return Decoder(
            embed_tokens=Embedding(config.vocab_size, config.hidden_size, config.pad_token_id, scale=embedding_scale),
            layers=[cls.block_class(config, index) for index in range(config.num_hidden_layers)],
            norm=cls.block_class.build_norm(config, config.hidden_size),
            rotary_emb=RotaryEmbedding(config.head_dim, config.rope_theta, scaling=config.rope_scheme),
        )
