"""What a record's fields ask of a command. One that would change the result is honoured or refused, never ignored."""

import json
from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache
from typing import Any, NamedTuple, Self, get_type_hints

from modelzoo.cli.inputs import values
from modelzoo.cli.spelling import SYNONYMS, snake_case
from modelzoo.configs import SamplingConfig

Record = dict[str, Any]

_READERS: dict[Any, values.Reader] = {
    int: values.positive,
    int | None: values.whole,
    float | None: values.decimal,
    bool: values.flag,
    list[int] | None: values.token_ids,
    Any: values.texts,
}
SAMPLING = {name: _READERS[hint] for name, hint in get_type_hints(SamplingConfig).items()}
_TEXT, _OBJECT = values.instance(str, "text"), values.instance(dict, "a JSON object")
_TEXT_OR_IDS = values.instance(str | list, "text or a list of token ids")
TEMPLATE_ARGUMENTS = {
    "tools": values.instance(list, "a JSON list of tools"),
    "documents": values.instance(list, "a JSON list of documents"),
    "enable_thinking": values.flag,
    "reasoning_effort": _TEXT,
    "add_generation_prompt": values.flag,
    "continue_final_message": values.flag,
}
#: The fields that each command reads.
_FIELDS: dict[str, dict[str, values.Reader]] = {
    "generate": {"prompt": _TEXT_OR_IDS, "do_sample": values.flag, **SAMPLING},
    "score": {"prompt": _TEXT_OR_IDS, "continuation": _TEXT_OR_IDS},
    "chat": {
        "prompt": values.instance(str | list, "text or a list of messages"),
        "messages": values.instance(list, "a JSON list of messages"),
        "system": _TEXT,
        "template_arguments": _OBJECT,
        "do_sample": values.flag,
        **TEMPLATE_ARGUMENTS,
        **SAMPLING,
    },
}
_PROMPTS = ("prompt", "messages")
#: "NA" is a word too.
_FREE_TEXT = ("prompt", "continuation", "system", "stop")
_ONLY_CHAT = ("system", "tools", "template_arguments", "enable_thinking")
#: Other programs keep a request's options in an object of this name.
_NESTS = (
    *("sampling", "sampling_params", "parameters", "params", "options", "extra_body"),
    *("generation_config", "generation_kwargs", "generate_kwargs", "gen_kwargs"),
)
#: Other programs' options that we lack, with the values at which they do nothing.
_LACKING: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "no_repeat_ngram_size", "penalty_alpha"), (0,)),
    **dict.fromkeys(("min_tokens", "min_new_tokens", "min_length", "epsilon_cutoff", "eta_cutoff", "top_a"), (0,)),
    **dict.fromkeys(("top_logprobs", "prompt_logprobs", "echo", "use_beam_search", "include_stop_str_in_output"), (0,)),
    **dict.fromkeys(("num_beams", "best_of", "length_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("logit_bias", "sequence_bias", "bad_words", "bad_words_ids", "suppress_tokens"), ()),
    **dict.fromkeys(("json_schema", "guided_json", "guided_regex", "guided_choice", "structured_outputs"), ()),
    **dict.fromkeys(("max_length", "max_time", "eos_token_id", "truncate_prompt_tokens", "chat_template"), ()),
    **dict.fromkeys(("functions", "function_call", "allowed_token_ids"), ()),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto",),
}
_INSTEAD = {"max_length": "max_new_tokens", "eos_token_id": "stop_token_ids", "functions": "tools"}
#: Beside a prompt, these may be the text to score.
_ANSWERS = ("response", "answer", "target", "output", "text", "chosen", "rejected", "completions", "continuations")
_RENAME = "If it is data of your own, rename it."


class Item(NamedTuple):
    #: Such as "prompts.csv, line 3".
    place: str
    value: Any
    #: In a table, an empty cell is unset.
    is_row: bool = False


class Line(NamedTuple):
    place: str
    #: As it was given, for the output to repeat.
    record: Record
    #: Those that the command reads and that are set, by our names.
    fields: Record

    @classmethod
    def plain(cls, place: str, prompt: str) -> Self:
        return cls(place, {"prompt": prompt}, {"prompt": prompt})


def is_prompt_field(name: str) -> bool:
    return snake_case(name) in _PROMPTS


def line_of(item: Item, command: str) -> Line:
    record = {"prompt": item.value} if isinstance(item.value, str) else item.value
    try:
        fields = _fields(record, command, item.is_row) if isinstance(record, dict) else {}
    except ValueError as error:
        raise ValueError(f"{item.place}: {error}") from None
    if not any(map(fields.get, _PROMPTS)):
        wanted = " or ".join(f'"{name}"' for name in _PROMPTS if name in _FIELDS[command])
        advice = ' For "messages", use chat.' if command == "generate" and "messages" in _names(record) else ""
        raise ValueError(
            f"{item.place} must {'have' if item.is_row else 'be a JSON object with'} a non-empty {wanted}.{advice}"
        )
    return Line(item.place, record, fields)


def _fields(record: Record, command: str, is_row: bool) -> Record:
    fields: Record = {}
    keys: dict[str, str] = {}
    for key, value in _flattened(record):
        name = _name_of(key)
        if value is None or (is_row and value == "") or (name not in _FREE_TEXT and values.is_missing(value)):
            continue
        if name not in _FIELDS[command]:
            _check_unread(key, value, command, record)
            continue
        try:
            value = _FIELDS[command][name](value)
        except ValueError as error:
            raise ValueError(f'"{key}" must be {error}, not {json.dumps(value, ensure_ascii=False):.40}.') from None
        if fields.setdefault(name, value) != value:
            raise ValueError(f'"{keys[name]}" and "{key}" mean the same, but differ. Keep one, or rename the other.')
        keys[name] = key
    return fields


def _flattened(record: Record) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if _name_of(key) in _NESTS and isinstance(inner := values.parsed(value), dict):
            yield from inner.items()
        else:
            yield key, value


def _check_unread(key: str, value: Any, command: str, record: Record) -> None:
    name = _name_of(key)
    if name in _ONLY_CHAT and not _does_nothing(value):
        raise ValueError(f'"{key}" needs the chat template, which only the chat command applies. {_RENAME}')
    if command == "score":
        if name in _ANSWERS and isinstance(value, str | list) and "continuation" not in _names(record):
            raise ValueError(
                f'"{key}" would not be scored. Call it "continuation" or, to score the prompt alone, '
                'add "continuation": null, or an empty column of that name.'
            )
    elif name in _LACKING and not _does_nothing(value, _LACKING[name]):
        advice = f'Use "{_INSTEAD[name]}".' if name in _INSTEAD else "Remove it."
        raise ValueError(f'"{key}" is an option that modelzoo does not have. {advice} {_RENAME}')
    elif meant := _mistyped(name):
        raise ValueError(f'"{key}" is not an option. Did you mean "{meant}"? {_RENAME}')


def _does_nothing(value: Any, neutral: tuple[Any, ...] = ()) -> bool:
    value = values.parsed(value.lower()) if isinstance(value, str) else value
    return value in (*neutral, "", [], {})


def _names(record: Any) -> list[str]:
    return list(map(_name_of, record)) if isinstance(record, dict) else []


@cache
def _name_of(key: str) -> str:
    name = snake_case(key).removeprefix("sampling.")
    return SYNONYMS.get(name, name)


@cache
def _mistyped(name: str) -> str | None:
    """`temprature` is a slip, and `temperature_c` is the user's own."""
    if name == "temp":
        return "temperature"
    options = [option for option in (*SAMPLING, "max_tokens") if not name.startswith(f"{option}_")]
    return next(map(_name_of, get_close_matches(name, options, cutoff=0.9)), None)
