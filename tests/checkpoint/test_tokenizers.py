"""A tokenizer does what its files say, whatever it is labelled and whichever transformers is installed."""

import functools
import io
import json

import pytest
import sentencepiece
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import modelzoo
from modelzoo.checkpoint import CheckpointError
from modelzoo.checkpoint.tokenizer import byte_tokenizer, load_tokenizer

CORPUS = [f"the {word} is  here, a b c    and {n} more" for n in range(90, 130) for word in ("cat", "model", "hat")]
TEXTS = ["a b c", " the cat", "the   model is 1234 ,  here\n\té 日本", "a<x>b <x> c", "the<s>"]


def label(folder, name, **options):
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name, **options}))


def loaded(folder, family="llama"):
    return load_tokenizer(folder, transformers.AutoConfig.for_model(family))


@pytest.fixture
def byte_level(tmp_path):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "special_tokens": ["<|endoftext|>"]}
    core.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=330, show_progress=False, **options))
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), core.pre_tokenizer])
    core.save(str(tmp_path / "tokenizer.json"))
    return core


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma"])
@pytest.mark.parametrize("name", ["LlamaTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer", "Unheard", None])
def test_tokenizer_json_decides(byte_level, tmp_path, family, name):
    label(tmp_path, name)
    tokenizer = loaded(tmp_path, family)
    for text in (*TEXTS, *CORPUS[-1:]):
        assert tokenizer.encode(text) == byte_level.encode(text).ids
        assert tokenizer.decode(byte_level.encode(text).ids) == text
    assert len(tokenizer) == byte_level.get_vocab_size()


def test_what_goes_without_saying_for_a_class(byte_level, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    assert load_tokenizer(tmp_path).eos_token == loaded(tmp_path, "gpt2").bos_token == "<|endoftext|>"
    label(tmp_path, "GPT2Tokenizer", bos_token=None)
    assert (loaded(tmp_path).bos_token, loaded(tmp_path).eos_token_id) == (None, 0)
    label(tmp_path, "LlamaTokenizer")
    assert (loaded(tmp_path).eos_token, loaded(tmp_path).padding_side) == (None, "left")


@functools.cache
def trained(**options):
    options = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False, **options}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=(file := io.BytesIO()),
        vocab_size=320,
        hard_vocab_limit=False,
        byte_fallback=True,
        allow_whitespace_only_pieces=True,
        user_defined_symbols=["<x>"],
        control_symbols=["<spare>"],
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return file.getvalue()


@pytest.mark.parametrize(("family", "name"), [("llama", "LlamaTokenizer"), ("mistral", None)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_dummy_prefix": False},
        {"model_type": "unigram", "normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True},
    ],
    ids=str,
)
def test_only_tokenizer_model(tmp_path, family, name, options):
    (tmp_path / "tokenizer.model").write_bytes(trained(**options))
    if name:
        label(tmp_path, name)
    truth, tokenizer = sentencepiece.SentencePieceProcessor(model_proto=trained(**options)), loaded(tmp_path, family)
    tokenizer.save_pretrained(tmp_path / "saved")
    for each in (tokenizer, loaded(tmp_path / "saved", family)):
        assert each.eos_token_id == truth.eos_id()
        for text in TEXTS[:-1]:
            assert each.encode(text) == truth.encode(text, add_bos=True)
            assert each.decode(each.encode(text), skip_special_tokens=True) == truth.decode(truth.encode(text))


def test_the_options_beside_tokenizer_model(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(trained())
    added = {index: {"content": text, "special": True} for index, text in ((3, "<|end|>"), (320, "<|new|>"))}
    label(
        tmp_path, "LlamaTokenizer", added_tokens_decoder=added, eos_token="<|end|>", add_bos_token=False, legacy=False
    )
    tokenizer = loaded(tmp_path)
    assert (tokenizer.eos_token_id, tokenizer.encode("<|new|>")) == (3, [320])
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode("a<|end|>a")) == ["▁a", "<|end|>", "a"]
    (tmp_path / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(CheckpointError, match="git lfs pull"):
        loaded(tmp_path)


def test_a_template_only_in_chat_template_json(folder):
    (tokenizer := byte_tokenizer()).save_pretrained(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages[0].content }}!"}))
    assert load_tokenizer(folder).chat_template == tokenizer.chat_template
    (folder / "chat_template.jinja").unlink()
    engine = modelzoo.Engine.from_pretrained(folder)
    (answer,) = engine.chat([{"role": "user", "content": "hi"}], max_new_tokens=3)
    assert answer.token_ids == engine.generate("hi!", max_new_tokens=3)[0].token_ids
