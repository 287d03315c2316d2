"""The subcommands' options."""

import re
import sys
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import modelzoo

_SETTINGS_HELP = """settings are Hydra overrides, such as:
  model.source=HuggingFaceTB/SmolLM2-135M-Instruct   a Hub id or a folder
  model=smollm2-135m                                 a preset
  model.dtype=float32 model.device=cpu model.adapter=my-lora model.parts.norm=my_layers.MyNorm
  sampling.temperature=0.7 sampling.top_p=0.9 sampling.max_new_tokens=64 sampling.seed=0
  engine.kv_cache_tokens=8192 engine.batch_invariant=true

under torchrun, the model is split between all the processes"""
_EVAL_HELP = "Settings name the model. All else goes to `lm-eval run`, such as --tasks, --limit and --output_path."
_SETTING = re.compile(r"[+~]*(model|sampling|engine)(\.[^=]+)?=")
_WORKLOADS = ("decode", "prefill", "offline", "scoring")


def parse_arguments(argv: Sequence[str] | None) -> Namespace:
    """`run` names the command's function, and `words` holds its settings. For `eval`, `rest` is the harness's."""
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if arguments.command == "eval":
        arguments.words = list(filter(_SETTING.match, rest))
        arguments.rest = [item for item in rest if not _SETTING.match(item)]
    elif unknown := [item for item in rest if item.startswith("-")]:
        advice = "" if arguments.command == "check" else _advice(unknown, list(sys.argv[1:] if argv is None else argv))
        parser.error(f"unrecognized arguments: {' '.join(unknown)}.{advice}")
    else:
        arguments.words += rest
    return arguments


def _advice(options: list[str], words: list[str]) -> str:
    from modelzoo.cli.spelling import setting_advice

    following = dict(pairwise(words))
    pairs = [option.split("=", 1) if "=" in option else (option, following.get(option, "")) for option in options]
    return "".join(setting_advice(name, "" if re.match(r"--|\S+=", value) else value) for name, value in pairs)


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        "modelzoo",
        description="Run a language model.",
        epilog=_SETTINGS_HELP,
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"modelzoo {modelzoo.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, run: str, summary: str, details: str = "") -> ArgumentParser:
        own = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.\n{details}",
            epilog=None if name == "check" else _SETTINGS_HELP,
            formatter_class=RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        own.set_defaults(run=run)
        own.add_argument("--traceback", action="store_true", help="show where an error came from")
        if name != "check":
            _add_settings(own, has_words=name != "eval")
        return own

    generate = _add_text(command("generate", "text:generate", "continue text"))
    chat = _add_text(command("chat", "text:chat", "talk to an instruction-tuned model"))
    for writer in (generate, chat):
        writer.add_argument("--stop", action="append", help="stop at this text; may be repeated")
    chat.add_argument("--system", help="the system message")
    _add_text(command("score", "text:score", "give the log-probability of texts, or of continuations"))
    command("eval", "tools:evaluate", "run tasks of lm-evaluation-harness", _EVAL_HELP)
    command("explain", "tools:explain", "show which implementation each layer runs")

    compare = command("compare", "tools:compare", "find the first layer where a model parts from transformers")
    compare.add_argument("--prompt", help="by default, random tokens")

    bench = command("bench", "tools:bench", "time a model beside the floor that this device sets")
    bench.add_argument("--workload", action="append", choices=_WORKLOADS, help="by default, all but scoring")
    bench.add_argument("--prompts", type=int, metavar="N", help="how many prompts each workload has")
    bench.add_argument("--prompt-tokens", type=int, metavar="N", help="the length of each")
    bench.add_argument("--new-tokens", type=int, metavar="N", help="for decode and offline")

    check = command("check", "tools:check", "test every layer and family on this device against the reference")
    check.add_argument("words", nargs="*", metavar="NAME", help="only the checks whose names contain one of these")
    check.add_argument("--device", help="by default, the best one present")
    check.add_argument("--dtype", action="append", choices=("bfloat16", "float16", "float32"), help="by default, all")
    return parser


def _add_settings(command: ArgumentParser, has_words: bool) -> None:
    if has_words:
        command.add_argument("words", nargs="*", metavar="SETTING=VALUE")
    command.add_argument("--config", type=Path, metavar="FILE", help="settings in YAML; those given here win")
    summary = "a module that registers a family"
    command.add_argument("--import", dest="imports", action="append", default=[], metavar="MODULE", help=summary)


def _add_text(command: ArgumentParser) -> ArgumentParser:
    text = command.add_mutually_exclusive_group()
    text.add_argument("--prompt", action="append", help="may be repeated; by default, standard input")
    text.add_argument("--input", type=Path, help="a prompt per line, JSON lines, or a table; - is standard input")
    command.add_argument("--output", type=Path, help="write JSON lines to this new file, as they finish")
    return command
