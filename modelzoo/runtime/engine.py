"""`Engine`: generation and scoring for many prompts at once."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, Unpack

from torch import nn
from tqdm.auto import tqdm

from modelzoo.models import from_pretrained
from modelzoo.models.saving.save import Origin
from modelzoo.platforms import platform_for
from modelzoo.platforms.invariance import invariant_kernels
from modelzoo.platforms.switches import switches
from modelzoo.runtime import protocol
from modelzoo.runtime.core import EngineCore
from modelzoo.runtime.execution.generating import GenerationLoop, GenerationRequest, seed_for
from modelzoo.runtime.execution.scoring import ScoringRequest, run_scoring, with_twins_joined
from modelzoo.runtime.requests.chat import Conversation, is_conversation, with_ending
from modelzoo.runtime.requests.options import CallOptions, Options, integer, listed, number, report_unapplied, resolve
from modelzoo.runtime.requests.prompts import Prompt, PromptEncoder, PromptError, Tokens, check_count
from modelzoo.runtime.requests.request import R
from modelzoo.runtime.requests.results import Collector, Generation, OnResult, Score, TextChunk
from modelzoo.runtime.requests.text import Detokenizer, GrowingText
from modelzoo.runtime.scheduling.block_pool import Limits
from modelzoo.runtime.scheduling.scheduler import Scheduler


class Engine:
    """Runs a model with continuous batching over a paged cache. It uses the model's own modules and weights.

    Args:
        model: a `CausalLM`, or any module whose `forward(input_ids, batch)` hands the batch to its `Attention` layers.
        tokenizer: a transformers tokenizer; by default the one in the model's checkpoint, if any.
        block_size: tokens per cache block; the platform's choice by default.
        max_batch_tokens: the most tokens in one step. Longer prompts run in chunks.
        max_batch_sequences: the most requests in one step.
        kv_cache_tokens: the most tokens that the cache may grow to hold.
        memory_share: without `kv_cache_tokens`, the share of the device's free memory that it may grow to take.
        keep_prefix_cache: let a call reuse the prefixes that earlier calls computed, and not only its own.
        batch_invariant: give each token's log-probability the same bits however it is batched, generated or scored.
        progress: show a progress bar, on a terminal, for calls that last more than two seconds.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        tokenizer: Any = None,
        block_size: int | None = None,
        max_batch_tokens: int | None = None,
        max_batch_sequences: int = 256,
        kv_cache_tokens: int | None = None,
        memory_share: float = 0.8,
        keep_prefix_cache: bool = False,
        batch_invariant: bool = False,
        progress: bool = True,
    ) -> None:
        protocol.check_runnable(model)
        origin = getattr(model, "origin", None)
        if tokenizer is None and isinstance(origin, Origin):
            tokenizer = origin.tokenizer()
        self._model, self._tokenizer = model, tokenizer
        report_unapplied(self._defaults)
        platform = platform_for(device := next(model.parameters()).device)
        if batch_invariant:
            invariant_kernels(device)
        if max_batch_tokens is None:
            max_batch_tokens = platform.step_tokens(protocol.width_of(model))
        limits = Limits(
            integer("block_size", platform.block_size if block_size is None else block_size, 1, 1 << 16),
            integer("max_batch_tokens", max_batch_tokens, 1, protocol.MAX_TOKENS),
            integer("max_batch_sequences", max_batch_sequences, 1, 1 << 16),
            None if kv_cache_tokens is None else integer("kv_cache_tokens", kv_cache_tokens, 1),
            number("memory_share", memory_share, 0, 1),
            protocol.context_length_of(model),
        )
        self.progress = progress
        protocol.vocab_size_of(model)  # For its error.
        self._detokenizer = None if tokenizer is None else Detokenizer(tokenizer)
        self._core = EngineCore(model, limits, keep_prefix_cache, batch_invariant)

    @classmethod
    def from_pretrained(cls, source: str | os.PathLike[str], **arguments: Any) -> Self:
        """Load a model and its tokenizer. Takes the keywords of `modelzoo.from_pretrained` and of `Engine`."""
        for_model = {name: arguments.pop(name) for name in from_pretrained.__kwdefaults__ or () if name in arguments}
        return cls(from_pretrained(source, **for_model), **arguments)

    @property
    def model(self) -> Any:
        return self._model

    @property
    def tokenizer(self) -> Any:
        return self._tokenizer

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        n: int = 1,
        on_result: OnResult[Generation] | None = None,
        **options: Unpack[Options],
    ) -> list[Generation]:
        """Continue one prompt or many, given as text or token ids. Returns `n` results per prompt, in order.

        `on_result` gets each result as it finishes, after its index in that list.
        """
        return self._generate(self._encoder.prompts(prompts), n, options, on_result, continues=True)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        *,
        n: int = 1,
        template_arguments: Mapping[str, Any] | None = None,
        on_result: OnResult[Generation] | None = None,
        **options: Unpack[Options],
    ) -> list[Generation]:
        """Answer one conversation or many, through the tokenizer's chat template."""
        prompts = self._encoder.conversations(messages, template_arguments)
        return self._generate(prompts, n, options, on_result, continues=_continues(template_arguments))

    def stream(
        self,
        prompt: Prompt | Conversation,
        *,
        n: int = 1,
        template_arguments: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Iterator[TextChunk]:
        """Yield a chunk per token for one prompt or conversation. Joined, they are what `generate` or `chat` gives."""
        if integer("n", n, 1) > 1:
            raise ValueError(f"A stream is one answer, and n is {n}. Use generate or chat for several.")
        given: Any = prompt
        chats = is_conversation(prompt)
        prompts = self._encoder.conversations(given, template_arguments) if chats else [self._encoder.prompt(given)]
        continues = not chats or _continues(template_arguments)
        sampling = resolve(options, self._defaults, 1)
        (request,) = self._core.in_turn(
            lambda: self._requests(prompts, 1, sampling, continues=continues, streaming=True)
        )
        return self._stream(request, sampling)

    def score(
        self,
        prompts: Prompt | Iterable[Prompt],
        continuations: Prompt | Iterable[Prompt] | None = None,
        *,
        on_result: OnResult[Score] | None = None,
    ) -> list[Score]:
        """Score each continuation after its prompt or, with none, each prompt after its first token."""
        if continuations is None:
            texts = [(ids, 1) for ids in self._encoder.prompts(prompts)]
        else:
            texts = [(prompt + ending, len(prompt)) for prompt, ending in self._encoder.pairs(prompts, continuations)]
        return self._core.in_turn(lambda: self._score(texts, on_result, has_endings=continuations is not None))

    def reset_cache(self) -> None:
        """Forget every kept prefix, and give the memory of the cache and the graphs back to the device."""
        self._core.in_turn(self._core.clear)

    def __del__(self) -> None:
        if (core := vars(self).pop("_core", None)) is not None:
            with contextlib.suppress(Exception):  # At exit, torch may already be gone.
                platform = platform_for(core.pool.cache.device)
                del core
                platform.release_memory()

    @property
    def _defaults(self) -> Mapping[str, Any]:
        """The model's. A fine-tune often changes its end token in the tokenizer alone."""
        defaults = getattr(self._model, "generation_config", None) or {}
        ends = [*listed(defaults.get("eos_token_id")), getattr(self._tokenizer, "eos_token_id", None)]
        return {**defaults, "eos_token_id": [token for token in ends if token is not None]}

    @property
    def _encoder(self) -> PromptEncoder:
        """For the model as it is now, whose vocabulary may have changed."""
        sizes = protocol.vocab_size_of(self._model), protocol.context_length_of(self._model)
        return PromptEncoder(self._tokenizer, *sizes, self._defaults)

    def _score(
        self, texts: list[tuple[Tokens, int]], on_result: OnResult[Score] | None, has_endings: bool
    ) -> list[Score]:
        core, context = self._core, protocol.context_length_of(self._model)
        core.agree_on(texts)
        # A continuation's last token is only predicted, and may lie just past the context.
        lengths = [len(tokens) - (has_endings and first < len(tokens) == context + 1) for tokens, first in texts]
        self._max_lengths([(length, 0) for length in lengths])
        if (predicted := protocol.num_logits_of(self._model)) < protocol.vocab_size_of(self._model):
            for index, (tokens, first) in enumerate(texts):
                if (token := max(tokens[first:], default=0)) >= predicted:
                    raise PromptError("Prompt", index, f"needs a score for id {token}, beyond the head's {predicted}.")
        as_generated = has_endings and bool(switches.batch_invariant)
        requests = [
            ScoringRequest.of(tokens, first, rope_length=first if as_generated else length)
            for (tokens, first), length in zip(texts, lengths, strict=True)
        ]
        results = Collector(requests, ScoringRequest.result, on_result)
        scheduler, after_step = self._start(requests, results, merged=with_twins_joined)
        with self._progress_bar("Scoring", scheduler.waiting_tokens) as bar:
            for size in run_scoring(core.runner, scheduler, results.add):
                after_step()
                bar.update(size)
        return results.in_order()

    def _generate(
        self, prompts: list[Tokens], n: int, options: Options, on_result: OnResult[Generation] | None, continues: bool
    ) -> list[Generation]:
        sampling = resolve(options, self._defaults, len(prompts))
        check_count(len(prompts) * integer("n", n, 1))

        def work() -> list[Generation]:
            requests = self._requests(prompts, n, sampling, continues=continues, streaming=False)
            results = Collector(requests, lambda request: self._result(request, sampling, continues), on_result)
            scheduler, after_step = self._start(requests, results)
            loop = GenerationLoop(self._core.runner, scheduler, sampling)
            with self._progress_bar("Generating", sum(each.max_length - each.length for each in requests)) as bar:
                while advanced := loop.advance():
                    finished = [request for request in advanced if request.stopped]
                    for request in finished:
                        results.add(request)
                    if finished:
                        after_step()
                    bar.update(len(advanced) + sum(each.max_length - len(each.tokens) for each in finished))
            return results.in_order()

        return self._core.in_turn(work)

    def _start(
        self, requests: list[R], results: Collector[R, Any], **options: Any
    ) -> tuple[Scheduler[R], Callable[[], None]]:
        """Also returns what to call after results have come in, since `on_result` may have changed the model."""
        core, handed_over = self._core, len(results)
        has_callback = core.ranks.any("starting a call", results.runs_user_code)
        if has_callback and handed_over:
            core.follow_model()
        scheduler = core.start(requests, has_callback=has_callback, **options)

        def after_step() -> None:
            nonlocal handed_over
            if has_callback and handed_over < (handed_over := len(results)) < len(requests):
                core.follow_model()
                core.resume(scheduler)

        return scheduler, after_step

    def _stream(self, request: GenerationRequest, sampling: CallOptions) -> Iterator[TextChunk]:
        core = self._core
        loop: GenerationLoop | None = None

        def advance() -> bool:
            nonlocal loop
            if loop is None:
                scheduler = core.start([request], is_stream=True)
                loop = GenerationLoop(core.runner, scheduler, sampling, runs_ahead=False)
            else:
                core.resume(loop.scheduler)
            return bool(loop.advance())

        try:
            while request.finish_reason is None and core.in_turn(advance):
                text = "" if request.text is None else request.text.release(finished=request.stopped)
                yield TextChunk.of(text, [request.tokens[-1]], request.logprobs[-1:], request.finish_reason)
        finally:
            if loop is not None:
                core.end(loop.scheduler)

    def _requests(
        self, prompts: list[Tokens], n: int, sampling: CallOptions, *, continues: bool, streaming: bool
    ) -> list[GenerationRequest]:
        if sampling.stop and self._detokenizer is None:
            raise ValueError("Stop strings need a tokenizer. Pass tokenizer= to the Engine, or use stop_token_ids.")
        if (predicted := protocol.num_logits_of(self._model)) > (read := protocol.vocab_size_of(self._model)):
            raise ValueError(f"The head has {predicted} tokens, and the embedding only {read}. Enlarge that too.")
        self._core.agree_on((prompts, n, sampling))
        max_lengths = self._max_lengths(list(zip(map(len, prompts), sampling.max_new_tokens, strict=True)))
        reader: Any = self._detokenizer if streaming or sampling.stop else None
        requests = [
            GenerationRequest(
                tokens=prompt[:],
                length=len(prompt),
                prompt_length=len(prompt),
                max_length=max_length,
                seed=seed_for(seed, prompt, sample) if sampling.params.temperature else 0,
                text=reader and GrowingText(reader, sampling.stop, **self._style(prompt, sampling, continues)),
            )
            for prompt, max_length, seed in zip(prompts, max_lengths, sampling.seeds, strict=True)
            for sample in range(n)
        ]
        if sampling.params.temperature and None in sampling.seeds:
            seeds = self._core.ranks.first("drawing seeds", [request.seed for request in requests])
            for request, seed in zip(requests, seeds, strict=True):
                request.seed = seed
        return requests

    def _max_lengths(self, requests: list[tuple[int, int]]) -> list[int]:
        """How long each request, given as (length, new tokens wanted), may become. Refuses one that cannot start."""
        context = protocol.context_length_of(self._model)
        capacity = self._core.fit(min(context, max(map(sum, requests), default=0)))
        for index, (length, new_tokens) in enumerate(requests):
            needed = length + (new_tokens > 0)
            problem = f"has {length} tokens{' and needs room for one more' if new_tokens else ''}, but"
            if needed > context:
                raise PromptError("Prompt", index, f"{problem} the model's context length is {context}.")
            if needed > capacity:
                advice = "Raise kv_cache_tokens or memory_share."
                raise PromptError("Prompt", index, f"{problem} the cache holds {capacity} at most. {advice}")
        return [min(length + new_tokens, capacity) for length, new_tokens in requests]

    def _style(self, prompt: Tokens, sampling: CallOptions, continues: bool) -> dict[str, Any]:
        """How the tokens after `prompt` become text."""
        assert self._detokenizer is not None
        lead = self._detokenizer.lead_of(prompt)
        return {"continues": continues, "lead": lead, "skip_special_tokens": sampling.skip_special_tokens}

    def _result(self, request: GenerationRequest, sampling: CallOptions, continues: bool) -> Generation:
        tokens, text = request.new_tokens, None
        if request.text is not None:
            text = request.text.text
        elif self._detokenizer is not None:
            style = self._style(request.tokens[: request.prompt_length], sampling, continues)
            text = self._detokenizer.decode(tokens[:-1] if request.finish_reason == "stop" else tokens, **style)
        return Generation(tokens, text, request.finish_reason or "length", request.logprobs)

    def _progress_bar(self, label: str, total: int) -> tqdm:
        shows = self.progress and self._core.ranks.is_first
        return tqdm(total=total, desc=label, unit="tok", delay=2, leave=False, disable=None if shows else True)


def _continues(template_arguments: Mapping[str, Any] | None) -> bool:
    """Whether the answer goes on from the conversation's last text, as opposed to starting a message."""
    return not with_ending(template_arguments)["add_generation_prompt"]
