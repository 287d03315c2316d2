"""What a model is timed on: random prompts that share no prefix."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from modelzoo.runtime.requests.options import Options, SamplingParams, integer

USUAL_KINDS = ("decode", "prefill", "offline")
KINDS = (*USUAL_KINDS, "scoring")


@dataclass(frozen=True)
class Workload:
    kind: str
    prompt_lengths: list[int]
    #: The first comes from the prefill, which decoding does not count.
    new_tokens: int
    sampling: Options = field(default_factory=lambda: Options(temperature=0))

    @staticmethod
    def standard(kind: str, on_cpu: bool) -> "Workload":
        rng = random.Random(0)
        count, shortest, longest, new_tokens = (16, 16, 128, 32) if on_cpu else (256, 100, 1024, 256)
        sizes = {
            "decode": ([32], 65) if on_cpu else ([128], 129),
            "prefill": ([512] if on_cpu else [2048] * 4, 1),
            "offline": ([rng.randint(shortest, longest) for _ in range(count)], new_tokens),
            "scoring": ([512] if on_cpu else [2048] * 16, 1),
        }
        return Workload(kind, *sizes[kind])

    def resized(self, context: int, count: int | None, length: int | None, new_tokens: int | None) -> "Workload":
        """With the sizes that are given. Its own others are cut to fit the context."""
        if self.new_tokens == 1 or new_tokens is None:
            new_tokens = min(self.new_tokens, context // 2)
        else:
            new_tokens = integer("--new-tokens", new_tokens, 1, context - 2) + (self.kind == "decode")
        room = context - new_tokens
        lengths = [min(own, room) for own in self.prompt_lengths]
        if length is not None:
            lengths = [integer("--prompt-tokens", length, 2, room)] * len(lengths)
        if count is not None:
            lengths = [lengths[index % len(lengths)] for index in range(integer("--prompts", count, 1, 1 << 20))]
        return replace(self, prompt_lengths=lengths, new_tokens=new_tokens)

    def sampled(self, settings: Mapping[str, Any]) -> "Workload":
        """With the settings that choose a token. Those that end a request are the workload's own."""
        rules: Any = {name: value for name, value in settings.items() if name in SamplingParams._fields}
        samples = rules.keys() - {"repetition_penalty"}
        return replace(self, sampling=rules if samples else self.sampling | rules)

    @property
    def label(self) -> str:
        return self.kind

    @property
    def sizes(self) -> str:
        lengths = " to ".join(f"{length:,}" for length in sorted({min(self.prompt_lengths), max(self.prompt_lengths)}))
        new = (
            "" if self.kind in ("prefill", "scoring") else f", {self.counted_tokens // len(self.prompt_lengths):,} new"
        )
        return f"{len(self.prompt_lengths):,} x {lengths} tokens{new}"

    @property
    def counted_tokens(self) -> int:
        if self.kind in ("prefill", "scoring"):
            return sum(self.prompt_lengths)
        return len(self.prompt_lengths) * (self.new_tokens - (self.kind == "decode"))

    def prompts(self, vocab_size: int) -> list[list[int]]:
        rng = random.Random(1)
        return [[rng.randrange(vocab_size) for _ in range(length)] for length in self.prompt_lengths]
