"""GPT-2, under Llama's module names: LayerNorm, learned positions, biases and an ungated MLP."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.nn.functional as F
import transformers
from torch import Tensor

from modelzoo.checkpoint.layout import Naming
from modelzoo.layers import MLP, Embedding, LayerNorm, Rotation, add_branch
from modelzoo.layers.attention.causal import Batch
from modelzoo.layers.fusion.step import sealing
from modelzoo.models.blocks import DecoderBlock, SelfAttention
from modelzoo.models.causal_lm import CausalLM
from modelzoo.models.checks import check_indices
from modelzoo.models.config import DecoderConfig
from modelzoo.models.decoder import Decoder
from modelzoo.models.registry import register_family
from modelzoo.platforms.overrides import override

_SAVED_NAMES = {
    "embed_tokens": "wte", "embed_positions": "wpe", "model.norm": "model.ln_f", "model.layers": "model.h",
    "input_layernorm": "ln_1", "post_attention_layernorm": "ln_2", "self_attn": "attn", "qkv_proj": "c_attn",
    "o_proj": "c_proj", "up_proj": "c_fc", "down_proj": "c_proj", "^model": "transformer",
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class GPT2Config(DecoderConfig):
    layer_norm_epsilon: float
    embd_pdrop: float
    resid_pdrop: float
    scale_attn_weights: bool
    scale_attn_by_inverse_layer_idx: bool


class GPT2Block(DecoderBlock):
    def __init__(self, config: GPT2Config, layer_index: int) -> None:
        super().__init__(layer_index)
        scale = config.head_dim**-0.5 if config.scale_attn_weights else 1.0
        scale /= layer_index + 1 if config.scale_attn_by_inverse_layer_idx else 1
        self.dropout = config.resid_pdrop
        self.input_layernorm = LayerNorm(config.hidden_size, eps=config.layer_norm_epsilon)
        self.self_attn = SelfAttention(config, layer_index, scale=scale)
        self.post_attention_layernorm = LayerNorm(config.hidden_size, eps=config.layer_norm_epsilon)
        self.mlp = MLP(config.hidden_size, config.intermediate_size, activation=config.hidden_act, bias=True)

    @sealing
    def forward(self, hidden: Tensor, rotation: Rotation | None, batch: Batch = None) -> Tensor:
        # A patched F.dropout may drop in eval mode too.
        drop = partial(F.dropout, p=self.dropout, training=self.training) if self.training or override() else None
        hidden = add_branch(hidden, self.self_attn, rotation, batch, norm=self.input_layernorm, post_norm=drop)
        return add_branch(hidden, self.mlp, norm=self.post_attention_layernorm, post_norm=drop)


class GPT2Decoder(Decoder):
    def __init__(self, config: GPT2Config) -> None:
        blocks = [GPT2Block(config, index) for index in range(config.num_hidden_layers)]
        norm = LayerNorm(config.hidden_size, eps=config.layer_norm_epsilon)
        super().__init__(Embedding(config.vocab_size, config.hidden_size), blocks, norm, rotary_emb=None)
        self.embed_positions = Embedding(config.max_position_embeddings, config.hidden_size)
        self.num_positions, self.dropout = config.max_position_embeddings, config.embd_pdrop

    def add_positions(self, hidden: Tensor, positions: Tensor) -> Tensor:
        if positions.ndim > 1:  # The engine checks its own on the host.
            check_indices("The input", positions, self.num_positions, "position", "context length")
        return F.dropout(hidden + self.embed_positions(positions), self.dropout, self.training)


@register_family("gpt2")
class GPT2LMHeadModel(CausalLM):
    source_config_class = transformers.GPT2Config
    naming = Naming(
        renames=tuple((rf"\b{ours}\.", f"{saved}.") for ours, saved in _SAVED_NAMES.items()),
        spellings=((r"^(?=(h|wte|wpe|ln_f)\.)", "transformer."),),
        ignored=r"\.attn\.(masked_)?bias$",
        transposed=r"\.c_(attn|proj|fc)\.weight$",
        splits_packed=False,
    )

    @classmethod
    def read_config(cls, source: transformers.PreTrainedConfig) -> GPT2Config:
        if getattr(source, "add_cross_attention", False):
            raise ValueError("add_cross_attention is not supported.")
        width, heads = source.n_embd, source.n_head
        sizes = {"intermediate_size": source.n_inner or 4 * width, "num_key_value_heads": heads}
        options = {"hidden_act": source.activation_function, "attention_dropout": source.attn_pdrop}
        return GPT2Config.read(source, qkv_bias=True, o_proj_bias=True, mlp_bias=True, **sizes, **options)

    def __init__(self, config: GPT2Config) -> None:
        super().__init__(config, GPT2Decoder(config))

    def initialize(self, name: str, module: Any) -> None:
        super().initialize(name, module)
        if name.endswith(("o_proj", "down_proj")):  # Each adds to the residual stream.
            module.weight.div_((2 * self.config.num_hidden_layers) ** 0.5)
