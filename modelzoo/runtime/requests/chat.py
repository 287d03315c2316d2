"""Conversations as people write them, through a chat template."""

import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

Conversation = Sequence[Mapping[str, Any]]

#: What a template writes when it prints a list of parts instead of reading it.
_PRINTED_PARTS = ("'text':", '"text":', "['", '["', "[]")


def is_conversation(value: Any) -> bool:
    is_list = isinstance(value, Sequence) and len(value) > 0
    return is_list and isinstance(value[0], Mapping) and "input_ids" not in value[0]


def with_ending(template_arguments: Mapping[str, Any] | None) -> dict[str, Any]:
    """The assistant's turn is opened, unless the last message is to be continued."""
    given = dict(template_arguments or {})
    return {"add_generation_prompt": not given.get("continue_final_message"), **given}


def render(tokenizer: Any, conversation: Conversation, arguments: Mapping[str, Any]) -> str:
    """The template's text. A `ValueError` completes the sentence "The conversation ..."."""
    if not is_conversation(conversation) or not all(map(_is_message, conversation)):
        raise ValueError("must be a non-empty list of {'role': ..., 'content': ...}.")

    def apply(messages: list[dict[str, Any]]) -> str:
        try:
            return tokenizer.apply_chat_template(messages, tokenize=False, **arguments)
        except (TemplateError, TypeError, ValueError) as error:
            raise ValueError(f"was refused by the chat template: {error}") from error

    # Templates print a null as "None", and only later releases of transformers drop it for them.
    given = [{key: value for key, value in message.items() if value is not None} for message in conversation]
    parts = {index: texts for index, message in enumerate(given) if (texts := _text_parts(message)) is not None}
    if not parts:
        return apply(given)
    plain = [{**each, "content": "".join(parts[index])} if index in parts else each for index, each in enumerate(given)]
    text = apply(plain)
    # A template that knows parts, or tool calls with no content, has its own way with them.
    with suppress(ValueError):
        own = apply(given)
        pieces = (piece.strip() for texts in parts.values() for piece in texts if piece.strip())
        was_skipped = any(own.count(piece) < text.count(piece) for piece in pieces)
        if not was_skipped and all(own.count(mark) <= text.count(mark) for mark in _PRINTED_PARTS):
            return own
    return text


def _is_message(value: Any) -> bool:
    # A template renders a mistyped key as empty text. Only a message with tool calls may lack content.
    return isinstance(value, Mapping) and "role" in value and ("content" in value or "tool_calls" in value)


def _text_parts(message: Mapping[str, Any]) -> list[str] | None:
    """The texts of a content that is absent or in parts. None if it is plain, or is a tool's data."""
    content = message.get("content", ())
    if not isinstance(content, list | tuple | Mapping):
        return None
    parts = [content] if isinstance(content, Mapping) else content
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if message["role"] in ("tool", "ipython", "function") and "content" in message:
        are_parts = parts and all(isinstance(part, Mapping) and part.get("type") == "text" for part in parts)
        if not are_parts:
            return None
    for part, text in zip(parts, texts, strict=True):
        if not isinstance(text, str):
            raise ValueError(f"has the part {reprlib.repr(part)}, and the model reads only text.")
    return texts  # type: ignore[return-value]
