"""Qwen1.5-MoE and Qwen2-MoE: Qwen2 with experts, one of them shared, in some or all blocks."""

import transformers

from modelzoo.models.config import windows_by_layer_type
from modelzoo.models.families.llama import LlamaForCausalLM
from modelzoo.models.families.mixtral import MoeBlock, MoeConfig
from modelzoo.models.registry import register_family


def sparse_layers(source: transformers.PreTrainedConfig) -> tuple[int, ...]:
    step = source.decoder_sparse_step
    if step < 1:
        raise ValueError(f"decoder_sparse_step must be at least 1, not {step}.")
    candidates = range(step - 1, source.num_hidden_layers, step) if source.num_experts > 0 else ()
    return tuple(index for index in candidates if index not in source.mlp_only_layers)


@register_family("qwen2_moe")
class Qwen2MoeForCausalLM(LlamaForCausalLM):
    source_config_class = transformers.Qwen2MoeConfig
    block_class = MoeBlock

    @classmethod
    def read_config(cls, source: transformers.PreTrainedConfig) -> MoeConfig:
        return MoeConfig.read(
            source,
            qkv_bias=source.qkv_bias,
            sparse_layers=sparse_layers(source),
            shared_expert_intermediate_size=source.shared_expert_intermediate_size,
            sliding_windows=windows_by_layer_type(source),
        )
