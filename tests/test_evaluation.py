"""lm-evaluation-harness gives the same per-sample results through our back end as through its transformers one."""

import json

import pytest
import torch

pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from benchmarks.harness import run_task
from modelzoo.cli import main
from modelzoo.evaluation import ModelzooLM
from tests.support import DEVICE, SMOLLM2

pytestmark = pytest.mark.download


@pytest.fixture(scope="module")
def back_ends():
    return [kind(pretrained=SMOLLM2, dtype="float32", device=DEVICE.type) for kind in (ModelzooLM, HFLM)]


@pytest.fixture
def short(back_ends):
    """Both, with a context so short that texts are cut or scored in windows."""
    ours, theirs = back_ends
    return ModelzooLM(ours.engine, max_length=24), HFLM(theirs.model, tokenizer=theirs.tokenizer, max_length=24)


def assert_same(ours, theirs):
    ours, theirs = (torch.utils._pytree.tree_leaves(each) for each in (ours, theirs))
    assert ours == [pytest.approx(each, abs=1e-3, rel=1e-5) if type(each) is float else each for each in theirs]


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, index) for index, each in enumerate(arguments)]


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("letters", {"num_fewshot": 1}),
        ("endings", {}),
        ("endings", {"apply_chat_template": True}),
        ("generation", {"num_fewshot": 1}),
        ("perplexity", {}),
    ],
    ids=str,
)
def test_a_task(back_ends, task, options):
    ours, theirs = (run_task(each, task, 3, **options)["samples"][task] for each in back_ends)
    assert len(ours) == 3
    for field in ("arguments", "resps", "acc", "exact_match"):
        assert_same(*([sample.get(field) for sample in samples] for samples in (ours, theirs)))


def test_awkward_requests(short):
    long = "One two three four five six seven eight nine ten. " * 4
    pairs = ("", "Hello there"), ("Ends in a space ", "now"), (long, " One two"), ("1, 2, 3,", " "), ("山", "と川")
    texts = (long,), ("Hi",)
    settings = [{"until": until, "max_gen_toks": 6, "do_sample": False} for until in ("5", [" three", "\n"], [])]
    prompts = zip(
        ("1, 2, 3,", long, "<|im_start|>user\nSay no<|im_end|>\n<|im_start|>assistant\nNo."), settings, strict=True
    )
    for method, arguments in (
        ("loglikelihood", pairs),
        ("loglikelihood_rolling", texts),
        ("generate_until", [*prompts]),
    ):
        assert_same(*(getattr(each, method)(requests(*arguments)) for each in short))


def test_what_the_engine_cannot_do_is_refused(back_ends):
    with pytest.raises(ValueError, match="num_beams"):
        back_ends[0].generate_until(requests(("Hi", {"until": [], "num_beams": 4})))


@pytest.mark.parametrize("pattern", ["*.jinja", "*.json"])
def test_a_tokenizer_from_a_windows_editor(back_ends, tmp_path, pattern):
    clean, chat = back_ends[0], [{"role": "user", "content": "é"}]
    clean.tokenizer.save_pretrained(tmp_path)
    clean.engine.model.origin.config.save_pretrained(tmp_path)
    for file in tmp_path.glob(pattern):
        file.write_text(file.read_text("utf-8"), encoding="utf-8-sig", newline="\r\n")
    edited = ModelzooLM(clean.engine.model, tokenizer=str(tmp_path))
    assert edited.tok_encode(edited.apply_chat_template(chat)) == clean.tok_encode(clean.apply_chat_template(chat))
    assert edited.tokenizer.name_or_path == str(tmp_path)


def test_the_command(back_ends, only_local_tasks, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "capitals.jsonl").write_text('{"text": "The capital of France is", "cities": ["Rome", "Paris"]}')
    task = {"task": "capitals", "dataset_path": "json", "dataset_kwargs": {"data_files": "capitals.jsonl"}}
    task |= {"test_split": "train", "output_type": "multiple_choice", "doc_to_text": "text", "doc_to_target": 1}
    (tmp_path / "capitals.yaml").write_text(json.dumps(task | {"doc_to_choice": "cities"}))
    options = "--tasks", "capitals.yaml", "--log_samples", "--output_path", "out", "--model_args", "max_length=64"
    assert main(["eval", f"model.source={SMOLLM2}", *options, "model.dtype=float32"]) == 0
    assert "|capitals|" in capsys.readouterr().out
    (samples,) = tmp_path.glob("out/*/samples_*.jsonl")
    expected = back_ends[1].loglikelihood(requests(*(("The capital of France is", c) for c in (" Rome", " Paris"))))
    assert_same(
        [float(each[0]) for each in json.loads(samples.read_text())["filtered_resps"]], [e[0] for e in expected]
    )
