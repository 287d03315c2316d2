"""The model workloads, and the least time that the hardware allows for each."""

import random
from dataclasses import dataclass, field, replace
from typing import Literal

from benchmarks.timing import Ceilings
from modelzoo.layers import Experts
from modelzoo.models import CausalLM
from modelzoo.runtime.options import Options

Kind = Literal["decode", "prefill", "offline", "scoring"]
#: Other conditions than the headline's.
VARIANTS = ("sampled", "batches", "long", "subclass", "queue", "invariant")


@dataclass(frozen=True)
class Workload:
    kind: Kind
    prompt_lengths: list[int]
    new_tokens: int
    #: What sets a variant apart.
    variant: str = ""
    sampling: Options = field(default_factory=lambda: Options(temperature=0))
    native_norms: bool = False
    batch_invariant: bool = False

    @classmethod
    def named(cls, name: str, on_cpu: bool) -> list["Workload"]:
        # The first token comes from the prefill, which is not counted.
        decode = cls("decode", [32], 65) if on_cpu else cls("decode", [128], 129)
        lengths, long, rng = decode.prompt_lengths, 2048 if on_cpu else 8192, random.Random(0)
        count, shortest, longest, new_tokens = (16, 16, 128, 32) if on_cpu else (256, 100, 1024, 256)
        offline = cls("offline", [rng.randint(shortest, longest) for _ in range(count)], new_tokens)
        prefill = cls("prefill", [512] if on_cpu else [2048] * 4, 1)
        return {
            "offline": [offline],
            "queue": [replace(offline, variant="ten times the requests", prompt_lengths=offline.prompt_lengths * 10)],
            "scoring": [cls("scoring", [512] if on_cpu else [2048] * 16, 1)],
            "decode": [decode],
            "prefill": [prefill],
            "sampled": [replace(decode, variant="top-p", sampling=Options(temperature=0.8, top_p=0.9))],
            "batches": [replace(decode, variant=f"batch {n}", prompt_lengths=lengths * n) for n in (2, 4, 8, 16, 32)],
            "long": [replace(decode, variant=f"context {long:,}", prompt_lengths=[long])],
            "subclass": [replace(decode, variant="subclassed norms", native_norms=True)],
            "invariant": [
                replace(each, variant="batch-invariant", batch_invariant=True) for each in (decode, prefill, offline)
            ],
        }[name]

    @property
    def label(self) -> str:
        return f"{self.kind}, {self.variant}" if self.variant else self.kind

    @property
    def has_peers(self) -> bool:
        is_greedy = not self.sampling["temperature"]
        return not self.variant or (
            self.kind == "decode" and is_greedy and not (self.native_norms or self.batch_invariant)
        )

    @property
    def counted_tokens(self) -> int:
        if self.kind in ("prefill", "scoring"):
            return sum(self.prompt_lengths)
        return len(self.prompt_lengths) * (self.new_tokens - (self.kind == "decode"))

    def prompts(self, vocab_size: int) -> list[list[int]]:
        rng = random.Random(1)
        return [[rng.randrange(vocab_size) for _ in range(length)] for length in self.prompt_lengths]

    def floor_seconds(self, model: CausalLM, ceilings: Ceilings) -> float:
        """Each phase takes the longer of reading its weights and cache once, and doing its products."""
        config, itemsize, lengths = model.config, model.dtype.itemsize, self.prompt_lengths
        experts = sum(
            p.numel() for module in model.modules() if isinstance(module, Experts) for p in module.parameters()
        )
        chosen_share = config.num_experts_per_tok / config.num_experts if experts else 0
        dense = sum(parameter.numel() for parameter in model.model.layers.parameters()) - experts
        head, per_key = model.lm_head.weight.numel(), config.num_hidden_layers * config.head_dim

        def least_seconds(tokens: int, pairs: float, cached: int, outputs: int = len(lengths)) -> float:
            """For a step of so many tokens, pairs of a query and a key, and cached tokens read. Windows are ignored."""
            needed = 1 - (1 - outputs / tokens) / config.num_hidden_layers  # The last block serves only the outputs.
            weights = dense + head + experts * (1 - (1 - chosen_share) ** tokens)
            products = (dense + experts * chosen_share) * tokens * needed + head * outputs
            return ceilings.least_seconds(
                itemsize * (weights + 2 * per_key * config.num_key_value_heads * cached),
                2 * products + 4 * per_key * config.num_attention_heads * pairs * needed,
            )

        outputs = sum(lengths) if self.kind == "scoring" else len(lengths)
        prefill = least_seconds(sum(lengths), sum(length**2 / 2 for length in lengths), 0, outputs)
        contexts = (sum(lengths) + step * len(lengths) for step in range(1, self.new_tokens))
        return prefill * (self.kind != "decode") + sum(least_seconds(len(lengths), keys, keys) for keys in contexts)
