"""The least time that the hardware allows for a workload."""

from modelzoo.layers import Attention, Experts
from modelzoo.models import CausalLM
from modelzoo.throughput.timing import Ceilings
from modelzoo.throughput.workloads import Workload


def floor_seconds(workload: Workload, model: CausalLM, ceilings: Ceilings) -> float:
    """Each phase takes the longer of reading its weights and cache once, and doing its products.

    For a split model it counts this rank's share, and no time for the collectives.
    """
    config, itemsize, lengths = model.config, model.dtype.itemsize, workload.prompt_lengths
    experts = sum(p.numel() for module in model.modules() if isinstance(module, Experts) for p in module.parameters())
    chosen_share = config.num_experts_per_tok / config.num_experts if experts else 0
    dense = sum(parameter.numel() for parameter in model.model.layers.parameters()) - experts
    head = sum(parameter.numel() for parameter in model.lm_head.parameters())
    attention = [module for module in model.modules() if isinstance(module, Attention)]

    def least_seconds(tokens: int, outputs: int, pairs: dict[int | None, float], reads_cache: bool) -> float:
        """For a step of so many tokens, with so many pairs of a query and a key under each window."""
        needed = 1 - (1 - outputs / tokens) / config.num_hidden_layers  # The last block serves only the outputs.
        weights = dense + head + experts * (1 - (1 - chosen_share) ** tokens)
        products = (dense + experts * chosen_share) * tokens * needed + head * outputs
        cached = sum(pairs[layer.sliding_window] * layer.num_kv_heads * layer.head_dim for layer in attention)
        attended = sum(pairs[layer.sliding_window] * layer.num_heads * layer.head_dim for layer in attention)
        return ceilings.least_seconds(
            itemsize * (weights + 2 * cached * reads_cache), 2 * products + 4 * attended * needed
        )

    def keys_seen(new_tokens: int) -> dict[int | None, list[int]]:
        windows = {layer.sliding_window for layer in attention}
        return {w: [min(length + new_tokens, w or length + new_tokens) for length in lengths] for w in windows}

    in_prompts = {
        w: sum(k * (n - k / 2) for k, n in zip(keys, lengths, strict=True)) for w, keys in keys_seen(0).items()
    }
    outputs = sum(lengths) if workload.kind == "scoring" else len(lengths)
    total = 0 if workload.kind == "decode" else least_seconds(sum(lengths), outputs, in_prompts, False)
    for step in range(1, workload.new_tokens):
        total += least_seconds(len(lengths), len(lengths), {w: sum(k) for w, k in keys_seen(step).items()}, True)
    return total
