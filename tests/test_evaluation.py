"""lm-evaluation-harness gives the same per-sample results through our back end as through its transformers one."""

import json

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from benchmarks.harness import run_task
from modelzoo.cli import main
from modelzoo.evaluation import ModelzooLM
from tests.support import DEVICE, SMOLLM2, TINY


def back_ends_of(source):
    return [kind(pretrained=source, dtype="float32", device=DEVICE.type) for kind in (ModelzooLM, HFLM)]


@pytest.fixture(scope="module")
def back_ends():
    return back_ends_of(SMOLLM2)


@pytest.fixture(scope="module")
def shallow_back_ends(two_layers):
    return back_ends_of(two_layers)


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


@pytest.mark.download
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
def test_a_task(request, only_local_tasks, task, options):
    back_ends = request.getfixturevalue("back_ends" if task == "generation" else "shallow_back_ends")
    ours, theirs = (run_task(each, task, 3, **options)["samples"][task] for each in back_ends)
    assert len(ours) == 3
    for field in ("arguments", "resps", "acc", "exact_match"):
        assert_same(*([sample.get(field) for sample in samples] for samples in (ours, theirs)))


@pytest.mark.download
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


@pytest.mark.download
def test_what_the_engine_cannot_do_is_refused(back_ends):
    with pytest.raises(ValueError, match="num_beams"):
        back_ends[0].generate_until(requests(("Hi", {"until": [], "num_beams": 4})))


@pytest.mark.download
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


@pytest.mark.download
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


#: The tiny model follows each of these words with the next, and any other with all the `w` words, nearly evenly.
SCRIPT = ["Q", "hm", ".", "so", "</think>", "four", "!", "a", "<end>", "five", "</s>"]
WORDS = ["<unk>", "<s>", *SCRIPT, *(f"w{index}" for index in range(88))]
TEMPLATE = (
    "<s>{% for m in messages %}{{ raise_exception('No system') if m.role == 'system' }}{{ m.content }} {% endfor %}"
    "{{ 'Q' if enable_thinking else 'four' if enable_thinking is false else 'w0' }}"
)


def save_scripted(folder, adds_bos=True, **generation):
    """With a tokenizer that drops a text's first space, as SentencePiece does."""
    names = [word if word.startswith("<") else f"▁{word}" for word in WORDS]
    core = Tokenizer(models.WordLevel({name: index for index, name in enumerate(names)}, "<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "extra_special_tokens": ["<end>"]}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **special).save_pretrained(
        folder
    )

    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**TINY | {"hidden_size": 104})
    )
    for name, weight in model.named_parameters():
        weight.data *= "proj" not in name
    embedding, head = model.model.embed_tokens.weight.data, model.lm_head.weight.data
    embedding.copy_(torch.eye(*embedding.shape))
    head.fill_(-2)[-88:] = torch.linspace(0, -0.01, 88)[:, None]
    for index in range(2, len(SCRIPT) + 1):
        head[index + 1, index] = 5
    model.generation_config.update(**generation)
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return save_scripted(tmp_path_factory.mktemp("scripted"))


def both(source, **arguments):
    return [kind(pretrained=source, device=DEVICE.type, **arguments) for kind in (ModelzooLM, HFLM)]


def answer(back_end, prompt="Q", **settings):
    return back_end.generate_until(requests((prompt, {"until": [], "max_gen_toks": 12} | settings)))[0]


@pytest.mark.parametrize("thinks", [None, False, True])
def test_templates_get_enable_thinking_and_lose_a_system_message_that_they_refuse(scripted, thinks):
    chat = [{"role": "system", "content": "w1"}, {"role": "user", "content": "w2"}]
    arguments = {} if thinks is None else {"enable_thinking": thinks, "think_end_token": "</think>"}
    ours, theirs = (each.apply_chat_template(chat) for each in both(scripted, **arguments))
    assert ours == theirs == "<s>w2 " + {None: "w0", False: "four", True: "Q"}[thinks]


def test_thinking_needs_its_end_and_a_task_that_generates(scripted):
    with pytest.raises(ValueError, match="think_end_token"):
        ModelzooLM(scripted, enable_thinking=True)
    with pytest.raises(ValueError, match="without enable_thinking"):
        ModelzooLM(scripted, enable_thinking=True, think_end_token="</think>").loglikelihood(requests(("Q", " hm")))


@pytest.mark.parametrize("end", ["</think>", WORDS.index("</think>"), str(WORDS.index("</think>"))], ids=repr)
def test_stop_strings_apply_only_after_the_thinking(scripted, end):
    ours, theirs = both(scripted, think_end_token=end)
    assert answer(ours, until=["!"]) == answer(theirs, until=["!"]) == "four "
    assert answer(ours, max_gen_toks=3) == answer(theirs, max_gen_toks=3) == "hm . so"
    assert answer(ours, until=[".", "!"]) == "four "


def test_thinking_may_end_in_a_special_token(scripted):
    assert answer(ModelzooLM(scripted, think_end_token="<end>"), until=["!"]) == "five"


def test_the_transformers_back_ends_arguments_are_taken_and_no_code_runs(tmp_path):
    source = save_scripted(tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit('It ran.')")
    for name, classes in (
        ("config", {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}),
        ("tokenizer_config", {"AutoTokenizer": [None, "own.Tokenizer"]}),
    ):
        file = tmp_path / f"{name}.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"auto_map": classes}))
    habits = "trust_remote_code=True,dtype=auto,attn_implementation=sdpa,use_fast_tokenizer=True,logits_cache=False"
    back_end = ModelzooLM.create_from_arg_string(f"pretrained={source},{habits}", {"batch_size": "auto"})
    assert answer(back_end, until=["."]) == "hm "


@pytest.mark.parametrize(
    ("stored", "task", "kept"),
    [({}, {}, 50), ({"top_k": 9, "do_sample": True}, {}, 9), ({}, {"top_k": 3}, 3), ({}, {"top_k": None}, 88)],
    ids=str,
)
def test_sampling_keeps_as_many_tokens_as_transformers(stored, task, kept, tmp_path):
    samples = requests(*[("w0", {"until": [], "max_gen_toks": 20, "temperature": 1.0} | task)] * 50)
    for back_end in both(save_scripted(tmp_path, **stored), batch_size=50):
        assert len({word for text in back_end.generate_until(samples) for word in text.split()}) == kept


@pytest.mark.parametrize("settings", [{"until": [" hm", "so"]}, {"max_length": 5}, {"until": ["<end>"]}], ids=str)
def test_generation_ends_where_transformers_does(scripted, settings):
    ours, theirs = (answer(each, **settings) for each in both(scripted))
    assert ours == theirs and ours.startswith("hm .")


def test_add_bos_token_adds_one_where_the_tokenizer_would_not(tmp_path):
    ours, theirs = (each.tok_encode("Q") for each in both(save_scripted(tmp_path, adds_bos=False), add_bos_token=True))
    assert ours == theirs == [1, 2]


def test_a_prompt_that_has_its_bos_gets_no_second_whatever_the_prefix(scripted):
    ours, theirs = (answer(each, "<s>Q", max_length=4) for each in both(scripted, prefix_token_id=0))
    assert ours == theirs == "hm ."
