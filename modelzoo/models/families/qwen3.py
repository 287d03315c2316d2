"""Qwen3: Llama with a norm on each head of the queries and keys."""

import transformers

from modelzoo.models.config import windows_by_layer_type
from modelzoo.models.families.llama import LlamaConfig, LlamaForCausalLM, attention_biases
from modelzoo.models.registry import register_family


@register_family("qwen3")
class Qwen3ForCausalLM(LlamaForCausalLM):
    source_config_class = transformers.Qwen3Config

    @classmethod
    def read_config(cls, source: transformers.PreTrainedConfig) -> LlamaConfig:
        windows = windows_by_layer_type(source)
        return LlamaConfig.read(source, qk_norm=True, sliding_windows=windows, **attention_biases(source))
