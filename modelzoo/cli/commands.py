"""The subcommands."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from importlib import import_module
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import modelzoo
from modelzoo.cli.launcher import Launch
from modelzoo.cli.records import Record, read_records, record_writer, with_results
from modelzoo.cli.settings import compose_settings

if TYPE_CHECKING:
    from modelzoo.models import CausalLM
    from modelzoo.runtime import Engine

Settings = dict[str, dict[str, Any]]


def generate(arguments: Namespace, overrides: Sequence[str]) -> None:
    settings, launch = _start(arguments, overrides)
    records = launch.read(lambda: read_records(arguments))
    _answer(arguments, settings, launch, records, [record["prompt"] for record in records])


def chat(arguments: Namespace, overrides: Sequence[str]) -> None:
    settings, launch = _start(arguments, overrides)
    system = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    if not (arguments.prompt or arguments.input or arguments.output) and launch.read(sys.stdin.isatty):
        settings["engine"].setdefault("keep_prefix_cache", True)
        return _converse(_engine(settings), launch, system, settings["sampling"])
    records = launch.read(lambda: read_records(arguments))
    turns = [record.get("messages") or [{"role": "user", "content": record["prompt"]}] for record in records]
    _answer(arguments, settings, launch, records, [[*system, *messages] for messages in turns])


def score(arguments: Namespace, overrides: Sequence[str]) -> None:
    settings, launch = _start(arguments, overrides)
    records = launch.read(lambda: read_records(arguments))
    continuations = [record["continuation"] for record in records if "continuation" in record]
    if continuations and len(continuations) != len(records):
        raise ValueError(f'Only {len(continuations)} of {len(records)} lines have a "continuation": give all or none.')
    with _writer(arguments, launch) as write:
        scores = _engine(settings).score([record["prompt"] for record in records], continuations or None)
        write(
            with_results(record, {"total": result.total, "normalized": result.normalized, **asdict(result)})
            for record, result in zip(records, scores, strict=True)
        )


def explain(arguments: Namespace, overrides: Sequence[str]) -> None:
    print(modelzoo.explain(_model(_start(arguments, overrides)[0])))


def check(arguments: Namespace, words: Sequence[str]) -> int:
    import torch

    from modelzoo.conformance import DTYPES, names_matching
    from modelzoo.conformance.report import print_report
    from modelzoo.platforms import resolve_device

    if settings := [word for word in words if "=" in word]:
        raise ValueError(
            f"check loads no model, so it takes no setting such as '{settings[0]}'. Use --device or --dtype."
        )
    if (device := resolve_device(arguments.device)).type == "meta":
        raise ValueError("The meta device holds no values to check.")
    dtypes = [getattr(torch, name) for name in dict.fromkeys(arguments.dtype or ())] or DTYPES
    return int(not print_report(names_matching(words), device, dtypes, arguments.traceback))


def _start(arguments: Namespace, overrides: Sequence[str]) -> tuple[Settings, Launch]:
    settings = compose_settings(overrides)
    if arguments.imports or settings["model"]["parts"]:
        sys.path.append(os.getcwd())  # Last, so that the folder cannot shadow an installed package.
    for name in arguments.imports:
        try:
            import_module(name)
        except ModuleNotFoundError as error:
            raise ValueError(f"--import {name} failed: {error}.") from error
    if getattr(arguments, "stop", None):
        settings["sampling"]["stop"] = arguments.stop
    return settings, Launch(settings["model"])


@contextmanager
def _writer(arguments: Namespace, launch: Launch) -> Iterator[Callable[[Iterable[Record]], None]]:
    with ExitStack() as stack:
        yield launch.on_first(lambda: stack.enter_context(record_writer(arguments.output))) or (lambda records: None)


def _model(settings: Settings) -> CausalLM:
    arguments = dict(settings["model"])
    return resolve_name(arguments.pop("_target_"))(**arguments)


def _engine(settings: Settings) -> Engine:
    from modelzoo.checkpoint.tokenizer import byte_tokenizer

    tokenizer = None if "source" in settings["model"] else byte_tokenizer()
    return modelzoo.Engine(_model(settings), tokenizer=tokenizer, **settings["engine"])


def _answer(
    arguments: Namespace, settings: Settings, launch: Launch, records: list[Record], prompts: list[Any]
) -> None:
    """One answer streams as plain text. Several, or any from or to a file, are JSON lines."""
    options = settings["sampling"]
    n = options.pop("n")
    if len(records) == n == 1 and arguments.input is None and arguments.output is None:
        _print_stream(_engine(settings).stream(prompts[0], **options))
        return
    with _writer(arguments, launch) as write:
        engine = _engine(settings)
        results = (engine.chat if arguments.command == "chat" else engine.generate)(prompts, n=n, **options)
        write(with_results(records[index // n], asdict(result)) for index, result in enumerate(results))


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
    text = ""
    for chunk in chunks:
        print(chunk, end="", flush=True)
        text += chunk
    print()
    return text
