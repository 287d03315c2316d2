"""Gemma 2: Gemma with a norm after each branch too, soft caps, and a window in every other block."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import transformers
from torch import Tensor

from modelzoo.layers import Rotation, add_branch
from modelzoo.layers.attention.causal import Batch
from modelzoo.layers.fusion.step import sealing
from modelzoo.models.config import windows_by_layer_type
from modelzoo.models.families.gemma import GemmaBlock, GemmaForCausalLM, gemma_values
from modelzoo.models.families.llama import LlamaConfig
from modelzoo.models.registry import register_family


@dataclass(frozen=True, kw_only=True)
class Gemma2Config(LlamaConfig):
    query_pre_attn_scalar: float
    attn_logit_softcapping: float | None
    final_logit_softcapping: float | None

    @classmethod
    def read(cls, source: transformers.PreTrainedConfig, **values: Any) -> Self:
        values |= {"hidden_act": source.hidden_activation, "sliding_windows": windows_by_layer_type(source)}
        return super().read(source, **values, **gemma_values(source))


class Gemma2Block(GemmaBlock):
    def __init__(self, config: Gemma2Config, layer_index: int) -> None:
        super().__init__(config, layer_index)
        self.pre_feedforward_layernorm = self.build_norm(config, config.hidden_size)
        self.post_feedforward_layernorm = self.build_norm(config, config.hidden_size)

    def attention_options(self, config: Any) -> dict[str, Any]:
        return {"scale": config.query_pre_attn_scalar**-0.5, "soft_cap": config.attn_logit_softcapping}

    @sealing
    def forward(self, hidden: Tensor, rotation: Rotation | None, batch: Batch = None) -> Tensor:
        hidden = add_branch(
            hidden, self.self_attn, rotation, batch, norm=self.input_layernorm, post_norm=self.post_attention_layernorm
        )
        return add_branch(
            hidden, self.mlp, norm=self.pre_feedforward_layernorm, post_norm=self.post_feedforward_layernorm
        )


@register_family("gemma2")
class Gemma2ForCausalLM(GemmaForCausalLM):
    source_config_class: ClassVar[type[transformers.PreTrainedConfig]] = transformers.Gemma2Config
    block_class = Gemma2Block

    @classmethod
    def read_config(cls, source: transformers.PreTrainedConfig) -> Gemma2Config:
        return Gemma2Config.read(source)

    def __init__(self, config: Gemma2Config) -> None:
        super().__init__(config, logit_soft_cap=config.final_logit_softcapping)
