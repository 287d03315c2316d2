"""The commands that take text: generate, chat and score."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from modelzoo.cli.calls import answer_lines, naming_places
from modelzoo.cli.inputs import Inputs, read_inputs
from modelzoo.cli.inputs.fields import Line
from modelzoo.cli.job import Job
from modelzoo.cli.launcher import Launch
from modelzoo.cli.outputs import Writer, result_writer, with_results

if TYPE_CHECKING:
    from modelzoo.runtime import Engine, Generation, Score


def generate(arguments: Namespace) -> None:
    job = Job(arguments)
    inputs = job.launch.read(lambda: read_inputs(arguments))
    _answer(arguments, job, inputs, [line.fields["prompt"] for line in inputs.lines])


def chat(arguments: Namespace) -> None:
    job = Job(arguments)
    if not (arguments.prompt or arguments.input or arguments.output) and job.launch.read(sys.stdin.isatty):
        job.settings["engine"].setdefault("keep_prefix_cache", True)
        return _converse(job.engine(), job.launch, _opening(arguments.system), job.settings["sampling"])
    inputs = job.launch.read(lambda: read_inputs(arguments))
    _answer(arguments, job, inputs, [_conversation(line, arguments.system) for line in inputs.lines])


def score(arguments: Namespace) -> None:
    job = Job(arguments)
    lines = job.launch.read(lambda: read_inputs(arguments)).lines
    continuations = [line.fields.get("continuation") for line in lines]
    if (has_continuations := any(text is not None for text in continuations)) and None in continuations:
        raise ValueError(f'{lines[continuations.index(None)].place} has no "continuation", though others do.')
    with _writer(arguments, job.launch) as write, naming_places(lines):

        def keep(index: int, result: Score) -> None:
            fields = {"total": result.total, "normalized": result.normalized, **asdict(result)}
            write(index, with_results(lines[index].record, fields))

        endings: Any = continuations if has_continuations else None
        job.engine().score([line.fields["prompt"] for line in lines], endings, on_result=keep)


def _opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def _conversation(line: Line, system: str | None) -> list[Any]:
    turns = line.fields.get("messages") or line.fields["prompt"]
    messages = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
    return [*_opening(line.fields.get("system", system)), *messages]


def _answer(arguments: Namespace, job: Job, inputs: Inputs, prompts: list[Any]) -> None:
    """One answer streams as plain text. Several, or any from or to a file, are JSON lines."""
    settings = job.settings["sampling"]
    if len(prompts) == settings["n"] == 1 and not inputs.is_file and arguments.output is None:
        with naming_places(inputs.lines):
            _print_stream(job.engine().stream(prompts[0], **settings))
        return
    with _writer(arguments, job.launch) as write:

        def keep(index: int, line: Line, result: Generation) -> None:
            write(index, with_results(line.record, asdict(result)))

        answer_lines(job.engine(), arguments.command, inputs.lines, prompts, settings, keep)


@contextmanager
def _writer(arguments: Namespace, launch: Launch) -> Iterator[Writer]:
    with ExitStack() as stack:
        yield launch.on_first(lambda: stack.enter_context(result_writer(arguments.output))) or (lambda *_: None)


def _converse(engine: Engine, launch: Launch, messages: list[dict[str, str]], options: dict[str, Any]) -> None:
    if options["n"] != 1:
        raise ValueError("An interactive chat has one answer at a time: sampling.n needs --prompt or --input.")
    notes = sys.stderr if launch.is_first else sys.stdout  # The other ranks' goes nowhere.
    print("Ctrl-D ends the chat.", file=notes)
    while True:
        try:
            line = launch.read(lambda: input("> "))
        except EOFError:
            return print()
        if line.strip():
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": _print_stream(engine.stream(asked, **options))}]
            except ValueError as error:  # Such as a message past the context length; the conversation stays.
                print(f"modelzoo: error: {error}", file=notes)


def _print_stream(chunks: Iterable[str]) -> str:
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    text = ""
    for chunk in chunks:
        print(chunk, end="", flush=True)
        text += chunk
    print()
    return text
