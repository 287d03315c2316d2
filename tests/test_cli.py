import io
import json
import subprocess
import sys

import pytest
import transformers

from modelzoo import Engine
from modelzoo.cli import main
from modelzoo.runtime.block_pool import BlockGroup
from tests.support import SMOLLM2, TINY, save_tiny_llama

AWKWARD = 'a=${oc.env:HOME} "quoted", [x] \\ é\u2028世界'


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A small random model with SmolLM2's tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    folder = save_tiny_llama(tmp_path_factory.mktemp("cli"), vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def engine(checkpoint):
    return Engine.from_pretrained(checkpoint)


@pytest.fixture
def run(checkpoint, capsys, monkeypatch, tmp_path):
    """Runs a command in an empty folder, and returns its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(command, *arguments, stdin=b"", terminal=False):
        stream = io.TextIOWrapper(io.BytesIO(stdin))
        stream.isatty = lambda: terminal
        monkeypatch.setattr(sys, "stdin", stream)
        capsys.readouterr()
        return main(
            [command, f"model.source={checkpoint}", "sampling.max_new_tokens=4", *arguments]
        ), *capsys.readouterr()

    return run


pytestmark = pytest.mark.download


def lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


def test_text_arrives_untouched_by_any_route(run, engine, tmp_path):
    expected = engine.generate(AWKWARD, max_new_tokens=4)[0]
    assert run("generate", "--prompt", AWKWARD, "sampling=greedy") == (0, expected.text + "\n", "")
    assert run("generate", stdin=AWKWARD.encode("utf-8-sig") + b"\r\n")[1] == expected.text + "\n"
    for name, line in (("in.txt", AWKWARD), ("in.jsonl", json.dumps({"prompt": AWKWARD}, ensure_ascii=False))):
        (tmp_path / name).write_text(f"{line}\n\n{line}", encoding="utf-8-sig", newline="\r\n")
        records = lines(run("generate", "--input", name)[1])
        assert [(record["prompt"], record["token_ids"]) for record in records] == [(AWKWARD, expected.token_ids)] * 2


def test_output_repeats_the_input_for_each_sample(run, engine, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"id": 7, "prompt": "a", "text": "mine"}\n{"prompt": [1, 2]}\n')
    settings = "sampling.n=2", "sampling.temperature=1", "sampling.seed=3"
    assert run("generate", *settings, "--input", "in.jsonl", "--output", "out.jsonl")[:2] == (0, "")
    records = lines((tmp_path / "out.jsonl").read_text())
    expected = engine.generate(["a", [1, 2]], n=2, temperature=1, seed=3, max_new_tokens=4)
    assert [record["text"] for record in records] == [result.text for result in expected]
    assert [record["prompt"] for record in records] == ["a", "a", [1, 2], [1, 2]]
    assert (records[1]["id"], records[1]["input_text"]) == (7, "mine")


def test_score(run, engine, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "One two", "continuation": " three"}')
    assert lines(run("score", "--input", "in.jsonl")[1])[0]["total"] == engine.score("One two", " three")[0].total
    assert lines(run("score", "--prompt", "One two")[1])[0]["logprobs"] == engine.score("One two")[0].logprobs


def test_chat_remembers_the_conversation(run, engine):
    messages, answers = [{"role": "system", "content": "Be brief."}], []
    for line in ("one", "two"):
        messages.append({"role": "user", "content": line})
        answers.append(engine.chat(messages, max_new_tokens=4)[0].text)
        messages.append({"role": "assistant", "content": answers[-1]})
    assert run("chat", "--system", "Be brief.", stdin=b"one\ntwo\n", terminal=True)[1] == "> {}\n> {}\n> \n".format(
        *answers
    )
    assert run("chat", "--system", "Be brief.", "--prompt", "one")[1] == answers[0] + "\n"


@pytest.mark.parametrize(("settings", "keeps"), [([], True), (["engine.keep_prefix_cache=false"], False)])
def test_a_chat_keeps_what_it_has_computed(run, monkeypatch, settings, keeps):
    shared, share = [], BlockGroup.share
    monkeypatch.setattr(BlockGroup, "share", lambda group, name: shared.append(name) or share(group, name))
    assert run("chat", "engine.block_size=4", *settings, stdin=b"one\ntwo\n", terminal=True)[0] == 0
    assert bool(shared) == keeps


def test_explain_with_parts_from_the_current_folder(run, tmp_path):
    (tmp_path / "cli_layers.py").write_text(
        "from modelzoo.layers import RMSNorm\nclass Mine(RMSNorm): pass\nclass Other(RMSNorm): pass\n"
    )
    parts = "model.parts.norm=cli_layers.Mine", "model.parts.*.input_layernorm=cli_layers.Other"
    code, out, _ = run("explain", *parts, "model.overrides.num_hidden_layers=1")
    rows = {line.split()[0]: line.split()[1] for line in out.splitlines()}
    assert (code, rows["model.norm"], rows["model.layers.0.input_layernorm"]) == (0, "Mine", "Other")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sampling.temprature=1", "--prompt", "a"], "'temprature' not in"),
        (["sampling.top_p=high", "--prompt", "a"], "could not be converted"),
        (["model.dtype=int8", "--prompt", "a"], "Unsupported dtype 'int8'"),
        (["model.source=???", "--prompt", "a"], "Say which model"),
        (["Some text"], "Pass text with --prompt"),
        (["--prompt", "", "--output", "new.jsonl"], "Prompt 0 is empty"),
        (["--prompt", "a " * TINY["max_position_embeddings"]], "context length"),
        (["--input", "absent.txt"], "absent.txt"),
        (["--input", "bad.jsonl"], "bad.jsonl, line 3 is not valid JSON"),
        (["--input", "keys.jsonl"], 'line 1 must be a JSON object with a non-empty "prompt"'),
        (["--input", "latin.txt"], "not UTF-8"),
        (["--prompt", "a", "--output", "keys.jsonl"], "already exists"),
    ],
)
def test_mistakes_get_one_message_and_lose_nothing(run, tmp_path, arguments, message):
    files = {"bad.jsonl": b'"a"\n\n{"prompt": }', "keys.jsonl": b'{"question": "a"}', "latin.txt": b"caf\xe9"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    code, out, errors = run("generate", *arguments)
    assert (code, out, errors.count("\n")) == (1, "", 1)
    assert message in errors
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == files


def test_help_does_not_import_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "modelzoo", "--help"], capture_output=True, text=True
    )
    assert "generate" in result.stdout
    assert " torch\n" not in result.stderr
