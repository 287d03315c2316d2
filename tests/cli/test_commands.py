import json

import pytest

from modelzoo.runtime.scheduling.block_pool import BlockGroup
from tests.cli.conftest import lines
from tests.support import TINY

AWKWARD = 'a=${oc.env:HOME} "quoted", [x] \\ é\u2028世界'


pytestmark = pytest.mark.download


def test_text_arrives_untouched_by_any_route(run, engine, tmp_path):
    expected = engine.generate(AWKWARD, max_new_tokens=4)[0]
    assert run("generate", "--prompt", AWKWARD, "sampling=greedy") == (0, expected.text + "\n", "")
    assert run("generate", stdin=AWKWARD.encode("utf-8-sig") + b"\r\n")[1] == expected.text + "\n"
    for name, line in (("in.txt", AWKWARD), ("in.jsonl", json.dumps({"prompt": AWKWARD}, ensure_ascii=False))):
        (tmp_path / name).write_text(f"{line}\n\n{line}", encoding="utf-8-sig", newline="\r\n")
        records = lines(run("generate", "--input", name)[1])
        assert [(record["prompt"], record["token_ids"]) for record in records] == [(AWKWARD, expected.token_ids)] * 2


def test_a_json_file_may_hold_lines_or_one_array(run, tmp_path):
    records = [{"id": 7, "prompt": AWKWARD}, "b"]
    (tmp_path / "lines.json").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "array.json").write_text(json.dumps(records, indent=2), encoding="utf-8-sig", newline="\r\n")
    printed = run("generate", "--input", "array.json")[1]
    assert printed == run("generate", "--input", "lines.json")[1]
    assert [record["prompt"] for record in lines(printed)] == [AWKWARD, "b"]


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
        (["--prompt", "", "--output", "new.jsonl"], "--prompt 1: the prompt is empty"),
        (["--prompt", "a " * TINY["max_position_embeddings"]], "context length"),
        (["--input", "absent.txt"], "absent.txt"),
        (["--input", "bad.jsonl"], "bad.jsonl, line 3 is not valid JSON"),
        (["--input", "keys.jsonl"], 'line 1 must be a JSON object with a non-empty "prompt"'),
        (["--input", "comma.json"], "comma.json, line 3 is not valid JSON"),
        (["--input", "items.json"], "items.json, item 2 must be a JSON object"),
        (["--input", "none.json"], "holds no prompts"),
        (["--input", "latin.txt"], "latin.txt, line 2 is not UTF-8"),
        (["--input", "kinds.jsonl"], 'line 1: "prompt" must be text or a list of token ids, not 7'),
        (["--input", "long.txt", "--output", "new.jsonl"], "long.txt, line 4: the prompt has 301 tokens"),
        (["--input", "half.jsonl"], "half.jsonl, line 2: the prompt has the lone surrogate"),
        (["--input", "."], "cannot be read"),
        (["--prompt", "a", "--output", "absent/out.jsonl"], "cannot be written"),
        (["--config", "tabs.yaml"], "tabs.yaml, line 2 is not valid YAML"),
        (["--config", "twice.yaml"], "twice.yaml, line 3 is not valid YAML: found duplicate key seed"),
        (["--config", "typo.yaml"], "'temprature' not in"),
        (["--config", "empty.yaml"], "(engine.progress)"),
        (["--config", "group.yaml"], "Unknown setting 'samplng'"),
        (["temperature=1"], "Unknown setting 'temperature'. Settings start with"),
        (["model=lama"], "Available options in 'model': gemma-2-2b, "),
        (["--config", "bad.jsonl"], "bad.jsonl, line 3"),
        (["--config", "long.txt"], "Unknown setting"),
        (["--config", "latin.txt"], "line 2 is not UTF-8"),
        (["model.adapter=no such/folder", "--prompt", "a"], "'no such/folder' is neither a folder nor a Hub id"),
        (["model.device=gpu", "--prompt", "a"], "gpu"),
        (["model.parts.norm=absent.Norm", "--prompt", "a"], "could not be imported"),
        (["--prompt", "a", "--output", "keys.jsonl"], "already exists"),
    ],
)
def test_mistakes_get_one_message_and_lose_nothing(run, tmp_path, arguments, message):
    files = {
        "bad.jsonl": b'"a"\n\n{"prompt": }',
        "keys.jsonl": b'{"question": "a"}',
        "kinds.jsonl": b'{"prompt": 7}',
        "comma.json": b'[\n"a"\n"b"\n]',
        "items.json": b'["a", 7]',
        "none.json": b"[]",
        "half.jsonl": b'"a"\n"\\ud83d"',
        "latin.txt": b"\xef\xbb\xbfa\r\n\xe9",
        "long.txt": b"a\r\n\r\n\r\n" + b"a " * 300,
        "tabs.yaml": b"sampling:\n\tseed: 1",
        "twice.yaml": b"sampling:\n  seed: 1\n  seed: 2",
        "typo.yaml": b"sampling: {temprature: 1}",
        "empty.yaml": b"engine:\n  progress:",
        "group.yaml": b"samplng: {seed: 1}",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    code, out, errors = run("generate", *arguments)
    assert (code, out, errors.count("\n")) == (1, "", 1)
    assert message in errors
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == files


def test_an_error_in_the_users_code_names_its_line(run, tmp_path):
    (tmp_path / "cli_broken.py").write_text(
        "from modelzoo.layers import RMSNorm\nclass Norm(RMSNorm):\n  def forward(self, x): return x @ x.new_ones(7)\n"
    )
    code, _, errors = run("generate", "model.parts.norm=cli_broken.Norm", "--prompt", "a")
    assert (code, errors.count("\n")) == (1, 1) and "cli_broken.py, line 3: RuntimeError: size mismatch" in errors


def test_a_missing_continuation_is_named(run, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a", "continuation": "b"}\n\n"c"')
    assert 'in.jsonl, line 3 has no "continuation"' in run("score", "--input", "in.jsonl")[2]
