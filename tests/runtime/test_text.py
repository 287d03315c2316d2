"""Text in and out, with a byte-level tokenizer and with a SentencePiece-style one that falls back to bytes."""

import random

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

import modelzoo
from modelzoo.runtime.prompts import PromptEncoder
from modelzoo.runtime.text import Detokenizer, GrowingText
from tests.support import TINY

CORPUS = ["a cat sat on the mat", "the end of a story", "user assistant hello world"]
BOS, EOS, VOCAB_SIZE = 0, 1, 400


@pytest.fixture(scope="module", params=["byte-level", "byte-fallback"])
def tokenizer(request):
    core = Tokenizer(models.BPE())
    if request.param == "byte-level":
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        core.train_from_iterator(CORPUS, trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet))
    else:
        words = ["▁" + word[:end] for word in " ".join(CORPUS).split() for end in range(1, len(word) + 1)]
        pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyz", *words]
        vocabulary = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
        core.model = models.BPE(
            vocabulary, [(word[:-1], word[-1]) for word in dict.fromkeys(words)], byte_fallback=True
        )
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        core.decoder = decoders.Sequence(steps)
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    template = "{{ bos_token }}{% for m in messages %}{{ m.role }} {{ m.content }}\n{% endfor %}assistant"
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)


def ids_after_text(tokenizer, text):
    return tokenizer.encode("a" + text, add_special_tokens=False)[1:]


@pytest.fixture
def saying(tokenizer):
    """An engine whose model says the given tokens, whatever its one-token prompt."""

    def build(script):
        model = modelzoo.from_config({**TINY, "vocab_size": VOCAB_SIZE, "eos_token_id": EOS})

        def dictate(_, args, logits):
            batch = args[2]
            steps = batch.cached_lengths + batch.new_lengths - 1
            return logits.scatter(1, torch.tensor([*script, EOS], device=logits.device)[steps, None], 99.0)

        model.logits_processor.register_forward_hook(dictate)
        return modelzoo.Engine(model, tokenizer=tokenizer)

    return build


def test_text_keeps_its_leading_space_and_whole_characters(tokenizer, saying):
    text = " the 😀 cat\né世界"
    script = ids_after_text(tokenizer, text)
    engine = saying([*script[:3], VOCAB_SIZE - 1, *script[3:]])  # That id is past the tokenizer's last.
    (result,), chunks = engine.generate([BOS]), list(engine.stream([BOS]))
    assert result.text == "".join(chunks) == text
    assert (result.token_ids[-1], result.finish_reason, chunks[-1].finish_reason) == (EOS, "stop", "stop")


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("at o", " a cat s"),
        ("\n", " a cat sat on"),
        (["mat", "😀"], " a cat sat on\nthe "),
        ("cat sit", None),
        (" a", ""),
    ],
)
def test_stop_strings(tokenizer, saying, stop, expected):
    text = " a cat sat on\nthe 😀 mat"
    script = ids_after_text(tokenizer, text)
    engine = saying(script)
    (result,) = engine.generate([BOS], stop=stop)
    assert result.text == "".join(engine.stream([BOS], stop=stop)) == (text if expected is None else expected)
    assert (len(result.token_ids) < len(script)) == (expected is not None)


@pytest.mark.parametrize("continues", [False, True])
def test_any_tokens_stream_to_their_one_shot_text(tokenizer, continues):
    detokenizer, rng = Detokenizer(tokenizer), random.Random(0)
    pool = [*ids_after_text(tokenizer, " é😀世 the cat") * 9, *range(VOCAB_SIZE)]
    for _ in range(300):
        tokens, text, pieces = rng.choices(pool, k=10), GrowingText(detokenizer, (), continues=continues), []
        for index, token in enumerate(tokens, 1):
            text.add(token)
            pieces.append(text.release(finished=index == len(tokens)))
        assert "".join(pieces) == detokenizer.decode(tokens, continues=continues)


def test_bos_appears_once(tokenizer):
    encoder = PromptEncoder(tokenizer, VOCAB_SIZE, 256)
    for (ids,) in (encoder.prompts("hello"), encoder.conversations([{"role": "user", "content": "hello"}])):
        assert ids[0] == BOS and ids.count(BOS) == 1


@pytest.mark.parametrize(
    ("prompt", "ending"), [("a cat", " sat"), ("a cat ", "sat"), ("a ca", "t"), ("a cat\n", "sat")]
)
def test_a_continuation_adds_exactly_its_text(tokenizer, prompt, ending):
    ((context, scored),) = PromptEncoder(tokenizer, VOCAB_SIZE, 256).pairs(prompt, ending)
    assert tokenizer.decode(context + scored, skip_special_tokens=True) == prompt + ending
    assert tokenizer.decode(scored).strip() == ending.strip()


@pytest.mark.parametrize("messages", [[], "hello", [{"role": "user", "text": "hello"}], [[]]], ids=str)
def test_bad_conversations(saying, messages):
    with pytest.raises(ValueError, match="Conversation 0 must be"):
        saying([]).chat(messages)
