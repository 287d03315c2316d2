"""A line's own options are honoured or refused, and never only repeated."""

import csv
import json
from pathlib import Path

import pytest

from modelzoo.runtime.execution.generating import GenerationLoop
from tests.cli.conftest import lines, write_lines
from tests.support import tokens_of

pytestmark = pytest.mark.download

SAMPLED = {"temperature": 1.5, "seed": 3}
TOOLS = [{"name": "weather"}]


def answers(run, command, records, *settings):
    write_lines("in.jsonl", records)
    code, out, errors = run(command, "--input", "in.jsonl", *settings)
    assert code == 0, errors
    return lines(out)


def ids_of(records):
    return [record["token_ids"] for record in records]


def user(text):
    return {"role": "user", "content": text}


def test_each_line_has_its_own_options(run, engine):
    (greedy,) = engine.generate("a", max_new_tokens=4)
    options = [
        SAMPLED,
        {},
        {"max_new_tokens": 7},
        SAMPLED | {"n": 2, "top_k": 50},
        {"max_new_tokens": 0},
        SAMPLED | {"seed": 4, "max_new_tokens": 2},
        SAMPLED | {"top_p": 0.01, "min_p": 0.1, "repetition_penalty": 2, "ignore_eos": True},
        {"stop": engine.tokenizer.decode(greedy.token_ids[1])},
        {"stop_token_ids": greedy.token_ids[2:3]},
    ]
    records = answers(run, "generate", [{"prompt": "a", **own} for own in options])
    expected = [(own, result) for own in options for result in engine.generate("a", **{"max_new_tokens": 4} | own)]
    assert ids_of(records) == [result.token_ids for _, result in expected]
    assert all(own.items() <= record.items() for (own, _), record in zip(expected, records, strict=True))


def test_limits_and_seeds_share_one_batch(run, monkeypatch):
    loops, start = [], GenerationLoop.__init__
    monkeypatch.setattr(GenerationLoop, "__init__", lambda *arguments: loops.append(1) or start(*arguments))
    records = [{"prompt": "a", "max_new_tokens": 1}, {"prompt": "b", "seed": 1}, {"prompt": "c", "max_new_tokens": 6}]
    assert (list(map(len, ids_of(answers(run, "generate", records)))), loops) == ([1, 4, 6], [1])


def test_special_tokens_may_be_kept_for_a_line(run, engine, monkeypatch):
    marker, append = engine.tokenizer.convert_tokens_to_ids("<|im_start|>"), GenerationLoop._append
    monkeypatch.setattr(GenerationLoop, "_append", lambda loop, request, _, *rest: append(loop, request, marker, *rest))
    records = answers(run, "generate", [{"prompt": "a", "skip_special_tokens": False}, "a"])
    assert [record["text"] for record in records] == ["<|im_start|>" * 4, ""]


def test_cells_are_read_as_options_and_empty_ones_are_unset(run, engine):
    Path("in.csv").write_text("prompt;Max Tokens;temperature;seed;ignore_eos\na;2.0;1,5;3;TRUE\nb;;;NA;\n")
    expected = engine.generate("a", max_new_tokens=2, **SAMPLED) + engine.generate("b", max_new_tokens=4)
    assert ids_of(lines(run("generate", "--input", "in.csv")[1])) == tokens_of(expected)


def test_a_cell_holds_a_list_as_json_or_as_pandas_writes_it(run, engine):
    (answer,) = engine.chat([user("a")], max_new_tokens=4)
    stop = ["[END]", engine.tokenizer.decode(answer.token_ids[1])]
    with open("in.csv", "w", newline="", encoding="utf-8") as file:
        rows = [[write([user("a")]), write(stop)] for write in (json.dumps, repr)]
        csv.writer(file).writerows([["messages", "stop"], *rows, [rows[0][0], "[END]"]])
    assert ids_of(lines(run("chat", "--input", "in.csv")[1])) == [answer.token_ids[:size] for size in (2, 2, 4)]


def test_other_programs_spellings(run, engine):
    pairs = [
        ({"max_tokens": 2, "presence_penalty": 0, "num_beams": 1, "tools": []}, {"max_new_tokens": 2}),
        ({"do_sample": False, **SAMPLED}, {}),
        ({"do_sample": True, "seed": 3}, {"temperature": 1, "seed": 3}),
        ({"num_return_sequences": 2, **SAMPLED}, {"n": 2, **SAMPLED}),
        ({"sampling_params": {"maxTokens": 3, **SAMPLED}}, {"max_new_tokens": 3, **SAMPLED}),
        ({"options": {"A": "x"}, "temperature_c": 9, "completion": "y", "messages": 7}, {}),
    ]
    records = answers(run, "generate", [{"prompt": "a", **theirs} for theirs, _ in pairs], "sampling=greedy")
    expected = [result for _, ours in pairs for result in engine.generate("a", **{"max_new_tokens": 4} | ours)]
    assert ids_of(records) == tokens_of(expected)
    assert pairs[-1][0].items() <= records[-1].items()


def test_a_lines_system_message_and_tools_reach_the_template(run, engine):
    cases = [
        ({"prompt": "a", "system": "Shout."}, "Shout.", {}),
        ({"prompt": [user("a")]}, "Be brief.", {}),
        ({"messages": [user("a")], "tools": TOOLS}, "Be brief.", {"tools": TOOLS}),
        ({"messages": json.dumps([user("a")]), "tools": json.dumps(TOOLS)}, "Be brief.", {"tools": TOOLS}),
        ({"prompt": "a", "chat_template_kwargs": {"enable_thinking": True}}, "Be brief.", {"enable_thinking": True}),
    ]
    records = answers(run, "chat", [record for record, _, _ in cases], "--system", "Be brief.")
    for record, (_, system, arguments) in zip(records, cases, strict=True):
        messages = [{"role": "system", "content": system}, user("a")]
        (expected,) = engine.chat(messages, template_arguments=arguments, max_new_tokens=4)
        assert record["logprobs"] == pytest.approx(expected.logprobs, abs=1e-4)


def test_a_completion_is_scored(run, engine):
    (record,) = answers(run, "score", [{"prompt": "One two", "completion": " three", "max_tokens": 5}])
    assert (record["total"], record["max_tokens"]) == (engine.score("One two", " three")[0].total, 5)
    (record,) = answers(run, "score", [{"prompt": "One two", "answer": " three", "continuation": None}])
    assert record["total"] == engine.score("One two")[0].total


@pytest.mark.parametrize(
    ("command", "fields", "message"),
    [
        ("generate", {"temperature": "hot"}, '"temperature" must be a number, not "hot"'),
        ("generate", {"max_new_tokens": "1.000"}, "must be a whole number"),
        ("generate", {"max_new_tokens": -1}, "must be a whole number"),
        ("generate", {"stop": "['a' 'b']"}, "must be text or a JSON list of texts"),
        ("generate", {"n": 0}, "must be at least 1"),
        ("generate", {"top_p": 2}, "top_p must be a number from 0 to 1"),
        ("generate", {"top_p": 0.5, "prompt": [1] * 256}, "the prompt has 256 tokens and needs room"),
        ("generate", {"max_tokens": 1, "max_new_tokens": 2}, "mean the same, but differ"),
        ("generate", {"num_beams": 4}, '"num_beams" is an option that modelzoo does not have'),
        ("generate", {"max_length": 9}, 'Use "max_new_tokens"'),
        ("generate", {"temprature": 1}, 'Did you mean "temperature"?'),
        ("generate", {"system": "Shout."}, "only the chat command"),
        ("chat", {"documents": [{"text": "b"}]}, 'chat template takes no "documents"'),
        ("chat", {"tools": TOOLS, "tool_choice": "none"}, '"tool_choice" is an option'),
        ("chat", {"seed": 1, "top_k": 1, "messages": [{"text": "b"}]}, "the conversation must be"),
        ("score", {"response": "b"}, '"response" would not be scored'),
    ],
)
def test_a_bad_line_is_named_before_any_prompt_runs(run, command, fields, message):
    write_lines("in.jsonl", ["a", {"prompt": "a", **fields}])
    code, out, errors = run(command, "--input", "in.jsonl")
    assert (code, out) == (1, "")
    assert "in.jsonl, line 2: " in errors and message in errors


def test_a_bad_setting_is_not_blamed_on_a_line(run):
    write_lines("in.jsonl", [{"prompt": "a", "seed": 1}])
    assert run("generate", "sampling.top_p=2", "--input", "in.jsonl")[2].startswith("modelzoo: error: top_p must be")
