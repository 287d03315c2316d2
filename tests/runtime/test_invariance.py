"""Under batch invariance, a token's log-probability has the same bits however it comes to be computed."""

import random

import peft
import pytest
import torch

import modelzoo
from benchmarks.shapes import SHAPES
from modelzoo import Engine, layers
from modelzoo.conformance.families import FAMILY_OPTIONS
from modelzoo.layers import FallbackError
from modelzoo.platforms import batch_invariant, use_platform
from tests.families import tiny_model
from tests.support import DEVICE, ON_GPU, ROPE_SCHEMES, assert_follows, ids_tensor, noisy, posing_as, threads

SAMPLING = {"temperature": 1.0, "seed": 0, "ignore_eos": True}


@pytest.fixture(autouse=True)
def _uneven_threads():
    with threads(3):
        yield


def assert_invariant(model, compositions, longest=60, count=12, copies=1):
    """Each prompt alone, and then in random company, order, chunks and caches, both generated and scored."""
    rng, vocabulary = random.Random(0), range(model.config.vocab_size)
    opening = rng.choices(vocabulary, k=longest)
    lengths = [1, longest, *(rng.randint(2, longest) for _ in range(count - 2))]
    prompts = [opening[: (shared := rng.choice((0, n // 2)))] + rng.choices(vocabulary, k=n - shared) for n in lengths]
    engine = Engine(model, batch_invariant=True, progress=False)
    alone = [engine.generate(prompt, max_new_tokens=rng.randint(1, 20), **SAMPLING)[0] for prompt in prompts]
    assert len({logprob for result in alone for logprob in result.logprobs}) > count

    for _ in range(compositions):
        members = rng.choices(range(count), k=rng.randint(1, rng.choice((4, count, count * copies))))
        limits = {
            "max_batch_tokens": rng.choice((rng.randint(longest // 20, longest), longest * count)),
            "max_batch_sequences": rng.choice((3, 256)),
            "kv_cache_tokens": rng.choice((2 * longest + 64, 32 * longest)),
            "block_size": rng.choice((16, 16, 5)),
        }
        engine = Engine(model, batch_invariant=True, progress=False, **limits)
        batch, expected = [prompts[i] for i in members], [alone[i] for i in members]
        generated = engine.generate(batch, max_new_tokens=[len(result.token_ids) for result in expected], **SAMPLING)
        assert generated == expected, limits
        scores = engine.score(batch, [result.token_ids for result in expected])
        assert [score.logprobs for score in scores] == [result.logprobs for result in expected], limits
    return prompts, alone


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("family", FAMILY_OPTIONS)
def test_every_family(family, dtype):
    assert_invariant(tiny_model(family, dtype), compositions=5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "changes"), [("Llama-3.2-1B", {}), ("Qwen1.5-MoE-A2.7B", {}), ("gemma-2-2b", {"sliding_window": 150})]
)
def test_two_hundred_compositions_at_published_widths(shape, changes):
    fields = {name: value for name, value in SHAPES[shape].items() if name != "layer_types"}
    model = noisy(modelzoo.from_config(fields | changes | {"num_hidden_layers": 2}, dtype=torch.bfloat16), 0.02)
    assert_invariant(model, compositions=200, longest=700, count=24, copies=8)


def test_without_the_switch_the_bits_do_vary(monkeypatch):
    monkeypatch.setattr(modelzoo.runtime.core, "batch_invariant", lambda: batch_invariant(False))
    with pytest.raises(AssertionError):
        assert_invariant(tiny_model(), compositions=5)


@pytest.mark.parametrize("scheme", ["dynamic", "longrope"])
def test_frequencies_that_follow_the_length(scheme):
    rope = {"rope_parameters": {**ROPE_SCHEMES[scheme], "rope_theta": 1e4}, "max_position_embeddings": 32}
    if scheme == "longrope":
        rope["max_position_embeddings"] = 128
    assert_invariant(tiny_model(**rope), compositions=4)


def test_subclasses_and_adapters():
    def over_native(cls):
        return type("Own", (cls,), {"forward_native": lambda self, *args: cls.forward_native(self, *args) * 1.5})

    slots = {
        "norm": layers.RMSNorm,
        "linear": layers.Linear,
        "attention": layers.Attention,
        "*.experts": layers.Experts,
    }
    assert_invariant(tiny_model("qwen2_moe", parts={key: over_native(cls) for key, cls in slots.items()}), 3)
    adapted = peft.get_peft_model(tiny_model(), peft.LoraConfig(target_modules=["qkv_proj", "down_proj"]))
    assert_invariant(noisy(adapted), 3)


@pytest.mark.parametrize("family", ["llama", "qwen2_moe", "gemma2", "gpt2"])
@pytest.mark.parametrize("kernel_set", ["triton"] if ON_GPU else ["triton", "cpu"])
def test_the_results_are_right(family, kernel_set, request):
    if kernel_set == "triton":
        request.getfixturevalue("triton_platform")
    model, prompts = tiny_model(family), [[1], list(range(40))]
    results = Engine(model, batch_invariant=True, max_batch_tokens=25, block_size=2).generate(prompts, max_new_tokens=3)
    with use_platform("native"):
        assert_follows(model, prompts, results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("family", ["llama", "qwen2_moe", "gemma2", "gpt2"])
def test_a_training_pass_gives_the_engines_bits_in_any_layout(family, dtype):
    model = tiny_model(family, dtype)
    first, second = [5, *range(90, 20, -1)], [7, 8, 9, 1, 4, 6, 2]
    expected = [score.logprobs for score in Engine(model, batch_invariant=True).score([first, second])]
    gap = [0] * (len(first) - len(second))
    at_first, at_second = (list(range(len(tokens))) for tokens in (first, second))

    def logprobs(ids, **layout):
        with batch_invariant():
            out = model(ids := ids_tensor(*ids), **{name: ids_tensor(*rows) for name, rows in layout.items()})
            values = out.token_logprobs(torch.arange(ids.numel(), device=DEVICE), ids.roll(-1, 1).flatten()).logprobs
        assert values.requires_grad
        return values.view(ids.shape).tolist()

    assert logprobs([first])[0][:-1] == expected[0]
    mask = [[1] * len(first), gap + [1] * len(second)]
    padded = logprobs([first, gap + second], attention_mask=mask, position_ids=[at_first, gap + at_second])
    assert [padded[0][:-1], padded[1][len(gap) : -1]] == expected
    (packed,) = logprobs([second + first], position_ids=[at_second + at_first])
    assert [packed[len(second) : -1], packed[: len(second) - 1]] == expected


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["qwen2_moe", "gemma2", "gpt2"])
def test_gradients_are_the_ordinary_ones(family, checkpointing):
    model, ids = tiny_model(family), ids_tensor([1, 2, 3, 4, 5, 6], [0, 0, 7, 8, 9, 3])
    model.model.gradient_checkpointing = checkpointing

    def gradients(enabled):
        with batch_invariant(enabled):
            loss = model(ids, attention_mask=(ids > 0).long(), labels=ids).loss
        return torch.autograd.grad(loss, list(model.parameters()))

    torch.testing.assert_close(gradients(True), gradients(False), atol=1e-4, rtol=1e-4)


def test_graphs_and_kept_prefixes_do_not_cross_the_switch():
    model, prompt = tiny_model(), list(range(50))
    engine = Engine(model, keep_prefix_cache=True)
    engine.generate(prompt, max_new_tokens=6)
    with batch_invariant():
        results = engine.generate(prompt, max_new_tokens=6)
    assert results == Engine(model, batch_invariant=True).generate(prompt, max_new_tokens=6)


def test_what_cannot_be_invariant_is_refused():
    model = tiny_model("mistral")
    with use_platform(posing_as("npu")), pytest.raises(ValueError, match="npu platform has no batch-invariant"):
        Engine(model, batch_invariant=True)
    engine = Engine(model, batch_invariant=True)
    with use_platform("native"), pytest.raises(ValueError, match="reference path is forced"):
        engine.score([1, 2])
    with batch_invariant(), pytest.raises(ValueError, match="Padding inside a sequence"):
        model(ids_tensor([1] * 6), attention_mask=ids_tensor([1, 1, 0, 1, 1, 1]))
    with pytest.raises(FallbackError, match=r"cannot be batch-invariant.*float64"):
        Engine(model.double(), batch_invariant=True).score([1, 2])
