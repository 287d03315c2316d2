"""Mixtral: Mistral with a mixture of experts in every block. The other MoE families start from it."""

from dataclasses import dataclass
from typing import Any

import transformers
from torch import nn

from modelzoo.checkpoint.layout import Naming
from modelzoo.layers import MoE
from modelzoo.models.families.llama import LlamaBlock, LlamaConfig, LlamaForCausalLM
from modelzoo.models.registry import register_family


@dataclass(frozen=True, kw_only=True)
class MoeConfig(LlamaConfig):
    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    norm_topk_prob: bool
    output_router_logits: bool
    router_aux_loss_coef: float
    #: The indices of the blocks that have experts. The others have a dense MLP.
    sparse_layers: tuple[int, ...]
    shared_expert_intermediate_size: int | None = None
    router_jitter_noise: float = 0.0


class MoeBlock(LlamaBlock):
    def build_mlp(self, config: Any) -> nn.Module:
        if self.layer_index not in config.sparse_layers:
            return super().build_mlp(config)
        return MoE(
            config.hidden_size,
            config.moe_intermediate_size,
            config.num_experts,
            config.num_experts_per_tok,
            renormalize=config.norm_topk_prob,
            activation=config.hidden_act,
            shared_intermediate_size=config.shared_expert_intermediate_size,
            jitter=config.router_jitter_noise,
        )


@register_family("mixtral")
class MixtralForCausalLM(LlamaForCausalLM):
    source_config_class = transformers.MixtralConfig
    block_class = MoeBlock
    naming = Naming(
        renames=(
            (r"(?<=\d)\.gate_proj\.", ".w1."),
            (r"(?<=\d)\.down_proj\.", ".w2."),
            (r"(?<=\d)\.up_proj\.", ".w3."),
            (r"\.mlp\.", ".block_sparse_moe."),
        )
    )

    @classmethod
    def read_config(cls, source: transformers.PreTrainedConfig) -> MoeConfig:
        return MoeConfig.read(
            source,
            moe_intermediate_size=source.intermediate_size,
            norm_topk_prob=True,
            sparse_layers=tuple(range(source.num_hidden_layers)),
            router_jitter_noise=source.router_jitter_noise,
            sliding_windows=(source.sliding_window,) * source.num_hidden_layers,
        )
