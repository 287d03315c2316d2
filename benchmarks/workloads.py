"""The model workloads, and the least time that the hardware allows for each."""

import random
from dataclasses import dataclass
from typing import Literal

from benchmarks.timing import Ceilings
from modelzoo.models import CausalLM

Kind = Literal["decode", "prefill", "offline"]


@dataclass(frozen=True)
class Workload:
    kind: Kind
    prompt_lengths: list[int]
    new_tokens: int

    @classmethod
    def of(cls, kind: Kind, on_cpu: bool) -> "Workload":
        if kind == "decode":  # The first token comes from the prefill, which is not counted.
            return cls(kind, [32], 65) if on_cpu else cls(kind, [128], 129)
        if kind == "prefill":
            return cls(kind, [512] if on_cpu else [2048] * 4, 1)
        rng = random.Random(0)
        if on_cpu:
            return cls(kind, [rng.randint(16, 128) for _ in range(16)], 32)
        return cls(kind, [rng.randint(100, 1024) for _ in range(256)], 256)

    @property
    def counted_tokens(self) -> int:
        if self.kind == "prefill":
            return sum(self.prompt_lengths)
        return len(self.prompt_lengths) * (self.new_tokens - (self.kind == "decode"))

    def prompts(self, vocab_size: int) -> list[list[int]]:
        rng = random.Random(1)
        return [[rng.randrange(vocab_size) for _ in range(length)] for length in self.prompt_lengths]

    def floor_seconds(self, model: CausalLM, ceilings: Ceilings) -> float:
        """Each phase takes the longer of reading its weights and cache once, and doing its products."""
        config, itemsize = model.config, model.dtype.itemsize
        body = sum(parameter.numel() for parameter in model.model.layers.parameters())
        head = model.lm_head.weight.numel()
        per_key = config.num_hidden_layers * config.head_dim
        cache_bytes, pair_flops = (
            2 * per_key * config.num_key_value_heads * itemsize,
            4 * per_key * config.num_attention_heads,
        )
        lengths, weight_bytes = self.prompt_lengths, (body + head) * itemsize

        operations = sum(2 * body * length + 2 * head + pair_flops * length**2 / 2 for length in lengths)
        total = 0.0 if self.kind == "decode" else ceilings.least_seconds(weight_bytes, operations)
        for step in range(1, self.new_tokens):
            context = sum(lengths) + step * len(lengths)
            operations = 2 * (body + head) * len(lengths) + pair_flops * context
            total += ceilings.least_seconds(weight_bytes + cache_bytes * context, operations)
        return total
