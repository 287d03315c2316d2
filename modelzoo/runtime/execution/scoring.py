"""The scoring loop: prefill only, with the log-probability of each given token."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from modelzoo.runtime.execution.runner import NOT_FINITE, Download, Runner
from modelzoo.runtime.requests.prompts import Tokens
from modelzoo.runtime.requests.request import Request
from modelzoo.runtime.requests.results import Score
from modelzoo.runtime.scheduling.scheduler import Chunk, Scheduler


@dataclass(eq=False, kw_only=True)
class ScoringRequest(Request):
    #: The position of the first token to score.
    first_scored: int
    logprobs: list[float] = field(default_factory=list)
    is_greedy: bool = True
    #: Requests that score another single token after the same prompt. They read this one's rows.
    twins: list["ScoringRequest"] = field(default_factory=list)

    @property
    def skippable(self) -> int:
        return self.first_scored - 1

    @classmethod
    def of(cls, tokens: Tokens, first_scored: int, rope_length: int) -> "ScoringRequest":
        """A RoPE that depends on length treats `rope_length` tokens as the prompt, and the rest as generated."""
        # The last token is only predicted, never run.
        length = len(tokens) - (first_scored < len(tokens))
        return cls(
            tokens=tokens, length=length, max_length=len(tokens), prompt_length=rope_length, first_scored=first_scored
        )

    def result(self) -> Score:
        return Score(self.tokens[self.first_scored :].tolist(), self.logprobs, self.is_greedy)


class _Share(NamedTuple):
    """So many of a step's scores are this request's, from its token `start` on."""

    request: ScoringRequest
    start: int
    size: int


def with_twins_joined(requests: Sequence[ScoringRequest]) -> list[ScoringRequest]:
    """The requests that have to run. The one-token answers to a question need only one between them."""
    running: dict[object, ScoringRequest] = {}
    for request in requests:
        key = request.tokens[:-1].tobytes() if len(request.tokens) == request.first_scored + 1 else request
        if (first := running.setdefault(key, request)) is not request:
            first.twins.append(request)
    return list(running.values())


def run_scoring(
    runner: Runner, scheduler: Scheduler[ScoringRequest], finish: Callable[[ScoringRequest], None]
) -> Iterator[int]:
    """Yields each step's number of tokens. It is queued before the one before it is read, so the device never idles."""
    in_flight = None
    while chunks := scheduler.schedule():
        ready, in_flight = in_flight, _launch(runner, chunks)
        if ready is not None:
            _collect(*ready, finish)
        yield sum(chunk.stop - chunk.start for chunk in chunks)
    if in_flight is not None:
        _collect(*in_flight, finish)


def _launch(runner: Runner, chunks: Sequence[Chunk[ScoringRequest]]) -> tuple[list[_Share], Download]:
    rows: list[int] = []
    targets: list[int] = []
    shares, offset = [], 0
    for request, start, stop, _ in chunks:
        if (first := max(start, request.first_scored - 1)) < stop:
            for reader in (request, *request.twins):
                rows += range(offset + first - start, offset + stop - start)
                targets += reader.tokens[first + 1 : stop + 1]
                shares.append(_Share(reader, first + 1, stop - first))
        offset += stop - start
    return shares, runner.token_logprobs(chunks, rows, targets)


def _collect(shares: list[_Share], download: Download, finish: Callable[[ScoringRequest], None]) -> None:
    values, flags = (tensor.tolist() for tensor in download.wait())
    if any(map(math.isnan, values)):
        raise FloatingPointError(NOT_FINITE)
    logprobs, greedy = iter(values), iter(flags)
    for request, start, size in shares:
        request.logprobs[start - request.first_scored :] = islice(logprobs, size)  # After a preemption, again.
        request.is_greedy &= sum(islice(greedy, size)) == size
        if start + size == len(request.tokens):
            finish(request)
