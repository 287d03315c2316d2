"""The `modelzoo` command. This module imports nothing heavy, so that `--help` and usage errors are quick."""

import gc
import os
import sys
import traceback
from collections.abc import Sequence
from pkgutil import resolve_name

from modelzoo.cli.arguments import parse_arguments

#: Errors of these kinds carry a message that was written for the user.
_EXPLAINED = (ValueError, TypeError, OSError, FloatingPointError, MemoryError)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    gc.set_threshold(100_000)  # Collecting as often as usual takes a seventh of the time to the first token.
    try:
        return resolve_name(f"{__name__}.{arguments.run}")(arguments) or 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        _end_output()
        return 141
    except Exception as error:
        if arguments.traceback:
            raise
        _end_output()
        print(f"modelzoo: error: {_message(error)}", file=sys.stderr)
        return 1


def _end_output() -> None:
    """Drop what cannot be written, or Python's last flush would complain of it again."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _message(error: Exception) -> str:
    named = f"{type(error).__name__}: {error}".removesuffix(": ")
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        file, package = frame.f_code.co_filename, frame.f_globals.get("__name__", "").partition(".")[0]
        is_installed = package in (*sys.stdlib_module_names, "modelzoo") or "-packages" in file
        if not is_installed and os.path.isfile(file):
            return f"{file}, line {line}: {named}"
    return str(error) if isinstance(error, _EXPLAINED) and str(error) else f"{named} (--traceback shows where)"
