"""Turning what users pass as prompts, conversations and continuations into checked token ids."""

import re
import reprlib
from array import array
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from modelzoo.runtime.protocol import MAX_TOKENS
from modelzoo.runtime.requests.chat import Conversation, is_conversation, render, with_ending
from modelzoo.runtime.requests.padding import PaddingDetector, without_padding

#: Text, token ids, or a tokenizer's output.
Prompt = str | Sequence[int] | Mapping[str, Any]
#: Checked ids. Unlike a list, an array is copied into a step without a look at each item.
Tokens: TypeAlias = "array[int]"

MAX_REQUESTS = 10_000_000
#: A text with more characters than this for each token of the context is probably too long.
_USUAL_CHARACTERS = 8
_SURROGATE = re.compile("[\ud800-\udfff]")


class PromptError(ValueError, TypeError):
    """One of a call's prompts, continuations or conversations cannot be run. `index` says which."""

    def __init__(self, subject: str, index: int, problem: str) -> None:
        super().__init__(subject, index, problem)
        self.subject, self.index, self.problem = subject, index, problem

    def __str__(self) -> str:
        return f"{self.subject} {self.index} {self.problem}"


class PromptEncoder:
    def __init__(
        self, tokenizer: Any, vocab_size: int, context_length: int, generation_config: Mapping[str, Any] | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self._context_length = context_length
        self._generation_config = generation_config or {}

    def prompts(self, prompts: Prompt | Iterable[Prompt]) -> list[Tokens]:
        """One prompt or many. Text gets the tokens that the tokenizer puts before a text, such as BOS."""
        return self._encoded(self._listed(prompts, "Prompt"))

    def prompt(self, prompt: Prompt) -> Tokens:
        is_one_row = getattr(prompt, "shape", ())[:-1] == (1,)
        return self.prompts(prompt if is_one_row else [prompt])[0]

    def conversations(
        self, messages: Conversation | Sequence[Conversation], template_arguments: Mapping[str, Any] | None = None
    ) -> list[Tokens]:
        """One conversation or many, each ready for the assistant's turn."""
        if not getattr(self.tokenizer, "chat_template", None):
            raise ValueError("Chat needs a tokenizer with a chat template. For a base model, use generate.")
        conversations: list[Any] = [messages] if is_conversation(messages) or not messages else as_batch(messages)
        arguments, texts = with_ending(template_arguments), []
        for index, conversation in enumerate(conversations):
            try:
                texts.append(render(self.tokenizer, conversation, arguments))
            except ValueError as error:
                raise PromptError("Conversation", index, str(error)) from error.__cause__
        # The template has already written BOS and its kind.
        return self._encoded(self._tokenize(self._screened(texts, "Conversation"), special=False))

    def pairs(
        self, prompts: Prompt | Iterable[Prompt], continuations: Prompt | Iterable[Prompt]
    ) -> list[tuple[Tokens, Tokens]]:
        """The ids of each prompt and of its continuation. A single prompt serves every continuation."""
        listed, endings = self._listed(prompts, "Prompt"), self._listed(continuations, "Continuation")
        encoded = self._encoded(listed)
        if len(listed) == 1:
            listed, encoded = listed * len(endings), encoded * len(endings)
        if len(listed) != len(endings):
            raise ValueError(f"There are {len(listed)} prompts but {len(endings)} continuations.")
        pairs = []
        for index, (prompt, ids, ending) in enumerate(zip(listed, encoded, endings, strict=True)):
            if isinstance(ending, str) and ending:
                context, ending = self._split_text(prompt, ids.tolist(), ending)
                ids = self._checked(context, "Prompt", index)
            pairs.append((ids, self._checked(ending, "Continuation", index)))
        return pairs

    def _listed(self, prompts: Any, subject: str) -> list[Any]:
        """Each prompt as text or as ids, without padding."""
        if isinstance(prompts, Mapping) and "input_ids" in prompts:
            if prompts.get("attention_mask") is not None:
                return without_padding(prompts)
            prompts = prompts["input_ids"]
        listed, is_array = list(map(_only_row, as_batch(prompts))), getattr(prompts, "ndim", 0) > 1
        if is_array or (len(listed) > 1 and self.tokenizer is not None):
            detector = PaddingDetector(self.tokenizer, self._generation_config)
            if (index := detector.padded_row(listed, is_array=is_array)) is not None:
                advice = "Pass the texts, or the tokenizer's whole output: {'input_ids': ..., 'attention_mask': ...}."
                raise PromptError(subject, index, f"looks padded, and has no attention mask to say so. {advice}")
        return self._screened([_unmasked(prompt) for prompt in listed], subject)

    def _encoded(self, listed: list[Any]) -> list[Tokens]:
        texts = iter(self._tokenize([prompt for prompt in listed if isinstance(prompt, str) and prompt], special=True))
        encoded = []
        for index, prompt in enumerate(listed):
            ids = self._checked(next(texts) if isinstance(prompt, str) and prompt else prompt, "Prompt", index)
            if not ids:
                raise PromptError("Prompt", index, "is empty.")
            encoded.append(ids)
        return encoded

    def _split_text(self, prompt: Prompt, ids: list[int], ending: str) -> tuple[list[int], list[int]]:
        """Prefer the tokens of the joined text, which are those the model was trained on."""
        if isinstance(prompt, str):
            # A space that ends the prompt usually belongs to the continuation's first token.
            joined, trimmed = self._tokenize([prompt + ending, prompt.rstrip()], special=True)
            for context in (ids, trimmed):
                if 0 < len(context) < len(joined) and joined[: len(context)] == context:
                    return context, joined[len(context) :]
        # After a line break, tokenizers that put a space before a new text do not.
        line, on_new_line, alone = self._tokenize(["\n", "\n" + ending, ending], special=False)
        return ids, on_new_line[len(line) :] if on_new_line[: len(line)] == line else alone

    def _screened(self, prompts: list[Any], subject: str) -> list[Any]:
        """Refuse text that the tokenizer would misreport, or spend minutes on only for it to be too long."""
        for index, text in enumerate(prompts):
            if not isinstance(text, str):
                continue
            if not text.isascii() and (surrogate := _SURROGATE.search(text)):
                raise PromptError(subject, index, f"has the lone surrogate {surrogate[0]!r}, which is no character.")
            size = _USUAL_CHARACTERS * max(self._context_length, 1024)
            while size < len(text):
                if (count := len(self._tokenize([text[:size]], special=False)[0])) > self._context_length + 1024:
                    problem = f"has {count} tokens or more, but the model's context length is {self._context_length}."
                    raise PromptError(subject, index, problem)
                size *= 2
        return prompts

    def _tokenize(self, texts: list[str], *, special: bool) -> list[list[int]]:
        if not texts:
            return []
        if self.tokenizer is None:
            raise ValueError("Text needs a tokenizer. Pass tokenizer= to the Engine, or give token ids.")
        rows = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        opening = self._opening() if special else []
        return [row if row[: len(opening)] == opening else opening + row for row in rows]

    def _opening(self) -> list[int]:
        """What the tokenizer puts before a text. What it puts after one would tell the model that the text is over."""
        example = self.tokenizer("a", return_special_tokens_mask=True)
        return example["input_ids"][: [*example["special_tokens_mask"], 0].index(0)]

    def _checked(self, tokens: Any, subject: str, index: int) -> Tokens:
        try:
            if isinstance(tokens, bytes | Mapping):
                raise TypeError
            listed = list(islice(tokens.tolist() if hasattr(tokens, "tolist") else tokens, MAX_TOKENS + 1))
            ids = array("I", listed)
            if np.asarray(ids).max(initial=0) < self.vocab_size:
                return ids
        except OverflowError:
            pass
        except TypeError:
            problem = f"must be a string or a list of integer token ids, not {reprlib.repr(tokens)}."
            raise PromptError(subject, index, problem) from None
        outside = next(token for token in listed if not 0 <= token < self.vocab_size)
        raise PromptError(subject, index, f"has the token id {outside}, outside the vocabulary of {self.vocab_size}.")


def as_batch(prompts: Any) -> list[Any]:
    """A list of prompts, given one or many."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = list(islice(prompts, max(MAX_REQUESTS, MAX_TOKENS) + 1))  # It may be endless.
    if listed and isinstance(listed[0], Integral):
        return [listed]
    check_count(len(listed))
    return listed


def check_count(requests: int) -> None:
    if requests > MAX_REQUESTS:
        raise ValueError(f"A call takes {MAX_REQUESTS:,} requests at most, counting each of n samples. Split it up.")


def _only_row(prompt: Any) -> Any:
    """One prompt of several may be a tensor, of one row too."""
    ids = prompt.tolist() if hasattr(prompt, "shape") else prompt
    return ids[0] if getattr(prompt, "shape", ())[:-1] == (1,) else ids


def _unmasked(prompt: Any) -> Any:
    """One prompt of several may be a tokenizer's output."""
    if isinstance(prompt, Mapping) and "input_ids" in prompt:
        return rows[0] if len(rows := without_padding(prompt)) == 1 else rows
    return prompt
