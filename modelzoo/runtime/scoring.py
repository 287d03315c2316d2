"""The scoring loop: prefill only, with the log-probability of each given token."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice

import torch

from modelzoo.layers.logits import TokenLogprobs
from modelzoo.runtime.holdings import Request
from modelzoo.runtime.prompts import Tokens
from modelzoo.runtime.results import Score
from modelzoo.runtime.runner import NOT_FINITE, Runner
from modelzoo.runtime.scheduler import Scheduler


@dataclass(eq=False, kw_only=True)
class ScoringRequest(Request):
    #: The position of the first token to score.
    first_scored: int
    logprobs: list[float] = field(default_factory=list)
    is_greedy: bool = True

    @property
    def skippable(self) -> int:
        return self.first_scored - 1

    @classmethod
    def of(cls, tokens: Tokens, first_scored: int, *, as_generated: bool = False) -> "ScoringRequest":
        """With `as_generated`, a RoPE that depends on length treats the scored tokens as it does generated ones."""
        total = len(tokens)
        prompt_length = first_scored if as_generated else total
        # The last token is only predicted, never run.
        length = total - 1 if first_scored < total else total
        return cls(
            tokens=tokens, length=length, max_length=total, prompt_length=prompt_length, first_scored=first_scored
        )


def run_scoring(
    runner: Runner,
    scheduler: Scheduler[ScoringRequest],
    requests: list[ScoringRequest],
    report: Callable[[int], object],
) -> list[Score]:
    # Results stay on the device until the end, so that the host prepares each step while the last one runs.
    results: list[TokenLogprobs] = []
    owners: list[tuple[ScoringRequest, int]] = []
    while chunks := scheduler.schedule():
        rows: list[int] = []
        targets: list[int] = []
        offset = 0
        for request, start, stop, _ in chunks:
            first = min(max(start, request.first_scored - 1), stop)
            rows += range(offset + first - start, offset + stop - start)
            targets += request.tokens[first + 1 : stop + 1]
            owners.append((request, stop - first))
            offset += stop - start
        results.append(runner.token_logprobs(chunks, rows, targets))
        report(offset)

    if results:
        logprobs, greedy = (iter(torch.cat(parts).tolist()) for parts in zip(*results, strict=True))
        for request, count in owners:
            request.logprobs += islice(logprobs, count)
            request.is_greedy &= sum(islice(greedy, count)) == count
    if any(math.isnan(logprob) for request in requests for logprob in request.logprobs):
        raise FloatingPointError(NOT_FINITE)
    return [Score(each.tokens[each.first_scored :].tolist(), each.logprobs, each.is_greedy) for each in requests]
