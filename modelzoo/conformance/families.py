"""Checking a tiny model of each family, called directly and through the engine."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from modelzoo.conformance.inputs import Inputs
from modelzoo.conformance.measures import Finding, speed_up
from modelzoo.models import CausalLM, from_config
from modelzoo.platforms import platform_for, use_platform
from modelzoo.runtime import Engine, explain
from modelzoo.runtime.explanation import Explanation

_WINDOW = {"use_sliding_window": True, "sliding_window": 4}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "router_aux_loss_coef": 0.5}
_GEMMA_2 = {"sliding_window": 4, "query_pre_attn_scalar": 9, "attention_bias": True, "final_logit_softcapping": 1.5}
#: For each `model_type`, the fields that switch on every option it has.
FAMILY_OPTIONS: dict[str, dict[str, Any]] = {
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
#: With heads that every platform's kernels take.
SIZES = {
    "vocab_size": 101, "hidden_size": 256, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 256, "tie_word_embeddings": False,
}  # fmt: skip

#: Calls of the engine. The first has prompts in chunks, steps that mix them with decoding, and a second cache block.
_PROMPT_LENGTHS = ((1, 5, 17, 40, 150, 9, 33, 70), (110,))
_MAX_BATCH_TOKENS, _NEW_TOKENS = 128, 32
_FP32_LIMIT = 1e-4
#: Times the reference path's own error in that dtype. It keeps more in fp32 than a vendor's operators do.
_NARROW_LIMIT = 2.0


def config_of(family: str, sizes: dict[str, Any]) -> dict[str, Any]:
    unread = ("intermediate_size", "num_key_value_heads", "head_dim") if family == "gpt2" else ()
    fields = {name: value for name, value in sizes.items() if name not in unread}
    return {**fields, "bos_token_id": None, "eos_token_id": None, "model_type": family, **FAMILY_OPTIONS[family]}


def check_forward(family: str, device: torch.device, dtype: torch.dtype, timed: bool) -> Finding:
    inputs = Inputs(device, dtype)
    model, ids = _model(family, inputs), inputs.integers(0, SIZES["vocab_size"], 2, 70)
    error, limit = _error(model(ids).logits, lambda reference: reference(ids.cpu()).logits, family, inputs)
    implementation = "; ".join(["modules", *_fallbacks(explain(model, ids))])
    return Finding(implementation, error, limit, speed_up(partial(model, ids), device) if timed else None)


def check_engine(family: str, device: torch.device, dtype: torch.dtype, timed: bool) -> Finding:
    """Compares the log-probability of each token that it draws, so a different draw is no error."""
    inputs = Inputs(device, dtype)
    engine = Engine(_model(family, inputs), max_batch_tokens=_MAX_BATCH_TOKENS, kv_cache_tokens=4096, progress=False)
    calls = [[inputs.integers(0, SIZES["vocab_size"], n).tolist() for n in lengths] for lengths in _PROMPT_LENGTHS]
    generate = partial(engine.generate, max_new_tokens=_NEW_TOKENS, temperature=1.0, seed=0)
    results = [pair for prompts in calls for pair in zip(prompts, generate(prompts), strict=True)]

    def logprobs(reference: CausalLM) -> Tensor:
        sequences = (torch.tensor([prompt + result.token_ids], device="cpu") for prompt, result in results)
        every = (
            reference(ids).logits[:, :-1].float().log_softmax(-1).gather(-1, ids[:, 1:, None]) for ids in sequences
        )
        return torch.stack([values[0, -_NEW_TOKENS:, 0] for values in every])

    error, limit = _error(torch.tensor([result.logprobs for _, result in results]), logprobs, family, inputs)
    batch = inputs.batch(engine.model, [(_NEW_TOKENS, 1)])
    explanation = explain(engine.model, batch.token_ids, batch=batch)
    blocks = "modules" if any(explanation.fusion_obstacles.values()) else "fused"
    obstacle = engine._core.runner.graphs.obstacle
    graphs = ["graphs"] if obstacle is None else [] if explanation.graph_obstacle else [f"no graphs: {obstacle.reason}"]
    implementation = "; ".join([blocks, *graphs, *_fallbacks(explanation)])
    return Finding(implementation, error, limit, speed_up(partial(generate, calls[-1]), device) if timed else None)


def check_invariance(family: str, device: torch.device, dtype: torch.dtype, timed: bool) -> Finding:
    """Tokens generated in a batch, from prompts in chunks, have exactly the logprobs that each scores alone."""
    if not platform_for(device).has_invariant_kernels:
        return Finding("refused on this platform", 0, 0)
    inputs = Inputs(device, dtype)
    model = inputs.place(from_config(config_of(family, SIZES), device="cpu", dtype=torch.float32))
    new_engine = partial(Engine, model, batch_invariant=True, kv_cache_tokens=4096, progress=False)
    prompts = [inputs.integers(0, SIZES["vocab_size"], length).tolist() for length in _PROMPT_LENGTHS[0]]
    results = new_engine(max_batch_tokens=_MAX_BATCH_TOKENS).generate(
        prompts, max_new_tokens=8, temperature=1.0, seed=0
    )
    score = new_engine().score
    scored = [score(prompt, result.token_ids)[0].logprobs for prompt, result in zip(prompts, results, strict=True)]
    differences = torch.tensor(scored) - torch.tensor([result.logprobs for result in results])
    return Finding("modules", float(differences.abs().max()), 0)


def _model(family: str, inputs: Inputs) -> CausalLM:
    config = config_of(family, SIZES)
    # In 16 bits a rounding may flip a router's choice, which would dwarf every other error. So it chooses all.
    if inputs.precision != torch.float32 and (experts := config.get("num_experts", config.get("num_local_experts"))):
        config["num_experts_per_tok"] = experts
    return inputs.place(from_config(config, device="cpu", dtype=torch.float32))


def _error(ours: Tensor, compute: Callable[[CausalLM], Tensor], family: str, inputs: Inputs) -> tuple[float, float]:
    """The error and its limit: the largest in fp32, and otherwise the root mean square."""
    with use_platform("native"):
        truth = compute(_model(family, inputs.on_cpu()))
        if inputs.dtype == torch.float32:
            return float((ours.cpu() - truth).abs().max()), _FP32_LIMIT
        narrow = compute(_model(family, inputs.on_cpu(inputs.dtype)))
    error, expected = (float((values.cpu() - truth).square().mean().sqrt()) for values in (ours, narrow))
    return error, _NARROW_LIMIT * expected


def _fallbacks(explanation: Explanation) -> list[str]:
    return sorted({f"{choice.layer} is native: {choice.reason}" for choice in explanation.fallbacks})
