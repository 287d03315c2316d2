"""Splitting a file into items, as JSON, a table or plain lines. Where its name does not say which, its content does."""

import json
import re
from typing import Any

from modelzoo.cli.inputs.fields import Item, is_prompt_field
from modelzoo.cli.inputs.tables import is_table, starts_as_table, table_items

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
#: Files that were joined keep their byte-order marks.
_GAP = re.compile(r"[\s\ufeff]*")
_RECORD_LINE = re.compile(r'[\s\ufeff\[]*\{.*"(prompt|messages)"\s*:', re.IGNORECASE)
_INDENTED_RECORDS = re.compile(r'\s*[\[{] *\n[\s{]*".*(prompt|messages)"\s*:', re.IGNORECASE | re.DOTALL)


def items_of(text: str, name: str, suffix: str) -> list[Item]:
    if suffix in _JSON_SUFFIXES or _is_json(text, suffix):
        return _json_items(text, name)
    if suffix in _TABLE_SUFFIXES or is_table(text, suffix):
        return table_items(text, name)
    return [Item(f"{name}, line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def evident_records(text: str, name: str) -> list[Item] | None:
    """The items of a text that could also be one prompt. None, unless it is plainly a file of them."""
    values = _values(text)
    if values and all(map(_is_record, values)):
        return _json_items(text, name)
    return table_items(text, name) if starts_as_table(text) else None


def _is_json(text: str, suffix: str) -> bool:
    """Prompts may have quotes and braces, and some may even be JSON. A file of records may have a broken one."""
    lines = [line for line in text.split("\n") if line.strip()]
    if not (values := _values(text)):
        records = sum(1 for line in lines if _RECORD_LINE.match(line))
        return 0 < records >= len(lines) / 2 or bool(_INDENTED_RECORDS.match(text))
    if lines[0].lstrip().startswith("[") and all(isinstance(value, str) for value in values):
        return len(lines) > 1 or suffix != ".txt"
    return any(map(_is_record, values)) or all(isinstance(value, dict) for value in values)


def _is_record(value: Any) -> bool:
    return isinstance(value, dict) and any(map(is_prompt_field, value))


def _values(text: str) -> list[Any]:
    try:
        return [item.value for item in _json_items(text, "")]
    except ValueError:
        return []


def _json_items(text: str, name: str) -> list[Item]:
    """Values that follow one another, on a line each or indented, or the items of one array."""
    decoder, items = json.JSONDecoder(object_pairs_hook=_without_repeats), []
    line, start, end = 1, 0, 0
    while (following := _GAP.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, following), following
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A record that was cut short is noticed only on the next line.
            first = line if text[start] == "{" else error.lineno
            where = f"{'' if first == error.lineno else f'line {error.lineno}, '}column {error.colno}"
            reason = f"{error.msg.removesuffix(' at')} at {where}"
            raise ValueError(f"{name}, line {first} is not valid JSON: {reason}.") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{name}, line {line} is not valid JSON: {error}.") from None
        items.append(Item(f"{name}, line {line}", value))
    if len(items) == 1 and isinstance(items[0].value, list):
        return [Item(f"{name}, item {number}", value) for number, value in enumerate(items[0].value, 1)]
    return items


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        for key, value in pairs:
            if value is not fields[key] and value != fields[key]:
                raise ValueError(f'"{key}" has two values')
    return fields
