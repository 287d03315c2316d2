"""Mistral: Llama with a sliding window."""

import transformers

from modelzoo.models.config import windows_by_layer_type
from modelzoo.models.families.llama import LlamaConfig, LlamaForCausalLM
from modelzoo.models.registry import register_family


@register_family("mistral")
class MistralForCausalLM(LlamaForCausalLM):
    source_config_class = transformers.MistralConfig

    @classmethod
    def read_config(cls, source: transformers.PreTrainedConfig) -> LlamaConfig:
        if getattr(source, "layer_types", None):  # Ministral, which transformers also finds under this model_type.
            return LlamaConfig.read(source, sliding_windows=windows_by_layer_type(source))
        return LlamaConfig.read(source, sliding_windows=(source.sliding_window,) * source.num_hidden_layers)
