"""Text in and out, with a byte-level tokenizer and with a SentencePiece-style one that falls back to bytes."""

import copy
import random

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

import modelzoo
from modelzoo.runtime.requests.prompts import PromptEncoder
from modelzoo.runtime.requests.text import Detokenizer, GrowingText
from tests.support import TINY, noisy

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


@pytest.mark.parametrize(
    ("stop", "shown", "with_markers"),
    [
        ("<s>", " a cat\n", " a cat\n"),
        ("\n<s>", " a cat", " a cat"),
        ("\n<s> sat", " a cat", " a cat"),
        ("\n<s> end", " a cat\n sat\n", " a cat\n<s> sat\n"),
        ("\n sat", " a cat", " a cat\n<s> sat\n"),
        ("\n</s>", " a cat\n sat", " a cat\n<s> sat"),
        (None, " a cat\n sat\n", " a cat\n<s> sat\n"),
    ],
)
def test_special_tokens_count_for_stop_strings_and_may_be_kept(tokenizer, saying, stop, shown, with_markers):
    engine = saying([*ids_after_text(tokenizer, " a cat\n"), BOS, *ids_after_text(tokenizer, " sat\n")])
    for options, expected in (({}, shown), ({"skip_special_tokens": False}, with_markers)):
        (result,) = engine.generate([BOS], stop=stop, **options)
        assert result.text == "".join(engine.stream([BOS], stop=stop, **options)) == expected


def test_a_special_stop_string_ends_the_answer(tokenizer, saying):
    engine = saying([*ids_after_text(tokenizer, " a"), BOS, *ids_after_text(tokenizer, " cat")])
    (result,) = engine.generate([BOS], stop="<s>")
    assert (result.text, result.token_ids[-1], result.finish_reason) == (" a", BOS, "stop")


def test_the_tokenizers_end_token_stops_too(tokenizer, saying):
    engine = saying(script := ids_after_text(tokenizer, " a cat"))
    engine.model.generation_config["eos_token_id"] = VOCAB_SIZE - 1  # The base model's.
    assert engine.generate([BOS], max_new_tokens=len(script) + 2)[0].token_ids == [*script, EOS]
    assert engine.generate([BOS], max_new_tokens=len(script) + 1, ignore_eos=True)[0].finish_reason == "length"


def test_a_character_that_is_cut_belongs_to_the_text_that_finishes_it(tokenizer, saying):
    text = "\n世界😀é cat"
    script = ids_after_text(tokenizer, text)
    engine = saying(script)
    for cut in range(1, len(script)):
        (first,), (rest,) = engine.generate([BOS], max_new_tokens=cut), engine.generate([BOS, *script[:cut]])
        assert first.text + rest.text == text
        assert "".join(engine.stream([BOS], max_new_tokens=cut)) == first.text
        assert "".join(engine.stream([BOS, *script[:cut]])) == rest.text


def test_a_stray_byte_spoils_no_neighbour(tokenizer, saying):
    first, second = ids_after_text(tokenizer, "世"), ids_after_text(tokenizer, "界")
    assert saying([*first, second[-1], *second]).generate([BOS])[0].text == "世\ufffd界"


def test_a_continued_message_keeps_the_space_before_its_next_word(tokenizer):
    model, (word,) = modelzoo.from_config({**TINY, "vocab_size": VOCAB_SIZE}), ids_after_text(tokenizer, " cat")
    model.lm_head.register_forward_hook(lambda _, args, out: out + 99 * (torch.arange(VOCAB_SIZE) == word).to(out))
    engine, messages = modelzoo.Engine(model, tokenizer=tokenizer), [{"role": "assistant", "content": "a"}]
    for arguments in ({}, {"add_generation_prompt": False}):
        options = {"template_arguments": {"continue_final_message": True, **arguments}, "max_new_tokens": 2}
        assert engine.chat(messages, **options)[0].text == "".join(engine.stream(messages, **options)) == " cat cat"


def test_a_prompt_gets_one_bos_and_no_eos(tokenizer):
    closing = copy.deepcopy(tokenizer)
    closing.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    encoder, expected = PromptEncoder(closing, VOCAB_SIZE, 256), tokenizer.encode("a cat")
    assert encoder.prompts("a cat")[0].tolist() == expected
    assert encoder.prompts("<s>a cat")[0].count(BOS) == 1
    assert encoder.prompts("a cat</s>")[0].tolist() == [*expected, EOS]
    ((context, scored),) = encoder.pairs("a", " cat")
    assert (context + scored).tolist() == expected


PARTS = [{"type": "text", "text": "a cat"}, {"type": "text", "text": " sat"}]


@pytest.mark.parametrize(
    ("body", "content", "expected"),
    [
        ("{{ m.content }}", PARTS, "a cat sat"),
        ("{{ m.content }}", PARTS[0], "a cat"),
        ("{{ m.content }}", ["a cat", " sat"], "a cat sat"),
        ("{{ m.content | trim }}", PARTS, "a cat sat"),
        ("{{ '' + m.content }}", PARTS, "a cat sat"),
        ("{{ m.content if m.content is string }}", PARTS, "a cat sat"),
        (
            "{{ m.content if m.content is string else m.content | map(attribute='text') | join(' on') }}",
            PARTS,
            "a cat on sat",
        ),
        ("{{ m.content }}", None, ""),
        ("{{ '' + m.content }}", None, ""),
    ],
)
def test_content_reaches_the_model_as_text(tokenizer, body, content, expected):
    own = copy.deepcopy(tokenizer)
    own.chat_template = "{% for m in messages %}user:" + body + "{% endfor %}"
    (ids,) = PromptEncoder(own, VOCAB_SIZE, 256).conversations([{"role": "user", "content": content}])
    assert own.decode(ids.tolist()) == f"user:{expected}"


def test_a_part_that_is_no_text_is_refused(saying):
    with pytest.raises(ValueError, match=r"Conversation 0 has the part .*image_url.* reads only text"):
        saying([]).chat([{"role": "user", "content": [*PARTS, {"type": "image_url", "image_url": {"url": "a.png"}}]}])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("tensors", ["pt", "np", None])
def test_a_tokenizers_padded_output(tokenizer, side, tensors):
    engine = modelzoo.Engine(noisy(modelzoo.from_config({**TINY, "vocab_size": VOCAB_SIZE})), tokenizer=tokenizer)
    padding, texts = copy.deepcopy(tokenizer), ["a cat sat on the mat", "the end"]
    padding.pad_token, padding.padding_side = padding.eos_token, side
    inputs, options = padding(texts, padding=True, return_tensors=tensors), {"max_new_tokens": 3}
    expected = engine.generate(texts, **options)
    assert engine.generate(inputs, **options) == expected and engine.score(inputs) == engine.score(texts)
    singles = [padding(text, padding="max_length", max_length=9, return_tensors=tensors) for text in texts]
    assert engine.generate(singles, **options) == expected
    assert "".join(engine.stream(singles[1], **options)) == expected[1].text
    for bare in (inputs.input_ids, {"input_ids": inputs.input_ids}, list(inputs.input_ids)):
        with pytest.raises(ValueError, match=r"Prompt 1 looks padded.*whole output"):
            engine.generate(bare)


def test_only_evident_padding_is_refused(tokenizer):
    encoder = PromptEncoder(tokenizer, VOCAB_SIZE, 256, {"pad_token_id": 9})
    for rows in ([[BOS, 5, 6], [BOS, 7, 8]], [[EOS, 5, 6], [7, 8, EOS]], [[5, 9, 6], [7, 8, 6]], [[9, 9, 5], [7]]):
        assert [ids.tolist() for ids in encoder.prompts(rows)] == rows
    assert len(encoder.prompts([9, 9, 5])) == 1
    for rows in ([[5, 6, 7], [9, 5, 6]], torch.tensor([[5, 9, 9]])):
        with pytest.raises(ValueError, match="looks padded"):
            encoder.prompts(rows)
    with pytest.raises(ValueError, match="looks padded"):
        PromptEncoder(tokenizer, VOCAB_SIZE, 256).prompts(torch.tensor([[5, 6, 7], [5, 6, EOS]]))
