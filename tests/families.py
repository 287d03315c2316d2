"""A tiny checkpoint of each family, with every option that the family has switched on."""

import torch
import transformers

import modelzoo
from tests.support import TINY, noisy

_WINDOW = {"use_sliding_window": True, "sliding_window": 4}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "router_aux_loss_coef": 0.5}
_GEMMA_2 = {"sliding_window": 4, "query_pre_attn_scalar": 9, "attention_bias": True, "final_logit_softcapping": 1.5}

FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "mixtral": {"num_local_experts": 5, "sliding_window": 4, "router_aux_loss_coef": 0.5},
    "qwen2": {**_WINDOW, "max_window_layers": 1, "tie_word_embeddings": True},
    "qwen2_moe": {**_WINDOW, **_EXPERTS, "shared_expert_intermediate_size": 40, "mlp_only_layers": [0]},
    "qwen3": {**_WINDOW, "max_window_layers": 1, "attention_bias": True},
    "qwen3_moe": {**_WINDOW, **_EXPERTS, "norm_topk_prob": True},
    "gemma": {"num_key_value_heads": 1},
    "gemma2": {**_GEMMA_2, "attn_logit_softcapping": 1.0},
    "gemma3_text": {**_GEMMA_2, "sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "n_inner": 72},
}
MOE_FAMILIES = ["mixtral", "qwen2_moe", "qwen3_moe"]


def fields_of(family, **changes):
    unread = ("intermediate_size", "num_key_value_heads", "head_dim") if family == "gpt2" else ()
    shared = {name: value for name, value in TINY.items() if name not in unread}
    return {**shared, "bos_token_id": None, "model_type": family, **FAMILIES[family], **changes}


def save_family(folder, family, save_options=None, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**fields_of(family, **changes))
    noisy(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder, **(save_options or {}))
    return folder


def tiny_model(family="llama", dtype=torch.float32, parts=None, device=None, **changes):
    return noisy(modelzoo.from_config(fields_of(family, **changes), device=device, dtype=dtype, parts=parts)).eval()
