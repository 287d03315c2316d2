"""The generation loop. Where it can, it queues a step before reading the one before, so the device never idles."""

import math
import random
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import torch

from modelzoo.runtime.execution.runner import NOT_FINITE, Runner, Step
from modelzoo.runtime.requests.options import CallOptions
from modelzoo.runtime.requests.prompts import Tokens
from modelzoo.runtime.requests.request import Request
from modelzoo.runtime.requests.results import FinishReason
from modelzoo.runtime.requests.text import GrowingText
from modelzoo.runtime.scheduling.scheduler import Scheduler

_SEED_BITS = 62
#: With hooks, the host runs ahead only once no request has ended for so many steps.
_CALM_STEPS = 4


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


class _Premature(BaseException):
    """Ends a step before its first hook. It is no `Exception`, since hooks with `always_call` would run for one."""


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
        self._calm_steps = _CALM_STEPS

    def advance(self) -> list[GenerationRequest]:
        """Run until some requests gain a token, and return them. An empty list means that all have finished."""
        while (ready := self._in_flight or self._launch()) is not None:
            collect, self._in_flight = cache(partial(self._collect, ready)), None
            if self._may_follow(ready):
                self._in_flight = self._launch(partial(self._give_up_if_any_stops, collect))
            if advanced := collect():
                self._calm_steps = 0 if any(request.stopped for request in advanced) else self._calm_steps + 1
                return advanced
        return []

    def _may_follow(self, step: Step) -> bool:
        """A hook must not see the next step before the caller has a result, and steps that are given up are wasted."""
        if not self._runs_ahead or not self._runner.can_follow(step):
            return False
        is_last = (len(request.tokens) + 1 == request.max_length for request in step.requests)
        return self._runner.graphs.obstacle is None or (self._calm_steps >= _CALM_STEPS and not any(is_last))

    def _launch(self, before_hooks: Callable[[], None] | None = None) -> Step | None:
        chunks = self.scheduler.schedule()
        try:
            return self._runner.choose_tokens(chunks, self._sampling.params, before_hooks) if chunks else None
        except _Premature:
            self.scheduler.retract(chunks)
            return None

    def _give_up_if_any_stops(self, collect: Callable[[], list[GenerationRequest]]) -> None:
        """A hook must see no token after a request's last."""
        if (self._sampling.stop_token_ids or self._sampling.stop) and any(request.stopped for request in collect()):
            raise _Premature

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
