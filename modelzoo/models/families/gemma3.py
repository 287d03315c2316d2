"""Gemma 3, text only: Gemma 2 with query and key norms, and a second RoPE for the windowed blocks."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from modelzoo.checkpoint.layout import Naming
from modelzoo.layers import Gemma3RMSNorm, RotaryEmbedding, Rotation
from modelzoo.layers.rope.schemes import RopeScheme
from modelzoo.models.decoder import Decoder
from modelzoo.models.families.gemma2 import Gemma2Block, Gemma2Config, Gemma2ForCausalLM
from modelzoo.models.families.llama import read_rope
from modelzoo.models.registry import register_family


@dataclass(frozen=True, kw_only=True)
class Gemma3Config(Gemma2Config):
    local_rope_theta: float
    local_rope_scheme: RopeScheme

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings  # The published value already counts the linear scaling.


class Gemma3Block(Gemma2Block):
    @staticmethod
    def build_norm(config: Any, width: int) -> nn.Module:
        return Gemma3RMSNorm(width, eps=config.rms_norm_eps)


class Gemma3Decoder(Decoder):
    def __init__(self, config: Gemma3Config, shared: Decoder) -> None:
        super().__init__(shared.embed_tokens, shared.layers, shared.norm, shared.rotary_emb)
        self.rotary_emb_local = RotaryEmbedding(
            config.head_dim, config.local_rope_theta, scaling=config.local_rope_scheme
        )
        self.windows = config.sliding_windows

    def rotations(self, positions: Tensor, lengths: Tensor | None) -> Sequence[Rotation | None]:
        local, rotations = Rotation(self.rotary_emb_local, positions, lengths), super().rotations(positions, lengths)
        # By each block's own index, which stays right when blocks are dropped or reordered.
        indices = [getattr(block, "layer_index", index) for index, block in enumerate(self.layers)]
        return [local if self.windows[index] else full for index, full in zip(indices, rotations, strict=True)]


@register_family("gemma3", architecture="Gemma3ForConditionalGeneration")
@register_family("gemma3_text")
class Gemma3ForCausalLM(Gemma2ForCausalLM):
    source_config_class = transformers.Gemma3TextConfig
    block_class = Gemma3Block
    naming = Naming(
        spellings=((r"^language_model\.", ""), (r"^model\.language_model\.", "model.")),
        ignored=rf"^(model\.)?(vision_tower|multi_modal_projector)\.|{Naming.ignored}",
    )

    @classmethod
    def text_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if fields["model_type"] != "gemma3":
            return fields
        text = fields.get("text_config") or {}
        if text.get("final_logit_softcapping") is not None:
            raise ValueError("final_logit_softcapping is not supported in a multimodal Gemma 3, which ignores it.")
        outer = ("dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings")
        inherited = {name: fields[name] for name in outer if fields.get(name) is not None}
        return {**text, **inherited, "model_type": "gemma3_text"}

    @classmethod
    def read_config(cls, source: transformers.PreTrainedConfig) -> Gemma3Config:
        if source.attn_logit_softcapping is not None:
            raise ValueError("attn_logit_softcapping is not supported for Gemma 3, where transformers ignores it.")
        values: dict[str, Any] = {}
        for prefix, kind in (("", "full_attention"), ("local_", "sliding_attention")):
            values[f"{prefix}rope_theta"], values[f"{prefix}rope_scheme"] = read_rope(
                source, source.rope_parameters[kind]
            )
        return Gemma3Config.read(source, qk_norm=True, **values)

    @classmethod
    def build_decoder(cls, config: Any, *, embedding_scale: float | None = None) -> Decoder:
        if torch.get_default_dtype() == torch.float16:
            warnings.warn("From 4B up, Gemma 3's activations overflow float16. Use bfloat16 or float32.", stacklevel=1)
        return Gemma3Decoder(config, super().build_decoder(config, embedding_scale=embedding_scale))
