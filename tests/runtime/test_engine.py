import gc
import itertools
import random
import weakref
from unittest import mock

import pytest
import torch

import modelzoo
from modelzoo import Engine
from modelzoo.checkpoint.tokenizer import byte_tokenizer
from modelzoo.models import LlamaBlock, LlamaForCausalLM
from modelzoo.runtime.requests.prompts import PromptEncoder, PromptError
from modelzoo.runtime.scheduling.block_manager import BlockManager
from modelzoo.runtime.scheduling.scheduler import Scheduler
from tests.support import (
    ON_GPU,
    ROPE_SCHEMES,
    TINY,
    assert_follows,
    greedy_without_cache,
    held_blocks,
    ids_tensor,
    random_prompts,
    reference,
    save_tiny_llama,
    token_logprobs,
    tokens_of,
)


class TestBatching:
    @pytest.mark.parametrize("seed", range(25))
    def test_any_limits_give_transformers_greedy_tokens(self, model, tiny, seed):
        rng = random.Random(seed)
        engine = Engine(
            model,
            block_size=rng.choice([1, 3, 16]),
            max_batch_tokens=rng.choice([1, 7, 32, 512]),
            max_batch_sequences=rng.choice([1, 3, 256]),
            kv_cache_tokens=rng.choice([60, 100, None]),
        )
        prompts = random_prompts(*(rng.randint(1, 40) for _ in range(rng.randint(1, 9))))
        limits = [rng.randint(0, 20) for _ in prompts]
        results = engine.generate(prompts, max_new_tokens=limits)
        assert [(len(r.token_ids), r.finish_reason, r.text) for r in results] == [(n, "length", None) for n in limits]
        assert_follows(reference(tiny), prompts, results)
        assert not held_blocks(engine)

    def test_a_narrow_model_takes_larger_steps_on_a_gpu(self, model, tiny):
        prompts, sizes = random_prompts(*[200] * 90), []
        with model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0]))):
            results = Engine(model).generate(prompts, max_new_tokens=2)
        assert max(sizes) == (16384 if ON_GPU else 1024)
        assert_follows(reference(tiny), prompts[::9], results[::9])

    def test_through_the_triton_kernels(self, model, tiny, kernels):
        prompts = random_prompts(1, 20, 7)
        assert_follows(reference(tiny), prompts, Engine(model, max_batch_tokens=16).generate(prompts, max_new_tokens=4))

    @pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "seed": 1, "repetition_penalty": 1.5}], ids=str)
    def test_preemption_changes_nothing(self, model, options, monkeypatch):
        preempted, preempt = [], Scheduler._preempt_youngest
        monkeypatch.setattr(Scheduler, "_preempt_youngest", lambda self: preempted.append(preempt(self)))
        prompts = random_prompts(5, 9, 3, 6)
        roomy = Engine(model).generate(prompts, max_new_tokens=30, **options)
        assert not preempted
        tight = Engine(model, block_size=4, kv_cache_tokens=48).generate(prompts, max_new_tokens=30, **options)
        assert preempted
        assert tokens_of(tight) == tokens_of(roomy)

    @pytest.mark.parametrize("scheme", ["dynamic", "longrope"])
    def test_length_dependent_rope_follows_each_sequence_alone(self, tmp_path, scheme):
        folder = save_tiny_llama(
            tmp_path,
            rope_parameters={**ROPE_SCHEMES[scheme]},
            max_position_embeddings=32 if scheme == "dynamic" else 128,
        )
        prompts = random_prompts(5, 27, 50, 29)
        engine = Engine.from_pretrained(folder, max_batch_tokens=9, block_size=4, kv_cache_tokens=76)
        results, scores = engine.generate(prompts, max_new_tokens=12), engine.score(prompts)
        for prompt, result, score in zip(prompts, results, scores, strict=True):
            options = {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
            expected = reference(folder).generate(ids_tensor(prompt), **options)
            assert result.logprobs == pytest.approx(
                torch.cat(expected.logits).log_softmax(-1).amax(-1).tolist(), abs=1e-4
            )
            assert score.logprobs == pytest.approx(token_logprobs(reference(folder), prompt), abs=1e-4)

    def test_windowed_and_full_layers_together(self, model, engine):
        engine.generate([1, 2], max_new_tokens=3)
        model.model.layers[1].self_attn.attn.sliding_window = 4
        prompts = random_prompts(2, 21)
        assert_follows(model, prompts, engine.generate(prompts, max_new_tokens=15))

    def test_a_block_that_runs_twice_has_two_caches(self, tiny):
        class Looped(LlamaBlock):
            def forward(self, hidden, *context):
                return super().forward(super().forward(hidden, *context), *context)

        model, prompts = modelzoo.from_pretrained(tiny, parts={"block": Looped}), random_prompts(3, 11)
        assert_follows(model, prompts, Engine(model).generate(prompts, max_new_tokens=8))


class TestScoring:
    @pytest.mark.parametrize("limits", [{}, {"max_batch_tokens": 7, "block_size": 2, "kv_cache_tokens": 40}], ids=str)
    def test_prompts(self, model, tiny, limits):
        prompts = random_prompts(30, 1, 2, 17, 1)
        for prompt, score in zip(prompts, Engine(model, **limits).score(prompts), strict=True):
            expected = token_logprobs(reference(tiny), prompt)
            assert score.token_ids == prompt[1:]
            assert score.logprobs == pytest.approx(expected, abs=1e-4)
            assert score.total == pytest.approx(sum(expected), abs=1e-3)
            assert score.normalized == pytest.approx(sum(expected) / max(len(expected), 1), abs=1e-4)

    def test_continuations(self, model):
        (prompt,) = random_prompts(12)
        best = greedy_without_cache(model, prompt, 6)
        endings = [best, [*best[:5], (best[5] + 1) % 100], best[:1], []]
        scores = Engine(model, max_batch_tokens=5).score(prompt, endings)
        assert [score.is_greedy for score in scores] == [True, False, True, True]
        for ending, score in zip(endings, scores, strict=True):
            assert score.logprobs == pytest.approx(token_logprobs(model, prompt + ending)[11:], abs=1e-4)

    @pytest.mark.parametrize("limits", [{}, {"max_batch_tokens": 5, "kv_cache_tokens": 32}], ids=str)
    def test_one_token_answers_share_one_pass(self, model, limits, monkeypatch):
        question, other = random_prompts(20, 20)
        (best,) = greedy_without_cache(model, question, 1)
        pairs = [(question, [0]), (other, [0]), (question, [best]), (question, [0]), (question, [1, 2])]
        started, start = [], BlockManager.start
        monkeypatch.setattr(
            BlockManager, "start", lambda self, request: started.append(request) or start(self, request)
        )
        scores = Engine(model, **limits).score(*zip(*pairs, strict=True))
        assert len(set(started)) == 3 and [scores[index].is_greedy for index in (0, 2)] == [best == 0, True]
        for (prompt, ending), score in zip(pairs, scores, strict=True):
            assert score.logprobs == pytest.approx(token_logprobs(model, prompt + ending)[19:], abs=1e-4)

    def test_a_continuation_may_end_just_past_the_context(self, model, engine):
        (tokens,) = random_prompts(257)
        expected = model(ids_tensor(tokens[:-1])).logits[0, -1].log_softmax(-1)[tokens[-1]].item()
        assert engine.score(tokens[:250], tokens[250:])[0].logprobs[-1] == pytest.approx(expected, abs=1e-4)


def test_results_are_handed_over_as_they_finish(engine):
    seen, prompts = {}, random_prompts(4, 9, 1)
    results = engine.generate(prompts, max_new_tokens=[9, 2, 0], n=2, on_result=seen.__setitem__)
    assert list(seen) == [4, 5, 2, 3, 0, 1] and seen == dict(enumerate(results))
    seen.clear()
    scores = engine.score(prompts, on_result=seen.__setitem__)
    assert seen == dict(enumerate(scores))


class TestUsersCode:
    def test_hooks_see_every_token_once_with_no_padding(self, model, engine):
        shapes = []
        engine.generate(random_prompts(3, 4, 2), max_new_tokens=5)
        model.model.layers[1].register_forward_hook(lambda _, args, out: shapes.append(tuple(out.shape)))
        engine.generate(random_prompts(3, 4, 2), max_new_tokens=[4, 4, 2])
        assert shapes == [(rows, TINY["hidden_size"]) for rows in (9, 3, 2, 2)]

    def test_a_hook_sees_the_question_of_each_one_token_answer(self, model, engine):
        rows = []
        model.model.layers[1].register_forward_hook(lambda _, args, out: rows.append(len(out)))
        engine.score(random_prompts(20), [[1], [2], [3]])
        assert sum(rows) == 3 * 20

    def test_a_model_subclass_that_edits_logits_is_followed(self, model):
        class Biased(LlamaForCausalLM):
            def forward(self, *args, **kwargs):
                output = super().forward(*args, **kwargs)
                output.logits = -output.logits
                return output

        model.__class__, prompts = Biased, random_prompts(6)
        assert_follows(model, prompts, Engine(model).generate(prompts, max_new_tokens=5))
        assert Engine(model).score(prompts)[0].logprobs == pytest.approx(token_logprobs(model, prompts[0]), abs=1e-4)

    def test_a_live_engine_follows_changes_to_the_model(self, model, engine):
        prompts = random_prompts(4, 6)
        block = model.model.layers[0]
        for change in (
            lambda: None,
            lambda: block.mlp.down_proj.weight.data.mul_(2),
            lambda: setattr(block.mlp.down_proj.weight, "data", -block.mlp.down_proj.weight.data),
            lambda: setattr(block.input_layernorm, "variance_epsilon", 1.0),
            lambda: setattr(model.model.rotary_emb, "base", 20.0),
            lambda: model.model.layers.append(model.model.layers.pop(0)),
            lambda: model.model.layers.pop(0),
            model.double,
            model.float,
        ):
            change()
            assert_follows(model, prompts, engine.generate(prompts, max_new_tokens=6))


class TestMemory:
    def test_the_cache_starts_empty_and_grows_with_the_work(self, model, monkeypatch):
        monkeypatch.setattr("modelzoo.runtime.scheduling.block_manager._EXPECTED_NEW_TOKENS", 2)
        engine, prompts = Engine(model, block_size=4), random_prompts(5, 3)
        cache = engine._core.pool.cache
        assert cache.num_blocks == [0]
        assert_follows(model, prompts, engine.generate(prompts, max_new_tokens=60))
        assert 32 <= cache.num_blocks[0] <= 48

    def test_it_stops_at_its_share_of_free_memory(self, model, monkeypatch):
        engine = Engine(model, memory_share=0.5)
        cache = engine._core.pool.cache
        platform = type(modelzoo.platforms.current_platform())
        monkeypatch.setattr(platform, "free_memory", lambda *_: (8 - cache.num_blocks[0]) * cache.bytes_per_block(0))
        prompts = random_prompts(*[30] * 6)
        assert_follows(model, prompts, engine.generate(prompts, max_new_tokens=10))
        assert cache.num_blocks == [4]

    @pytest.mark.parametrize("release", ["del", "reset_cache"])
    def test_it_is_given_back(self, model, release):
        engine = Engine(model)
        first = engine.generate([1, 2], max_new_tokens=5)
        cache = weakref.ref(engine._core.pool.cache)
        gc.disable()
        try:
            if release == "del":
                del engine
            else:
                engine.reset_cache()
                assert engine.generate([1, 2], max_new_tokens=5) == first
            assert cache() is None
        finally:
            gc.enable()


class TestStreams:
    def test_a_stream_is_generate_token_by_token(self, engine):
        options = {"max_new_tokens": 9, "temperature": 0.9, "seed": 4}
        (whole,), chunks = engine.generate([4, 5], **options), list(engine.stream([4, 5], **options))
        assert [chunk.token_ids[0] for chunk in chunks] == whole.token_ids
        assert [chunk.logprobs[0] for chunk in chunks] == whole.logprobs
        assert [chunk.finish_reason for chunk in chunks] == [None] * 8 + ["length"]

    @pytest.mark.parametrize("kv_cache_tokens", [32, None])
    def test_a_paused_stream_survives_other_calls(self, model, kv_cache_tokens):
        engine, (prompt, other) = Engine(model, block_size=4, kv_cache_tokens=kv_cache_tokens), random_prompts(9, 25)
        tokens = []
        for index, chunk in enumerate(engine.stream(prompt, max_new_tokens=10)):
            tokens += chunk.token_ids
            if index % 3 == 1:
                assert_follows(model, [other], engine.generate(other, max_new_tokens=6))
            if index == 5:
                engine.reset_cache()
        assert tokens == greedy_without_cache(model, prompt, 10)

    def test_a_stream_closed_during_another_call_gives_way(self, model):
        engine = Engine(model, block_size=4, kv_cache_tokens=32)
        stream = engine.stream([1] * 20)
        next(stream)
        with model.register_forward_hook(lambda *_: stream.close()):
            assert len(engine.generate([1], max_new_tokens=30)[0].token_ids) == 30


class TestBadInputLeavesTheEngineUsable:
    @pytest.fixture
    def engine(self, model):
        engine = Engine(model, kv_cache_tokens=64)
        yield engine
        assert_follows(model, [[1, 2]], engine.generate([1, 2], max_new_tokens=4))
        assert not held_blocks(engine)

    @pytest.mark.parametrize("method", ["generate", "score", "stream"])
    @pytest.mark.parametrize(
        ("prompt", "message"),
        [
            ([1, 101], "token id 101, outside the vocabulary of 101"),
            ([-1], "token id -1"),
            ([], "is empty"),
            ("", "is empty"),
            ([1.5], "integer token ids"),
            (None, "integer token ids"),
            (b"bytes", "integer token ids"),
            ("text", "needs a tokenizer"),
            ([1] * 257, "257 tokens.* context length is 256"),
            ([1] * 65, "65 tokens.* cache holds 64"),
        ],
        ids=lambda value: str(value)[:20],
    )
    def test_prompts(self, engine, method, prompt, message):
        with pytest.raises((TypeError, ValueError), match=message):
            getattr(engine, method)(prompt if method == "stream" else [[1, 2], prompt])

    @pytest.mark.parametrize(
        "options",
        [
            {"temprature": 1},
            {"temperature": -1},
            {"temperature": float("nan")},
            {"top_p": 1.5},
            {"top_k": 0.5},
            {"min_p": "0.1"},
            {"repetition_penalty": 0},
            {"max_new_tokens": -1},
            {"max_new_tokens": [1, 2]},
            {"n": 0},
            {"stop": ""},
            {"seed": 1.5},
        ],
        ids=str,
    )
    def test_options(self, engine, options):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            engine.generate([1], **options)

    def test_generation_ends_at_the_limits(self, engine, model):
        assert len(engine.generate([1] * 60, max_new_tokens=99)[0].token_ids) == 4
        (result,) = Engine(model).generate([1] * 250, max_new_tokens=99)
        assert (len(result.token_ids), result.finish_reason) == (6, "length")
        assert engine.generate([]) == engine.score([]) == []

    def test_an_error_says_which_prompt(self, engine):
        with pytest.raises(PromptError, match="Continuation 2 has the token id 999") as caught:
            engine.score([1], [[2], [3], [999]])
        assert caught.value.index == 2

    def test_limits_are_met_before_the_work_is(self, engine, model, monkeypatch):
        with pytest.raises(ValueError, match="10,000,000 requests at most"):
            engine.generate([1], n=10**12)
        with pytest.raises(ValueError, match="block_size is 1,000,000,000, and the limit"):
            Engine(model, block_size=10**9)
        for name in ("MAX_REQUESTS", "MAX_TOKENS"):
            monkeypatch.setattr(f"modelzoo.runtime.requests.prompts.{name}", 1000)
        with pytest.raises(ValueError, match="1,000 requests at most"):
            engine.generate(itertools.repeat([1]))
        with pytest.raises(PromptError, match="context length"):
            engine.generate([itertools.repeat(1)])

    def test_a_huge_text_is_refused_before_it_is_all_tokenized(self, model):
        tokenizer = mock.Mock(wraps=byte_tokenizer())
        with pytest.raises(PromptError, match="tokens or more, but the model's context length is 256"):
            PromptEncoder(tokenizer, 256, 256).prompts("word " * 10**7)
        assert sum(len(text) for call in tokenizer.call_args_list for text in call.args[0]) < 10**5
