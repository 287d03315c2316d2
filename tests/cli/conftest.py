import io
import json
import sys
from pathlib import Path

import pytest
import transformers

from modelzoo import Engine
from modelzoo.cli import main
from tests.support import SMOLLM2, save_tiny_llama


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    """A small random model with SmolLM2's tokenizer, whose chat template here takes tools."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    tokenizer.chat_template += "{% if tools %}{{ tools[0].name }}{% endif %}{% if enable_thinking %}Hm{% endif %}"
    folder = save_tiny_llama(tmp_path_factory.mktemp("cli"), vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="package")
def engine(checkpoint):
    return Engine.from_pretrained(checkpoint)


@pytest.fixture
def command_line(capsys, monkeypatch, tmp_path):
    """Runs a command in an empty folder, and returns its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments, stdin=b"", terminal=False):
        stream = io.TextIOWrapper(io.BytesIO(stdin))
        stream.isatty = lambda: terminal
        monkeypatch.setattr(sys, "stdin", stream)
        capsys.readouterr()
        try:
            code = main(arguments)
        except SystemExit as stopped:
            code = stopped.code
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def run(command_line, checkpoint):
    """The same, with the checkpoint."""
    settings = f"model.source={checkpoint}", "sampling.max_new_tokens=4"
    return lambda command, *arguments, **options: command_line(command, *settings, *arguments, **options)


def lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
