"""The generation loop. Where it can, it queues a step before reading the one before, so the device never idles."""

import math
import random
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from modelzoo.layers.logits import Logprobs
from modelzoo.platforms import platform_for
from modelzoo.runtime.options import Sampling
from modelzoo.runtime.results import FinishReason
from modelzoo.runtime.runner import NOT_FINITE, Runner
from modelzoo.runtime.sampler import draw, penalize
from modelzoo.runtime.scheduler import Request, Scheduler
from modelzoo.runtime.text import GrowingText


@dataclass(eq=False, kw_only=True)
class GenerationRequest(Request):
    #: None when greedy.
    rng: random.Random | None
    #: Only where text is needed along the way: for stop strings and streams.
    text: GrowingText | None
    logprobs: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    #: Its row in the last step that chose a token for it.
    row: int = -1
    #: With a repetition penalty: which tokens it holds, as a mask on the device.
    seen: Tensor | None = None

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]


def rng_for(seed: int | None, prompt: list[int], sample: int) -> random.Random:
    """A request's own generator. With no seed it follows `torch.manual_seed`."""
    if seed is None:
        return random.Random(int(torch.randint(1 << 62, (), device="cpu")))
    # With the prompt mixed in, prompts that share a seed do not all draw their unlikely tokens at the same step.
    return random.Random(f"{seed} {sample} ".encode() + array("q", prompt).tobytes())


class _Step(NamedTuple):
    requests: list[GenerationRequest]
    tokens: Tensor
    host_tokens: Tensor
    host_logprobs: Tensor
    copied: torch.Event | None


class GenerationLoop:
    def __init__(self, runner: Runner, scheduler: Scheduler[GenerationRequest], sampling: Sampling) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._sampling = sampling
        self._logprobs = Logprobs()
        self._in_flight: _Step | None = None

    def advance(self) -> list[GenerationRequest]:
        """Run until some requests gain a token, and return them. An empty list means that all have finished."""
        while True:
            ready, self._in_flight = self._in_flight, self._launch()
            if ready is None and self._in_flight is None:
                return []
            if ready is None and not self._runner.runs_ahead:
                ready, self._in_flight = self._in_flight, None
            if ready is not None and (advanced := self._collect(ready)):
                return advanced

    def _launch(self) -> _Step | None:
        if self._in_flight is not None and not self._runner.runs_ahead:
            return None
        chunks = self._scheduler.schedule()
        if not chunks:
            return None
        newest = None if self._in_flight is None else self._in_flight.tokens
        newest_rows = [chunk.request.row for chunk in chunks if chunk.stop > len(chunk.request.tokens)]
        logits = self._runner.next_token_logits(chunks, newest, newest_rows)

        requests = [chunk.request for chunk in chunks if chunk.is_last]
        for row, request in enumerate(requests):
            request.row = row
        tokens, logprobs = self._choose(logits[: len(requests)], requests)
        copies = [
            tensor.to("cpu", non_blocking=platform_for(tensor.device).asynchronous) for tensor in (tokens, logprobs)
        ]
        return _Step(requests, tokens, copies[0], copies[1], platform_for(tokens.device).record_event(tokens.device))

    def _choose(self, logits: Tensor, requests: list[GenerationRequest]) -> tuple[Tensor, Tensor]:
        sampling, adjusted, seen = self._sampling, logits, None
        if not requests or (sampling.temperature == 0 and sampling.repetition_penalty == 1):
            logprobs, tokens = self._logprobs(logits)
            return tokens, logprobs
        if sampling.repetition_penalty != 1:
            seen = torch.stack([self._seen(request, logits) for request in requests])
            adjusted = penalize(logits.float(), seen, sampling.repetition_penalty)
        if sampling.temperature == 0:
            tokens = adjusted.argmax(-1)
        else:
            uniforms = [request.rng.random() for request in requests if request.rng is not None]
            tokens = draw(adjusted.float(), self._runner.upload(uniforms, torch.float64), sampling)
        if seen is not None:
            for request, mask in zip(requests, seen.scatter_(-1, tokens[:, None], True), strict=True):
                request.seen = mask
        return tokens, self._logprobs(logits, tokens)[0]

    def _seen(self, request: GenerationRequest, logits: Tensor) -> Tensor:
        if request.seen is not None:
            return request.seen
        mask = logits.new_zeros(logits.shape[-1], dtype=torch.bool)
        return mask.index_fill_(0, self._runner.upload(request.tokens), True)

    def _collect(self, step: _Step) -> list[GenerationRequest]:
        if step.copied is not None:
            step.copied.synchronize()
        advanced = []
        results = zip(step.requests, step.host_tokens.tolist(), step.host_logprobs.tolist(), strict=True)
        for request, token, logprob in results:
            if request.finish_reason is None:
                self._append(request, token, logprob)
                advanced.append(request)
            if request.finish_reason is not None:
                request.stopped, request.seen = True, None
        return advanced

    def _append(self, request: GenerationRequest, token: int, logprob: float) -> None:
        if not math.isfinite(logprob):
            raise FloatingPointError(NOT_FINITE)
        request.tokens.append(token)
        request.logprobs.append(logprob)
        stops = token in self._sampling.stop_token_ids
        if request.text is not None and not stops:
            request.text.add(token)
            stops = request.text.stopped
        if stops or len(request.tokens) == request.max_length:
            request.finish_reason = "stop" if stops else "length"
