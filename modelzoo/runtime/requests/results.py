"""What the engine returns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, Self, TypeAlias, TypeVar

from modelzoo.layers.dispatch.stock import is_built_in
from modelzoo.runtime.requests.request import R

#: "stop": a stop token or string. "length": `max_new_tokens`, the context length or the cache's size.
FinishReason = Literal["stop", "length"]

T = TypeVar("T")
#: Takes a result's index, and the result.
OnResult: TypeAlias = Callable[[int, T], object]


@dataclass(frozen=True)
class Generation:
    #: The new tokens, up to and including the one that stopped generation.
    token_ids: list[int]
    #: Their whole characters, without the stop token or the stop string. None if there is no tokenizer.
    text: str | None
    finish_reason: FinishReason
    #: The model's own log-probability of each token, before temperature, penalties and filters.
    logprobs: list[float]


class TextChunk(str):
    """The text that one streamed token adds. It is empty while a character or a possible stop string is unfinished."""

    token_ids: list[int]
    logprobs: list[float]
    #: Set on the last chunk only.
    finish_reason: FinishReason | None

    @classmethod
    def of(cls, text: str, token_ids: list[int], logprobs: list[float], finish_reason: FinishReason | None) -> Self:
        chunk = cls(text)
        chunk.token_ids, chunk.logprobs, chunk.finish_reason = token_ids, logprobs, finish_reason
        return chunk

    @property
    def text(self) -> str:
        return str(self)


@dataclass(frozen=True)
class Score:
    #: The tokens that were scored: the continuation, or all of the prompt but its first.
    token_ids: list[int]
    logprobs: list[float]
    #: Whether greedy decoding would have produced every one of them.
    is_greedy: bool

    @property
    def total(self) -> float:
        return math.fsum(self.logprobs)

    @property
    def normalized(self) -> float:
        """The mean per token; 0 if nothing was scored."""
        return self.total / max(len(self.logprobs), 1)


class Collector(Generic[R, T]):
    """Turns each of a call's requests into its result as it finishes."""

    def __init__(self, requests: Sequence[R], result_of: Callable[[R], T], on_result: OnResult[T] | None) -> None:
        self._unfinished = {request: index for index, request in enumerate(requests)}
        self._results: dict[int, T] = {}
        self._result_of, self._on_result = result_of, on_result
        self.runs_user_code = on_result is not None and not is_built_in(on_result)
        if on_result is not None and not callable(on_result):
            raise TypeError(f"on_result must be a function of an index and a result, not {on_result!r}.")
        for request in requests:
            if not request.needs_steps:
                self.add(request)

    def __len__(self) -> int:
        return len(self._results)

    def add(self, request: R) -> None:
        index = self._unfinished.pop(request)
        self._results[index] = self._result_of(request)
        if self._on_result is not None:
            self._on_result(index, self._results[index])

    def in_order(self) -> list[T]:
        return [self._results[index] for index in range(len(self._results))]
