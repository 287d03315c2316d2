"""The command line's input: a line per prompt. Users' text never goes near Hydra."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

from modelzoo.cli.inputs.fields import Line, line_of
from modelzoo.cli.inputs.files import STANDARD_INPUT, read_text
from modelzoo.cli.inputs.formats import evident_records, items_of


class Inputs(NamedTuple):
    lines: list[Line]
    #: Whether they are a file's, even if it was piped in.
    is_file: bool


def read_inputs(arguments: Namespace) -> Inputs:
    """From `--prompt`, from `--input`, or else from standard input, which is one prompt unless it holds records."""
    if prompts := arguments.prompt:
        return Inputs([Line.plain(f"--prompt {number}", text) for number, text in enumerate(prompts, 1)], False)
    path: Path | None = arguments.input
    if path is None and sys.stdin.isatty():
        raise ValueError("Give the text with --prompt, with --input, or on standard input.")
    if path is None or str(path) == "-":
        name, suffix, text = STANDARD_INPUT, "", read_text(None)
    else:
        name, suffix, text = str(path), path.suffix.lower(), read_text(path)
    items = evident_records(text, name) if path is None else items_of(text, name, suffix)
    if items is None:
        return Inputs([Line.plain(name, text.removesuffix("\n"))], False)
    if not items:
        raise ValueError(f"{name} holds no prompts.")
    return Inputs([line_of(item, arguments.command) for item in items], True)
