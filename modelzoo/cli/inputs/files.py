"""Reading a user's file as text."""

import sys
from pathlib import Path

import webencodings

STANDARD_INPUT = "Standard input"


def read_text(path: Path | None) -> str:
    """None is standard input. Every line break becomes a line feed."""
    name = path or STANDARD_INPUT
    try:
        content = sys.stdin.buffer.read() if path is None else path.expanduser().read_bytes()
        text, _ = webencodings.decode(content, "utf-8", errors="strict")
    except OSError as error:
        raise ValueError(f"{name} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise _not_text(name, error.object[: error.start].decode(error.encoding), "is not UTF-8 text") from None
    if "\0" in text:  # Binary files and other encodings can be valid UTF-8.
        raise _not_text(name, text.partition("\0")[0], "has a NUL, so it is not UTF-8 text")
    return _with_line_feeds(text)


def _with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _not_text(name: object, before: str, problem: str) -> ValueError:
    number = _with_line_feeds(before).count("\n") + 1
    return ValueError(f"{name}, line {number} {problem}. Save it as UTF-8, and a spreadsheet as CSV UTF-8.")
