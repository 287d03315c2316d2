"""The command line's input and output: a record per prompt. Users' text never goes near Hydra."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def read_records(arguments: Namespace) -> list[Record]:
    """From `--prompt`, from `--input`, or else all of standard input as one prompt."""
    if arguments.prompt:
        return [{"prompt": prompt} for prompt in arguments.prompt]
    if arguments.input is None:
        if sys.stdin.isatty():
            raise ValueError("Give the text with --prompt, with --input, or on standard input.")
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)  # type: ignore[union-attr]
        return [{"prompt": sys.stdin.read().removesuffix("\n")}]

    path: Path = arguments.input
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    keys = ("prompt", "messages") if arguments.command == "chat" else ("prompt",)
    records = [
        _parse(line, keys, f"{path}, line {number}") if is_json else {"prompt": line}
        for number, line in enumerate(lines, 1)
        if line.strip()
    ]
    if not records:
        raise ValueError(f"{path} holds no prompts.")
    return records


def _parse(line: str, keys: tuple[str, ...], where: str) -> Record:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{where} is not valid JSON: {error.msg} at column {error.colno}.") from None
    if isinstance(record, str):
        record = {"prompt": record}
    if not isinstance(record, dict) or not any(isinstance(record.get(key), str | list) and record[key] for key in keys):
        wanted = " or ".join(f'"{key}"' for key in keys)
        raise ValueError(f"{where} must be a JSON object with a non-empty {wanted}.")
    return record


@contextmanager
def record_writer(path: Path | None) -> Iterator[Callable[[Iterable[Record]], None]]:
    """Writes JSON lines to standard output or a new file. It opens first, so that a bad path costs no work."""
    try:
        destination = nullcontext(sys.stdout) if path is None else path.open("x", encoding="utf-8")
    except FileExistsError:
        raise ValueError(f"{path} already exists. Delete it, or choose another --output.") from None
    try:
        with destination as stream:
            yield lambda records: stream.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    finally:
        if path is not None and path.stat().st_size == 0:
            path.unlink()


def with_results(record: Record, results: Record) -> Record:
    """The input's fields followed by the results. An input field with a result's name moves to `input_<name>`."""
    kept = {}
    for name, value in record.items():
        new_name = name
        while new_name in results or (new_name != name and new_name in record):
            new_name = f"input_{new_name}"
        kept[new_name] = value
    return kept | results
