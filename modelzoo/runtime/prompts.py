"""Turning what users pass as prompts, conversations and continuations into checked token ids."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from jinja2 import TemplateError

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
#: Checked ids. Unlike a list, an array is copied into a step without a look at each item.
Tokens: TypeAlias = "array[int]"


class PromptEncoder:
    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size

    def prompts(self, prompts: Prompt | Iterable[Prompt]) -> list[Tokens]:
        """One prompt or many. Text gets the tokenizer's special tokens."""
        listed = as_batch(prompts)
        texts = iter(self._tokenize([prompt for prompt in listed if isinstance(prompt, str) and prompt], special=True))
        encoded = []
        for index, prompt in enumerate(listed):
            ids = self._checked(next(texts) if isinstance(prompt, str) and prompt else prompt, f"Prompt {index}")
            if not ids:
                raise ValueError(f"Prompt {index} is empty.")
            encoded.append(ids)
        return encoded

    def conversations(
        self, messages: Conversation | Sequence[Conversation], template_arguments: Mapping[str, Any] | None = None
    ) -> list[Tokens]:
        """One conversation or many, each ready for the assistant's turn."""
        if not getattr(self.tokenizer, "chat_template", None):
            raise ValueError("Chat needs a tokenizer with a chat template. For a base model, use generate.")
        conversations: Sequence[Any] = [messages] if is_conversation(messages) or not messages else messages
        arguments = {"add_generation_prompt": True, **(template_arguments or {})}
        texts = []
        for index, conversation in enumerate(conversations):
            if not is_conversation(conversation) or not all(map(_is_message, conversation)):
                raise ValueError(f"Conversation {index} must be a non-empty list of {{'role': ..., 'content': ...}}.")
            try:
                texts.append(self.tokenizer.apply_chat_template(list(conversation), tokenize=False, **arguments))
            except TemplateError as error:
                raise ValueError(f"The chat template refused conversation {index}: {error}") from error
        # The template has already written BOS and its kind.
        return self.prompts(self._tokenize(texts, special=False))

    def pairs(
        self, prompts: Prompt | Iterable[Prompt], continuations: Prompt | Iterable[Prompt]
    ) -> list[tuple[Tokens, Tokens]]:
        """The ids of each prompt and of its continuation. A single prompt serves every continuation."""
        listed, endings = as_batch(prompts), as_batch(continuations)
        encoded = self.prompts(listed)
        if len(listed) == 1:
            listed, encoded = listed * len(endings), encoded * len(endings)
        if len(listed) != len(endings):
            raise ValueError(f"There are {len(listed)} prompts but {len(endings)} continuations.")
        pairs = []
        for index, (prompt, ids, ending) in enumerate(zip(listed, encoded, endings, strict=True)):
            if isinstance(ending, str) and ending:
                context, ending = self._split_text(prompt, ids.tolist(), ending)
                ids = self._checked(context, f"Prompt {index}")
            pairs.append((ids, self._checked(ending, f"Continuation {index}")))
        return pairs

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

    def _tokenize(self, texts: list[str], *, special: bool) -> list[list[int]]:
        if not texts:
            return []
        if self.tokenizer is None:
            raise ValueError("Text needs a tokenizer. Pass tokenizer= to the Engine, or give token ids.")
        for text in texts:
            text.encode()  # Names a lone surrogate, which the tokenizer would report as a wrong type.
        return self.tokenizer(texts, add_special_tokens=special, verbose=False)["input_ids"]

    def _checked(self, tokens: Any, label: str) -> Tokens:
        try:
            if isinstance(tokens, bytes | Mapping):
                raise TypeError
            listed = list(tokens.tolist() if hasattr(tokens, "tolist") else tokens)
            ids = array("I", listed)
            if np.asarray(ids).max(initial=0) < self.vocab_size:
                return ids
        except OverflowError:
            pass
        except TypeError:
            raise TypeError(f"{label} must be a string or a list of integer token ids, not {tokens!r:.60}.") from None
        outside = next(token for token in listed if not 0 <= token < self.vocab_size)
        raise ValueError(f"{label} has the token id {outside}, outside the vocabulary of {self.vocab_size}.")


def as_batch(prompts: Any) -> list[Any]:
    """A list of prompts, given one or many."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = list(prompts)
    return [listed] if listed and isinstance(listed[0], Integral) else listed


def is_conversation(value: Any) -> bool:
    return isinstance(value, Sequence) and len(value) > 0 and isinstance(value[0], Mapping)


def _is_message(value: Any) -> bool:
    # A template renders a mistyped key as empty text. Only a message with tool calls may lack content.
    return isinstance(value, Mapping) and "role" in value and ("content" in value or "tool_calls" in value)
