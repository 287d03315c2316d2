"""The commands that take text: generate, chat and score."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from modelzoo.cli.inputs import Inputs, read_inputs
from modelzoo.cli.job import Job
from modelzoo.cli.launcher import Launch
from modelzoo.cli.outputs import Writer, result_writer, with_results

if TYPE_CHECKING:
    from modelzoo.runtime import Engine, Generation, Score


def generate(arguments: Namespace) -> None:
    job = Job(arguments)
    inputs = job.launch.read(lambda: read_inputs(arguments))
    _answer(arguments, job, inputs, [record["prompt"] for record in inputs.records])


def chat(arguments: Namespace) -> None:
    job = Job(arguments)
    system = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    if not (arguments.prompt or arguments.input or arguments.output) and job.launch.read(sys.stdin.isatty):
        job.settings["engine"].setdefault("keep_prefix_cache", True)
        return _converse(job.engine(), job.launch, system, job.settings["sampling"])
    inputs = job.launch.read(lambda: read_inputs(arguments))
    turns = [record.get("messages") or [{"role": "user", "content": record["prompt"]}] for record in inputs.records]
    _answer(arguments, job, inputs, [[*system, *messages] for messages in turns])


def score(arguments: Namespace) -> None:
    job = Job(arguments)
    inputs = job.launch.read(lambda: read_inputs(arguments))
    records = inputs.records
    continuations = [record.get("continuation") for record in records]
    if (has_continuations := any(text is not None for text in continuations)) and None in continuations:
        raise ValueError(f'{inputs.place(continuations.index(None))} has no "continuation", though others do.')
    with _writer(arguments, job.launch) as write, _naming_places(inputs):

        def keep(index: int, result: Score) -> None:
            fields = {"total": result.total, "normalized": result.normalized, **asdict(result)}
            write(index, with_results(records[index], fields))

        endings: Any = continuations if has_continuations else None
        job.engine().score([record["prompt"] for record in records], endings, on_result=keep)


def _answer(arguments: Namespace, job: Job, inputs: Inputs, prompts: list[Any]) -> None:
    """One answer streams as plain text. Several, or any from or to a file, are JSON lines."""
    options = job.settings["sampling"]
    n = options.pop("n")
    if len(prompts) == n == 1 and arguments.input is None and arguments.output is None:
        with _naming_places(inputs):
            _print_stream(job.engine().stream(prompts[0], **options))
        return
    with _writer(arguments, job.launch) as write, _naming_places(inputs):

        def keep(index: int, result: Generation) -> None:
            write(index, with_results(inputs.records[index // n], asdict(result)))

        getattr(job.engine(), arguments.command)(prompts, n=n, on_result=keep, **options)


@contextmanager
def _writer(arguments: Namespace, launch: Launch) -> Iterator[Writer]:
    with ExitStack() as stack:
        yield launch.on_first(lambda: stack.enter_context(result_writer(arguments.output))) or (lambda *_: None)


@contextmanager
def _naming_places(inputs: Inputs) -> Iterator[None]:
    """The engine counts prompts from 0, and people look for a line."""
    from modelzoo.runtime import PromptError

    try:
        yield
    except PromptError as error:
        raise ValueError(f"{inputs.place(error.index)}: the {error.subject.lower()} {error.problem}") from error


def _converse(engine: Engine, launch: Launch, messages: list[dict[str, str]], options: dict[str, Any]) -> None:
    if options.pop("n") != 1:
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
