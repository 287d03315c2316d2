"""The `modelzoo` command. This module imports nothing heavy, so that `--help` and usage errors are quick."""

import argparse
import gc
import os
import sys
from collections.abc import Sequence
from pathlib import Path

_COMMANDS = {
    "generate": "continue text",
    "chat": "talk to an instruction-tuned model",
    "score": "give the log-probability of texts, or of continuations",
    "explain": "show which implementation each layer runs",
}
_SETTINGS_HELP = """settings are Hydra overrides, such as:
  model.source=HuggingFaceTB/SmolLM2-135M-Instruct   a Hub id or a folder
  model=smollm2-135m                                 a preset
  model.dtype=float32 model.device=cpu model.parts.norm=my_layers.MyNorm
  sampling.temperature=0.7 sampling.top_p=0.9 sampling.max_new_tokens=64 sampling.seed=0
  engine.kv_cache_tokens=8192 engine.batch_invariant=true

under torchrun, the model is split between all the processes"""


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if unknown := [item for item in rest if item.startswith("-")]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    gc.set_threshold(100_000)  # Collecting as often as usual takes a seventh of the time to the first token.
    try:
        from modelzoo.cli import commands

        return getattr(commands, arguments.command)(arguments, arguments.words + rest) or 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has had enough; keep Python's last flush quiet too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, TypeError, OSError, FloatingPointError, MemoryError) as error:
        if arguments.traceback:
            raise
        print(f"modelzoo: error: {error}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    layout = {"epilog": _SETTINGS_HELP, "formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = argparse.ArgumentParser("modelzoo", description="Run a language model.", **layout)  # type: ignore[arg-type]
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.", **layout)  # type: ignore[arg-type]
        command.add_argument("words", nargs="*", metavar="SETTING=VALUE")
        if name != "explain":
            text = command.add_mutually_exclusive_group()
            text.add_argument("--prompt", action="append", help="may be repeated; by default, standard input")
            text.add_argument("--input", type=Path, help="a prompt per line: plain text, or JSON if it ends in .jsonl")
            command.add_argument("--output", type=Path, help="write JSON lines to this new file")
        if name in ("generate", "chat"):
            command.add_argument("--stop", action="append", help="stop at this text; may be repeated")
        if name == "chat":
            command.add_argument("--system", help="the system message")
        command.add_argument(
            "--import",
            dest="imports",
            action="append",
            default=[],
            metavar="MODULE",
            help="a module that registers a family",
        )
        command.add_argument("--traceback", action="store_true", help="show where an error came from")

    summary = "test every layer and family on this machine's device against the reference"
    check = commands.add_parser("check", help=summary, description=f"{summary.capitalize()}.")
    check.add_argument("words", nargs="*", metavar="NAME", help="only the checks whose names contain one of these")
    check.add_argument("--device", help="by default, the best one present")
    check.add_argument("--dtype", action="append", choices=("bfloat16", "float16", "float32"), help="by default, all")
    check.add_argument("--traceback", action="store_true", help="show where an error came from")
    return parser
