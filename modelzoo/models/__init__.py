"""The shared decoder, the model families, and building them from configs and checkpoints."""

from modelzoo.models.blocks import DecoderBlock, GatedMLP, SelfAttention
from modelzoo.models.building import from_config, from_pretrained
from modelzoo.models.causal_lm import CausalLM
from modelzoo.models.config import DecoderConfig
from modelzoo.models.decoder import Decoder
from modelzoo.models.llama import LlamaBlock, LlamaConfig, LlamaForCausalLM
from modelzoo.models.output import CausalLMOutput
from modelzoo.models.registry import register_family

__all__ = [
    "CausalLM",
    "CausalLMOutput",
    "Decoder",
    "DecoderBlock",
    "DecoderConfig",
    "GatedMLP",
    "LlamaBlock",
    "LlamaConfig",
    "LlamaForCausalLM",
    "SelfAttention",
    "from_config",
    "from_pretrained",
    "register_family",
]
