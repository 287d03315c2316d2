"""The generation loop. Where it can, it queues a step before reading the one before, so the device never idles."""

import math
import random
from array import array
from dataclasses import dataclass, field

import torch

from modelzoo.runtime.execution.runner import NOT_FINITE, Runner, Step
from modelzoo.runtime.requests.options import CallOptions
from modelzoo.runtime.requests.prompts import Tokens
from modelzoo.runtime.requests.request import Request
from modelzoo.runtime.requests.results import FinishReason
from modelzoo.runtime.requests.text import GrowingText
from modelzoo.runtime.scheduling.scheduler import Scheduler

_SEED_BITS = 62


@dataclass(eq=False, kw_only=True)
class GenerationRequest(Request):
    #: Only where text is needed along the way: for stop strings and streams.
    text: GrowingText | None
    logprobs: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :].tolist()


def seed_for(seed: int | None, prompt: Tokens, sample: int) -> int:
    """A request's own seed. With none from the caller it follows `torch.manual_seed`."""
    if seed is None:
        return int(torch.randint(1 << _SEED_BITS, (), device="cpu"))
    # With the prompt mixed in, prompts that share a seed do not all draw their unlikely tokens at the same step.
    return random.Random(f"{seed} {sample} ".encode() + array("q", prompt).tobytes()).getrandbits(_SEED_BITS)


class GenerationLoop:
    def __init__(
        self, runner: Runner, scheduler: Scheduler[GenerationRequest], sampling: CallOptions, *, runs_ahead: bool = True
    ) -> None:
        """A stream does not run ahead: its caller may edit a weight after any token, and nothing would show that."""
        self._runs_ahead = runs_ahead
        self._runner = runner
        self.scheduler = scheduler
        self._sampling = sampling
        self._in_flight: Step | None = None

    def advance(self) -> list[GenerationRequest]:
        """Run until some requests gain a token, and return them. An empty list means that all have finished."""
        while (ready := self._in_flight or self._launch()) is not None:
            self._in_flight = self._launch() if self._runs_ahead and self._runner.can_follow(ready) else None
            if advanced := self._collect(ready):
                return advanced
        return []

    def _launch(self) -> Step | None:
        chunks = self.scheduler.schedule()
        return self._runner.choose_tokens(chunks, self._sampling.params) if chunks else None

    def _collect(self, step: Step) -> list[GenerationRequest]:
        advanced = []
        for request, token, logprob in self._runner.results(step):
            if request.finish_reason is None:
                self._append(request, token, logprob)
                advanced.append(request)
            request.stopped = request.finish_reason is not None
        return advanced

    def _append(self, request: GenerationRequest, token: int, logprob: float) -> None:
        if not math.isfinite(logprob):
            raise FloatingPointError(NOT_FINITE)
        request.tokens.append(token)
        request.logprobs.append(logprob)
        stops = token in self._sampling.stop_token_ids
        if request.text is not None:
            request.text.add(token, is_stop_token=stops)
            stops = stops or request.text.stopped
        if stops or len(request.tokens) == request.max_length:
            request.finish_reason = "stop" if stops else "length"
