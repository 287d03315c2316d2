"""A file as people really save it gives the prompts of a clean one."""

import json
from pathlib import Path

import pytest

from modelzoo.runtime import Engine
from tests.cli.conftest import lines

PROMPTS = ["Hello, café; 世界", 'She said "hi"\nand left']
CSV = 'id,prompt\n007,"Hello, café; 世界"\n8,"She said ""hi""\nand left"\n'
TSV = 'id\tprompt\n007\tHello, café; 世界\n8\t"She said ""hi""\nand left"\n'
SEMICOLONS = 'id;prompt\n007;"Hello, café; 世界"\n8;"She said ""hi""\nand left"\n'
ONE_COLUMN = 'prompt\nHello, café; 世界\n"She said ""hi""\nand left"\n'
RECORDS = [{"prompt": prompt} for prompt in PROMPTS]
JSON_LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture
def read(command_line, monkeypatch):
    """Runs a file. Returns the prompts that reach the engine, the output's records and the errors."""
    given, generate, stream = [], Engine.generate, Engine.stream
    monkeypatch.setattr(Engine, "generate", lambda it, texts, **k: given.extend(texts) or generate(it, texts, **k))
    monkeypatch.setattr(Engine, "stream", lambda it, text, **k: given.append(text) or stream(it, text, **k))

    def read(name, text, encoding="utf-8"):
        content = text.encode(encoding)
        if name not in (None, "-"):
            Path(name).write_bytes(content)
        source = [] if name is None else ["--input", name]
        _, out, errors = command_line(
            "generate", "model=tiny-llama", "sampling.max_new_tokens=0", *source, stdin=content
        )
        return given, lines(out), errors

    return read


FILES = {
    "csv": ("in.csv", CSV),
    "tsv": ("IN.TSV", TSV),
    "semicolons": ("in.csv", SEMICOLONS),
    "excel's hint": ("in.csv", f"sep=;\n{SEMICOLONS}"),
    "title and empty rows": ("in.csv", f"My prompts,\n,\n{CSV},\n\n"),
    "typed header": ("in.csv", CSV.replace("id,prompt", "ID,Prompt ,")),
    "spaced": ("in.csv", CSV.replace("id,", "id, ").replace(',"', ', "')),
    "joined tables": ("in.csv", CSV.replace("\n8,", "\n\ufeffid,prompt\n8,")),
    "one column": ("in.csv", ONE_COLUMN),
    "table as txt": ("in.txt", f"My prompts\t\n{TSV}"),
    "table as input": ("-", ONE_COLUMN),
    "table piped": (None, CSV),
    "json as txt": ("in.txt", JSON_LINES),
    "json with no suffix": ("63", JSON_LINES),
    "json as input": ("-", JSON_LINES),
    "json piped": (None, JSON_LINES),
    "array as txt": ("in.txt", json.dumps(RECORDS, indent=2)),
    "array of texts": ("63", json.dumps(PROMPTS)),
    "indented records": ("in.json", "\n".join(json.dumps(record, indent=2) for record in RECORDS)),
    "joined json": ("in.jsonl", JSON_LINES.replace("\n", "\n\ufeff")),
}


@pytest.mark.parametrize(("name", "text"), FILES.values(), ids=FILES)
def test_tables_and_json_under_any_name(read, name, text):
    assert read(name, text)[0] == PROMPTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(("name", "text"), [("in.txt", TSV), ("in.jsonl", JSON_LINES)], ids=["tsv", "jsonl"])
def test_byte_order_marks_are_honoured(read, name, text, encoding):
    assert read(name, "\ufeff" + text.replace("\n", "\r\n"), encoding)[0] == PROMPTS


def test_other_columns_come_back_as_they_were(read):
    long = "x" * 200_000
    _, records, _ = read("in.csv", f',id,prompt,note\n0,007,"[1, 2]",{long}\n1,1e3, b\n')
    assert [list(record.items())[:4] for record in records] == [
        [("column 1", "0"), ("id", "007"), ("prompt", "[1, 2]"), ("note", long)],
        [("column 1", "1"), ("id", "1e3"), ("prompt", " b"), ("note", "")],
    ]


@pytest.mark.parametrize(
    "prompts",
    [
        ["Be quick, prompt, and polite", "Be slow, late, and rude"],
        ["quick, prompt, fast", "slow, late, tardy"],
        ["apple", "prompt", "pear"],
        ['"To be"', '"or not"'],
        ['"Unclosed, she said', "a\tb"],
        ['{"a": 1}', "{name} went home", "[1, 2]"],
        ['{"prompt": "a"} means what?', "one", "two"],
        ["[1, 2, 3]"],
        ['["a", "b"]'],
        ["12", "true"],
    ],
    ids=lambda prompts: prompts[0],
)
def test_ordinary_prompts_stay_text(read, prompts):
    assert read("in.txt", "\n".join(prompts))[0] == prompts


@pytest.mark.parametrize("text", [f"Sum this up:\n{CSV}.", f"{JSON_LINES}What is this?", '{"a": 1}', "Prompt\nHi"])
def test_standard_input_is_otherwise_one_prompt(read, text):
    assert read(None, text)[0] == [text]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("in.csv", "id,question\n1,a", "in.csv has no \"prompt\" column in its first row, which is 'id,question'"),
        ("in.csv", "apple\nprompt\npear", 'no "prompt" column'),
        ("in.csv", f"{CSV}9,Hello, you", "line 5 has 3 cells, but the header has 2"),
        ("in.csv", f'{CSV}9,"Hello\n10,b', "line 5 has a cell that starts with a double quote"),
        ("in.csv", f"{CSV}9,", 'line 5 must have a non-empty "prompt"'),
        ("in.csv", "prompt,id,id\na,1,2", 'two columns called "id"'),
        ("in.csv", "prompt\n", "holds no prompts"),
        ("in.txt", '{"prompt": "a"\n{"prompt": "b"}', "in.txt, line 1 is not valid JSON"),
        ("in.txt", '[\n {\n  "prompt": "a"\n },\n]', "is not valid JSON"),
        ("in.txt", '{"question": "a"}\n{"question": "b"}', 'line 1 must be a JSON object with a non-empty "prompt"'),
        ("in.jsonl", '{"prompt": "a", "prompt": "b"}', '"prompt" has two values'),
        ("in.txt", "a\nb\0c\0", "line 2 has a NUL"),
    ],
)
def test_a_doubtful_file_is_refused(read, name, text, message):
    prompts, _, errors = read(name, text)
    assert not prompts and message in errors
