"""Qwen 1.5 to 2.5: Llama with biases on the queries, keys and values."""

import transformers

from modelzoo.models.config import windows_by_layer_type
from modelzoo.models.families.llama import LlamaConfig, LlamaForCausalLM
from modelzoo.models.registry import register_family


@register_family("qwen2")
class Qwen2ForCausalLM(LlamaForCausalLM):
    source_config_class = transformers.Qwen2Config

    @classmethod
    def read_config(cls, source: transformers.PreTrainedConfig) -> LlamaConfig:
        return LlamaConfig.read(source, qkv_bias=True, sliding_windows=windows_by_layer_type(source))
