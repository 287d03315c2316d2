"""Running lines that have options of their own. The engine takes one set a call, so like lines share a call."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from modelzoo.cli.inputs.fields import SAMPLING, TEMPLATE_ARGUMENTS, Line

if TYPE_CHECKING:
    from modelzoo.runtime import Engine, Generation

_PER_PROMPT = ("max_new_tokens", "seed")
#: transformers acts on these itself. The other template arguments do nothing unless the template reads them.
_NOT_FOR_THE_TEMPLATE = ("add_generation_prompt", "continue_final_message", "chat_template")


@dataclass
class _Call:
    #: With a list for each of `_PER_PROMPT` that is set.
    options: dict[str, Any]
    lines: list[Line] = field(default_factory=list)
    prompts: list[Any] = field(default_factory=list)
    #: Where each line's first result goes in the whole output.
    starts: list[int] = field(default_factory=list)


class _Accepted(Exception):
    pass


def answer_lines(
    engine: Engine,
    command: str,
    lines: list[Line],
    prompts: list[Any],
    settings: dict[str, Any],
    keep: Callable[[int, Line, Generation], None],
) -> None:
    """`keep` gets each result as it finishes, after its index in the whole output and its line."""
    run, options = getattr(engine, command), [_options(line, settings, engine) for line in lines]
    calls = _calls(lines, prompts, options)
    if any(own != settings for own in options):
        common: dict[str, Any] = settings | {"n": 1}
        engine.stream([0], **common)  # Only checks them: a mistake here is no line's fault.
        for call in calls:
            _check(engine, run, call)
    for call in calls:

        def on_result(index: int, result: Generation, call: _Call = call) -> None:
            place, sample = divmod(index, call.options["n"])
            keep(call.starts[place] + sample, call.lines[place], result)

        with naming_places(call.lines):
            run(call.prompts, on_result=on_result, **call.options)


@contextmanager
def naming_places(lines: Sequence[Line]) -> Iterator[None]:
    """The engine counts prompts from 0, and people look for a line."""
    from modelzoo.runtime import PromptError

    try:
        yield
    except PromptError as error:
        raise ValueError(f"{lines[error.index].place}: the {error.subject.lower()} {error.problem}") from error


def _options(line: Line, settings: dict[str, Any], engine: Engine) -> dict[str, Any]:
    own = line.fields
    options = settings | {name: own[name] for name in SAMPLING if name in own}
    if own.get("do_sample") is False:  # As in transformers, this outranks a temperature.
        options["temperature"] = 0.0
    elif own.get("do_sample") and "temperature" not in own and not options.get("temperature"):
        options["temperature"] = (engine.model.generation_config or {}).get("temperature") or 1.0
    named = {name: own[name] for name in TEMPLATE_ARGUMENTS if own.get(name, []) != []}
    if arguments := own.get("template_arguments", {}) | named:
        options["template_arguments"] = arguments
    return options


def _calls(lines: list[Line], prompts: list[Any], options: list[dict[str, Any]]) -> list[_Call]:
    calls: dict[str, _Call] = {}
    starts = accumulate((own["n"] for own in options), initial=0)
    for line, prompt, own, start in zip(lines, prompts, options, starts, strict=False):
        # A list of seeds may have gaps, and a list of limits may not.
        listed = [name for name in _PER_PROMPT if name in own or name == "seed"]
        shared: dict[str, Any] = dict(sorted((own | {name: [] for name in listed}).items()))
        call = calls.setdefault(json.dumps(shared), _Call(shared))
        for name in listed:
            call.options[name].append(own.get(name))
        call.lines.append(line)
        call.prompts.append(prompt)
        call.starts.append(start)
    return list(calls.values())


def _check(engine: Engine, run: Callable[..., object], call: _Call) -> None:
    """Raise what the call would, and run no prompt.

    The engine checks a whole call and then hands over the results that need no step. So one more prompt, which asks
    for no tokens, gives us the moment to leave.
    """
    from modelzoo.runtime import PromptError

    def leave(*_: object) -> None:
        raise _Accepted

    limits = call.options.get("max_new_tokens", [1] * len(call.lines))
    options: dict[str, Any] = call.options | {"n": 1, "max_new_tokens": [*limits, 0], "seed": 0}
    with naming_places(call.lines):
        try:
            with suppress(_Accepted):
                run([*call.prompts, call.prompts[0]], on_result=leave, **options)
            _check_template(engine.tokenizer, options.get("template_arguments", {}))
        except PromptError:
            raise
        except (ValueError, TypeError) as error:
            raise ValueError(f"{call.lines[0].place}: {error}") from error


def _check_template(tokenizer: Any, arguments: dict[str, Any]) -> None:
    for name in arguments:
        template = tokenizer.get_chat_template(arguments.get("chat_template"), arguments.get("tools"))
        if name not in _NOT_FOR_THE_TEMPLATE and not re.search(rf"""(?<![\w.'"]){re.escape(name)}\b""", template):
            raise ValueError(f'this model\'s chat template takes no "{name}". Remove it, or use a model that does.')
