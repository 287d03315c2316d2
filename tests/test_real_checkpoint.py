"""SmolLM2, GPT-2, and on a GPU a full-size Llama, against transformers in fp32 with eager attention."""

import copy
import os

import pytest
import torch
import transformers

import modelzoo
from benchmarks.shapes import SHAPES
from modelzoo import Engine
from modelzoo.platforms import strict
from tests.support import (
    DEVICE,
    ON_GPU,
    SMOLLM2,
    assert_error_rule,
    ids_tensor,
    random_prompts,
    reference,
    token_logprobs,
)

TEXTS = [
    "The capital of France is",
    "def fibonacci(n):\n    if n < 2:\n        return n\n    return",
    "Hi",
    "Water boils at a lower temperature on a mountain, because the air above it presses down less. 山 means mountain.",
]


@pytest.fixture(autouse=True)
def no_fallback_and_no_gradients():
    with strict(), torch.no_grad():
        yield


@pytest.fixture(scope="module")
def engine():
    return Engine.from_pretrained(SMOLLM2, dtype="float32", max_batch_tokens=16)


@pytest.fixture(scope="module")
def exact():
    return reference(SMOLLM2)


@pytest.mark.download
class TestFloat32:
    @pytest.mark.parametrize("side", ["left", "right"])
    def test_padded_batches(self, engine, exact, side):
        inputs = engine.tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt").to(DEVICE)
        actual, expected = (model(**inputs).logits[inputs.attention_mask.bool()] for model in (engine.model, exact))
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
        assert torch.equal(actual.argmax(-1), expected.argmax(-1))

    def test_generate(self, engine, exact):
        for text, result in zip(TEXTS, engine.generate(TEXTS, max_new_tokens=16), strict=True):
            prompt = engine.tokenizer.encode(text)
            tokens = exact.generate(ids_tensor(prompt), max_new_tokens=16)[0].tolist()
            assert prompt + result.token_ids == tokens
            assert text + result.text == engine.tokenizer.decode(tokens, skip_special_tokens=True)
            assert result.logprobs == pytest.approx(token_logprobs(exact, tokens)[len(prompt) - 1 :], abs=1e-3)

    def test_score(self, engine, exact):
        for text, score in zip(TEXTS, engine.score(TEXTS), strict=True):
            assert score.logprobs == pytest.approx(token_logprobs(exact, engine.tokenizer.encode(text)), abs=1e-3)
        (score,) = engine.score("The capital of France is", " Paris, of course")
        expected = token_logprobs(exact, engine.tokenizer.encode("The capital of France is Paris, of course"))
        assert engine.tokenizer.decode(score.token_ids) == " Paris, of course"
        assert score.logprobs == pytest.approx(expected[-len(score.token_ids) :], abs=1e-3)

    def test_chat_and_its_stream(self, engine, exact):
        messages = [{"role": "user", "content": "Say hello."}]
        inputs = engine.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(
            DEVICE
        )
        expected = exact.generate(**inputs, max_new_tokens=20)[0, inputs.input_ids.shape[1] :].tolist()
        (result,) = engine.chat(messages, max_new_tokens=20)
        assert result.token_ids == expected
        assert "".join(engine.stream(messages, max_new_tokens=20)) == result.text


@pytest.mark.download
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.gpu)], ids=str)
def test_error_at_16_bits(engine, exact, dtype):
    assert_error_rule(SMOLLM2, dtype, exact, engine.tokenizer(TEXTS)["input_ids"], 128 if ON_GPU else 32)


@pytest.mark.gpu
def test_error_of_a_full_size_llama_saved_by_transformers(tmp_path):
    with DEVICE:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**copy.deepcopy(SHAPES["Llama-3.2-1B"])))
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * (0.2 if parameter.ndim == 1 else 0.01))
    model.bfloat16().save_pretrained(tmp_path, max_shard_size="1GB")
    del model
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    weights = sum(parameter.nbytes for parameter in modelzoo.from_pretrained(tmp_path).parameters())
    assert torch.cuda.max_memory_allocated() - before < 1.01 * weights
    assert_error_rule(
        tmp_path, torch.bfloat16, reference(tmp_path), random_prompts(1, 128, 700, vocab_size=128256), 128
    )


@pytest.mark.download
@pytest.mark.skipif("HF_HUB_OFFLINE" in os.environ, reason="needs the Hub")
def test_gpt2_gives_transformers_greedy_text():
    engine, theirs = Engine.from_pretrained("openai-community/gpt2"), reference("openai-community/gpt2")
    for text, result in zip(TEXTS, engine.generate(TEXTS, max_new_tokens=16), strict=True):
        tokens = theirs.generate(ids_tensor(engine.tokenizer.encode(text)), max_new_tokens=16)[0]
        assert text + result.text == engine.tokenizer.decode(tokens, skip_special_tokens=True)
