"""The command line's input: a record per prompt. Users' text never goes near Hydra."""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

Record = dict[str, Any]

_TEXT_OR_IDS = ((str, list), "text or a list of token ids")
#: The fields that each command reads. A line needs one that is not "continuation".
_FIELDS: dict[str, dict[str, tuple[tuple[type, ...], str]]] = {
    "generate": {"prompt": _TEXT_OR_IDS},
    "score": {"prompt": _TEXT_OR_IDS, "continuation": _TEXT_OR_IDS},
    "chat": {"prompt": ((str,), "text"), "messages": ((list,), "a list of messages")},
}


class Inputs(NamedTuple):
    records: list[Record]
    #: With a record's number, this says where it came from.
    label: str
    numbers: Sequence[int]

    def place(self, index: int) -> str:
        return self.label if not self.numbers else f"{self.label} {self.numbers[index]}"


def read_inputs(arguments: Namespace) -> Inputs:
    """From `--prompt`, from `--input`, or else all of standard input as one prompt."""
    if prompts := arguments.prompt:
        return Inputs([{"prompt": prompt} for prompt in prompts], "--prompt", range(1, len(prompts) + 1))
    if arguments.input is None:
        if sys.stdin.isatty():
            raise ValueError("Give the text with --prompt, with --input, or on standard input.")
        text = _decoded(sys.stdin.buffer.read(), "Standard input")
        return Inputs([{"prompt": text.removesuffix("\n")}], "Standard input", ())

    path: Path = arguments.input
    label, items = _numbered_items(path)
    if not items:
        raise ValueError(f"{path} holds no prompts.")
    records = [_record(item, arguments.command, f"{label} {number}") for number, item in items.items()]
    return Inputs(records, label, list(items))


def read_text(path: Path) -> str:
    try:
        return _decoded(path.expanduser().read_bytes(), str(path))
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}.") from None


def _decoded(content: bytes, name: str) -> str:
    lines = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    try:
        return lines.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{name}, line {number} is not UTF-8 text. Save it as UTF-8.") from None


def _numbered_items(path: Path) -> tuple[str, dict[int, Any]]:
    """A file's lines, or the items of its one JSON array, and what to call them in a message."""
    text, suffix = read_text(path), path.suffix.lower()
    if suffix == ".json" and text.lstrip().startswith("["):
        return f"{path}, item", dict(enumerate(_parsed(text, path, 1), 1))
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if suffix in (".jsonl", ".ndjson", ".json"):
        advice = " Each record must be on one line."
        lines = {number: _parsed(line, path, number, advice) for number, line in lines.items()}
    return f"{path}, line", lines


def _parsed(text: str, path: Path, first_line: int, advice: str = "") -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line, reason = first_line + error.lineno - 1, f"{error.msg} at column {error.colno}"
    except (ValueError, RecursionError) as error:
        line, reason = first_line, str(error)
    raise ValueError(f"{path}, line {line} is not valid JSON: {reason}.{advice}")


def _record(record: Any, command: str, place: str) -> Record:
    if isinstance(record, str):
        record = {"prompt": record}
    fields = _FIELDS[command]
    needed = [name for name in fields if name != "continuation"]
    if not isinstance(record, dict) or not any(map(record.get, needed)):
        raise ValueError(f"{place} must be a JSON object with a non-empty {' or '.join(map(json.dumps, needed))}.")
    for name, (kinds, description) in fields.items():
        if record.get(name) is not None and not isinstance(record[name], kinds):
            raise ValueError(f'{place}: "{name}" must be {description}, not {json.dumps(record[name]):.40}.')
    return record
