"""Qwen3-MoE: Qwen3 with experts, none of them shared, in some or all blocks."""

import transformers

from modelzoo.models.families.llama import LlamaForCausalLM, attention_biases
from modelzoo.models.families.mixtral import MoeBlock, MoeConfig
from modelzoo.models.families.qwen2_moe import sparse_layers
from modelzoo.models.registry import register_family


@register_family("qwen3_moe")
class Qwen3MoeForCausalLM(LlamaForCausalLM):
    source_config_class = transformers.Qwen3MoeConfig
    block_class = MoeBlock

    @classmethod
    def read_config(cls, source: transformers.PreTrainedConfig) -> MoeConfig:
        return MoeConfig.read(
            source,
            qk_norm=True,
            sparse_layers=sparse_layers(source),
            sliding_windows=(source.sliding_window,) * source.num_hidden_layers,
            **attention_biases(source),
        )
