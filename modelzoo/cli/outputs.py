"""The command line's results, as JSON lines. A job that stops early keeps those that had finished."""

import json
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from modelzoo.cli.inputs.fields import Record

#: Takes a result's index in the whole output, and its record.
Writer = Callable[[int, Record], None]


@contextmanager
def result_writer(path: Path | None) -> Iterator[Writer]:
    """For standard output or a new file. Either ends up in the order of the input."""
    writer = _printing() if path is None or str(path) == "-" else _saving(path.expanduser())
    with _unwinding_when_stopped(), writer as write:
        yield write


def with_results(record: Record, results: Record) -> Record:
    """The input's fields followed by the results. An input field with a result's name moves to `input_<name>`."""
    kept = {}
    for name, value in record.items():
        new_name = name
        while new_name in results or (new_name != name and new_name in record):
            new_name = f"input_{new_name}"
        kept[new_name] = value
    return kept | results


@contextmanager
def _unwinding_when_stopped() -> Iterator[None]:
    """Schedulers, `timeout` and a closed terminal stop a job with signals that would skip its `finally` blocks."""
    with ExitStack() as stack:
        for number in (stop for stop in signal.Signals if stop.name in ("SIGTERM", "SIGHUP")):
            if signal.getsignal(number) == signal.SIG_DFL:  # Not under `nohup`.
                signal.signal(number, lambda received, _: sys.exit(128 + received))
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


@contextmanager
def _printing() -> Iterator[Writer]:
    """A result waits for those before it, or for the end."""
    waiting: dict[int, bytes] = {}
    printed = 0

    def write(index: int, record: Record) -> None:
        nonlocal printed
        waiting[index] = _line(record)
        while printed in waiting:
            print_line(waiting.pop(printed))
            printed += 1

    def print_line(line: bytes) -> None:
        with _explaining("Standard output cannot be written"):
            _write_all(sys.stdout.buffer, line)

    try:
        yield write
    finally:
        for index in sorted(waiting):
            print_line(waiting[index])


@contextmanager
def _saving(path: Path) -> Iterator[Writer]:
    """A result is in the file at once, in case the process is killed. It opens first, so a bad path costs no work."""
    if os.path.lexists(path):
        raise ValueError(f"{path} already exists. Delete it, or choose another --output.")
    with _explaining(f"{path} cannot be written"):
        file = path.open("xb", buffering=0)
    lines: dict[int, bytes] = {}

    def write(index: int, record: Record) -> None:
        lines[index] = _line(record)
        with _explaining(f"{path} cannot be written", " The results before this one are kept."):
            _write_all(file, lines[index])

    try:
        yield write
    finally:
        with _explaining(f"{path} cannot be written"), file:
            if file.tell() < sum(map(len, lines.values())):  # A full disk or a signal tore the last line.
                lines.popitem()
                file.truncate(sum(map(len, lines.values())))
        if not lines:
            path.unlink(missing_ok=True)
        elif list(lines) != (order := sorted(lines)):
            kept = f" It holds {len(lines)} whole results, in the order in which they finished."
            with _explaining(f"{path} cannot be sorted", kept):
                _replace(path, [lines[index] for index in order])


@contextmanager
def _explaining(failure: str, consequence: str = "") -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ValueError(f"{failure}: {error.strerror}.{consequence}") from error


def _write_all(file: IO[bytes], content: bytes) -> None:
    while content:  # With no buffer, a write to a disk that is nearly full takes what fits, and raises nothing.
        content = content[file.write(content) :]
    file.flush()


def _replace(path: Path, lines: list[bytes]) -> None:
    with tempfile.TemporaryDirectory(prefix=".sorting-", dir=path.parent) as folder:
        with (staged := Path(folder, path.name)).open("wb") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        shutil.copymode(path, staged)
        staged.replace(path)


def _line(record: Record) -> bytes:
    # Half a surrogate pair in the user's own field goes back as the escape that it came as.
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
