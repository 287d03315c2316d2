import json
import shutil

import pytest
import torch
import transformers

from modelzoo import Engine
from modelzoo.runtime.execution.sampler import token_at
from modelzoo.runtime.requests.options import resolve
from tests.support import (
    DEVICE,
    greedy_without_cache,
    ids_tensor,
    randn,
    random_prompts,
    reference,
    token_logprobs,
    tokens_of,
)

WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_k": 5000},
        {"top_p": 0.8},
        {"top_p": 0.0},
        {"min_p": 0.1},
        {"temperature": 2.0, "top_k": 20, "top_p": 0.7, "min_p": 0.3},
    ],
    ids=str,
)
def test_draws_have_transformers_distribution(options):
    logits, draws = 2 * randn(1, 300), 20_000
    expected = logits
    for name, value in options.items():
        expected = WARPERS[name](value)(None, expected)
    expected = expected.softmax(-1)[0]
    # Evenly spread numbers, with both ends of the range, give each token its share to within a draw or two.
    uniforms = torch.arange(draws, device=DEVICE) * (2**31 - 1) // (draws - 1)
    shares = (
        token_at(uniforms, logits.expand(draws, -1), resolve(options, {}, 1).params).bincount(minlength=300) / draws
    )
    torch.testing.assert_close(shares, expected, atol=2.5 / draws, rtol=0)
    assert not shares[expected == 0].any()


def test_a_vanishing_temperature_is_greedy(engine):
    results = [engine.generate([1, 2], max_new_tokens=8, temperature=temperature) for temperature in (0, 1e-300)]
    assert results[0] == results[1]


def test_repetition_penalty_matches_transformers(engine, tiny):
    prompts = random_prompts(30, 4)
    for prompt, result in zip(
        prompts, engine.generate(prompts, max_new_tokens=25, repetition_penalty=1.8), strict=True
    ):
        expected = reference(tiny).generate(ids_tensor(prompt), max_new_tokens=25, repetition_penalty=1.8)
        assert prompt + result.token_ids == expected[0].tolist()


def test_logprobs_are_the_models_own(engine, model):
    (result,) = engine.generate([7, 8], max_new_tokens=9, temperature=3.0, top_k=9, repetition_penalty=2.0)
    assert result.logprobs == pytest.approx(token_logprobs(model, [7, 8, *result.token_ids])[1:], abs=1e-4)


def test_a_seed_fixes_a_request_whatever_its_neighbours(engine):
    first, second = random_prompts(4, 9)
    options = {"max_new_tokens": 12, "temperature": 1.0}
    alone = tokens_of(engine.generate(first, n=3, seed=5, **options))
    assert len(set(map(tuple, alone))) == 3
    together = tokens_of(engine.generate([second, first, first], n=3, seed=[None, 5, 6], **options))
    assert together[3:6] == alone != together[6:]


def test_without_a_seed_torchs_generator_decides(engine):
    def sample(seed):
        torch.manual_seed(seed)
        return tokens_of(engine.generate([1], n=2, max_new_tokens=12, temperature=1.0))

    assert sample(1) == sample(1) != sample(2)


def test_stop_tokens_come_from_the_generation_config(tiny, model, tmp_path):
    prompts = random_prompts(3, 5)
    free = [greedy_without_cache(model, prompt, 12) for prompt in prompts]
    stops = [free[0][3], free[1][6]]
    folder = shutil.copytree(tiny, tmp_path / "copy")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops, "max_new_tokens": 12}))
    engine = Engine.from_pretrained(folder)

    expected = [tokens[: min(map(tokens.index, set(stops) & set(tokens))) + 1] for tokens in free]
    assert [(r.token_ids, r.finish_reason) for r in engine.generate(prompts)] == [(e, "stop") for e in expected]
    assert tokens_of(engine.generate(prompts, ignore_eos=True)) == free
    assert tokens_of(engine.generate(prompts, ignore_eos=True, stop_token_ids=stops)) == expected


@pytest.mark.parametrize(
    ("defaults", "options", "expected"),
    [
        ({}, {}, (0, 1)),
        ({"temperature": 0.6, "top_p": 0.9}, {}, (0, 0.9)),
        ({"do_sample": True, "temperature": 0.6, "top_p": 0.9}, {}, (0.6, 0.9)),
        ({"do_sample": True, "temperature": 0.6}, {"temperature": 0, "top_p": None}, (0, 1)),
        ({"do_sample": True}, {}, (1, 1)),
        ({}, {"top_p": 0.5}, (1, 0.5)),
    ],
)
def test_defaults(defaults, options, expected):
    rules = resolve(options, defaults, 1).params
    assert (rules.temperature, rules.top_p) == expected


def test_defaults_that_are_not_applied_are_reported(model, caplog):
    model.generation_config |= {"no_repeat_ngram_size": 3, "num_beams": 1}
    Engine(model)
    assert "sets no_repeat_ngram_size, which" in caplog.text
