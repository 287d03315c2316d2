"""The shared decoder, the model families, and building them from configs and checkpoints."""

from modelzoo.checkpoint.layout import Naming
from modelzoo.models.blocks import DecoderBlock, SelfAttention
from modelzoo.models.building import from_config, from_pretrained
from modelzoo.models.causal_lm import CausalLM
from modelzoo.models.config import DecoderConfig
from modelzoo.models.decoder import Decoder
from modelzoo.models.families.gemma import GemmaBlock, GemmaForCausalLM
from modelzoo.models.families.gemma2 import Gemma2Block, Gemma2ForCausalLM
from modelzoo.models.families.gemma3 import Gemma3Block, Gemma3ForCausalLM
from modelzoo.models.families.gpt2 import GPT2Block, GPT2LMHeadModel
from modelzoo.models.families.llama import LlamaBlock, LlamaConfig, LlamaForCausalLM
from modelzoo.models.families.mistral import MistralForCausalLM
from modelzoo.models.families.mixtral import MixtralForCausalLM, MoeBlock, MoeConfig
from modelzoo.models.families.qwen2 import Qwen2ForCausalLM
from modelzoo.models.families.qwen2_moe import Qwen2MoeForCausalLM
from modelzoo.models.families.qwen3 import Qwen3ForCausalLM
from modelzoo.models.families.qwen3_moe import Qwen3MoeForCausalLM
from modelzoo.models.output import CausalLMOutput
from modelzoo.models.registry import register_family

__all__ = [
    "CausalLM",
    "CausalLMOutput",
    "Decoder",
    "DecoderBlock",
    "DecoderConfig",
    "GPT2Block",
    "GPT2LMHeadModel",
    "Gemma2Block",
    "Gemma2ForCausalLM",
    "Gemma3Block",
    "Gemma3ForCausalLM",
    "GemmaBlock",
    "GemmaForCausalLM",
    "LlamaBlock",
    "LlamaConfig",
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "MixtralForCausalLM",
    "MoeBlock",
    "MoeConfig",
    "Naming",
    "Qwen2ForCausalLM",
    "Qwen2MoeForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
    "SelfAttention",
    "from_config",
    "from_pretrained",
    "register_family",
]
