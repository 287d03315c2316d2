"""A new family: IBM's Granite, which is Llama with four multipliers."""

from dataclasses import dataclass

import transformers

import modelzoo
from modelzoo.models import LlamaBlock, LlamaConfig, LlamaForCausalLM


@dataclass(frozen=True, kw_only=True)
class GraniteConfig(LlamaConfig):  # Fields with no default are read from config.json by name.
    embedding_multiplier: float
    attention_multiplier: float
    residual_multiplier: float
    logits_scaling: float


class GraniteBlock(LlamaBlock):
    def __init__(self, config, layer_index):
        super().__init__(config, layer_index)
        self.multiplier = config.residual_multiplier

    def attention_options(self, config):
        return {"scale": config.attention_multiplier}

    def forward(self, hidden, rotation, batch=None):
        hidden = hidden + self.multiplier * self.self_attn(self.input_layernorm(hidden), rotation, batch)
        return hidden + self.multiplier * self.mlp(self.post_attention_layernorm(hidden))


@modelzoo.register_family("granite")
class GraniteForCausalLM(LlamaForCausalLM):
    source_config_class = transformers.GraniteConfig
    block_class = GraniteBlock

    @classmethod
    def read_config(cls, source):
        bias = source.attention_bias
        return GraniteConfig.read(source, qkv_bias=bias, o_proj_bias=bias, mlp_bias=source.mlp_bias)

    @classmethod
    def build_decoder(cls, config):
        return super().build_decoder(config, embedding_scale=config.embedding_multiplier)

    def __init__(self, config):
        super().__init__(config, logit_scale=1 / config.logits_scaling)


if __name__ == "__main__":
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    model = modelzoo.from_config({"model_type": "granite", "num_hidden_layers": 2, **sizes})
    print(modelzoo.Engine(model).generate([1, 2, 3], max_new_tokens=8, ignore_eos=True)[0].token_ids)
