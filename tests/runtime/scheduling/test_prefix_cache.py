"""Shared prefixes and sliding windows spare work and memory, and change no result."""

import random

import pytest
import torch
from torch import nn

import modelzoo
from modelzoo import Engine
from modelzoo.layers import Attention, RMSNorm
from modelzoo.runtime.scheduling.block_pool import BlockGroup
from modelzoo.runtime.scheduling.scheduler import Scheduler
from tests.families import tiny_model
from tests.support import ROPE_SCHEMES, assert_follows, held_blocks, ids_tensor, random_prompts, token_logprobs

SETTINGS = {"shift": 0.0}


@pytest.fixture
def steps(monkeypatch):
    """The length of each chunk of each step."""
    lengths, schedule = [], Scheduler.schedule

    def noting(self):
        chunks = schedule(self)
        lengths.append([chunk.stop - chunk.start for chunk in chunks])
        return chunks

    monkeypatch.setattr(Scheduler, "schedule", noting)
    return lengths


def computed(steps):
    """How many tokens have run since the last time of asking."""
    total = sum(map(sum, steps))
    steps.clear()
    return total


class TestWithinACall:
    def test_a_shared_system_prompt_is_computed_once(self, model, steps):
        system, *questions = random_prompts(18, 3, 6, 1)
        prompts = [system + question for question in questions]
        results = Engine(model, block_size=4).generate(prompts, max_new_tokens=1)
        assert steps[0] == [21, 8, 3]
        assert_follows(model, prompts, results)

    def test_samples_of_one_prompt_share_it_and_its_memory(self, model, steps):
        (prompt,), engine = random_prompts(64), Engine(model)
        results = engine.generate(prompt, n=8, max_new_tokens=3, temperature=1.0, seed=0)
        assert steps[0] == [64] + [16] * 7 and engine._core.pool.groups[0].size == 3 + 8 * 2
        for result in results:
            assert result.logprobs == pytest.approx(token_logprobs(model, prompt + result.token_ids)[-3:], abs=1e-4)

    @pytest.mark.parametrize("max_batch_sequences", [1, 256])
    def test_multiple_choice_shares_the_question_but_no_scored_token(self, model, steps, max_batch_sequences):
        question, answer = random_prompts(12, 9)
        answers, engine = (
            [answer, answer, answer[:1]],
            Engine(model, block_size=4, max_batch_sequences=max_batch_sequences),
        )
        for ending, score in zip(answers, engine.score(question, answers), strict=True):
            assert score.logprobs == pytest.approx(token_logprobs(model, question + ending)[11:], abs=1e-4)
        assert computed(steps) == 20 + 12 + 4
        first, second = engine.score([question, question])
        assert first.logprobs == pytest.approx(second.logprobs, abs=1e-5) and computed(steps) == 22

    def test_equal_blocks_after_different_ones_are_not_shared(self, model):
        start, one, other, end = random_prompts(4, 4, 4, 5)
        prompts = [start + one + end, start + other + end]
        assert_follows(model, prompts, Engine(model, block_size=4).generate(prompts, max_new_tokens=2))

    @pytest.mark.parametrize("scheme", ["dynamic", "longrope"])
    def test_no_block_is_shared_across_rotary_frequencies(self, steps, scheme):
        model = tiny_model(
            rope_scaling=ROPE_SCHEMES[scheme], max_position_embeddings=32 if scheme == "dynamic" else 128
        )
        (text,) = random_prompts(50)
        prompts = [text[:length] for length in (20, 30, 41, 50, 50)]
        results = Engine(model, block_size=4).generate(prompts, max_new_tokens=1)
        assert steps[0] == [20, 10, 41, 50, 2]
        for prompt, result in zip(prompts, results, strict=True):
            best = model(ids_tensor(prompt)).logits[0, -1].log_softmax(-1).max()
            assert result.logprobs == pytest.approx([best.item()], abs=1e-4)

    def test_hooks_and_ones_own_attention_see_every_token(self, tiny, model, steps):
        class Own(Attention):
            def forward(self, *args):
                return super().forward(*args)

        with model.model.norm.register_forward_hook(lambda *_: None):
            Engine(model).generate([1] * 40, n=2, max_new_tokens=1)
        Engine.from_pretrained(tiny, parts={"attention": Own}).generate([1] * 40, n=2, max_new_tokens=1)
        assert computed(steps) == 160


class Shifted(RMSNorm):
    def forward_native(self, x):
        return super().forward_native(x) + SETTINGS["shift"]


def optimiser_step(model):
    ids = ids_tensor([1, 2, 3])
    model(ids, labels=ids).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.05, fused=True).step()


def swap_rows(model):
    weight = model.model.layers[0].mlp.down_proj.weight.data
    weight[:2] = weight[:2].flip(0)


CHANGES = {
    "optimiser step": optimiser_step,
    "in-place edit": lambda model: model.model.layers[0].self_attn.qkv_proj.weight.data.neg_(),
    "swapped rows": swap_rows,
    "norm weight": lambda model: model.model.layers[0].input_layernorm.weight.data.add_(1),
    "hook": lambda model: model.model.layers[0].register_forward_hook(lambda _, args, out: -out),
    "setting": lambda model: setattr(model.model.rotary_emb, "base", 3.0),
    "bare tensor": lambda model: model.model.rotary_emb.inv_freq.data.div_(4),
    "module": lambda model: setattr(model.model.layers[0], "mlp", nn.Identity()),
    "global": lambda model: SETTINGS.update(shift=SETTINGS["shift"] + 1),
}


class TestAcrossCalls:
    def test_by_default_nothing_is_kept(self, engine, steps):
        for _ in range(2):
            engine.generate([1] * 40, max_new_tokens=1)
            assert computed(steps) == 40

    @pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
    def test_a_conversation_computes_only_its_new_turn(self, steps, family):
        model, (history, other) = tiny_model(family), random_prompts(13, 30)
        engine = Engine(model, block_size=4, keep_prefix_cache=True)
        for turn in range(3):
            answer = [chunk.token_ids[0] for chunk in engine.stream(history, max_new_tokens=9)]
            assert steps[0][0] <= 8 or turn == 0
            assert_follows(model, [history], engine.generate(history, max_new_tokens=9))
            engine.generate(other, max_new_tokens=2)
            history += [*answer, 5, 6, 7]
            steps.clear()
        engine.reset_cache()
        engine.generate(history, max_new_tokens=1)
        assert computed(steps) == len(history)

    @pytest.mark.parametrize("keep", [False, True])
    @pytest.mark.parametrize("change", CHANGES)
    def test_a_change_is_never_answered_from_stale_blocks(self, tiny, steps, keep, change):
        model, prompts = modelzoo.from_pretrained(tiny, parts={"norm": Shifted}), random_prompts(37)
        engine = Engine(model, keep_prefix_cache=keep)
        for expected in (37, 5 if keep else 37):
            engine.generate(prompts, max_new_tokens=1)
            assert computed(steps) == expected
        CHANGES[change](model)
        assert_follows(model, prompts, engine.generate(prompts, max_new_tokens=1))
        assert computed(steps) == 37

    @pytest.mark.parametrize("keep", [False, True])
    def test_a_model_may_hold_sparse_meta_and_complex_tensors(self, model, keep):
        model.model.norm.register_buffer("pattern", torch.eye(3, device=model.device).to_sparse())
        model.model.norm.template = torch.empty(2, 3, device="meta")
        model.model.norm.phases = torch.ones(2, 3, dtype=torch.complex64, device=model.device)
        engine, prompts = Engine(model, keep_prefix_cache=keep), random_prompts(20)
        for _ in range(2):
            assert_follows(model, prompts, engine.generate(prompts, max_new_tokens=3))

    @pytest.mark.parametrize("method", ["generate", "stream"])
    def test_blocks_of_a_step_that_failed_are_not_kept(self, model, monkeypatch, method):
        engine, prompts = Engine(model, keep_prefix_cache=True), random_prompts(40)
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(engine._core.runner, "choose_tokens", lambda *_: 1 / 0)
            list(getattr(engine, method)(prompts[0]))
        assert_follows(model, prompts, engine.generate(prompts, max_new_tokens=3))
        assert not held_blocks(engine)


class TestWindows:
    def test_a_windowed_model_runs_sequences_far_longer_than_its_cache(self):
        model, prompts = tiny_model("mistral"), random_prompts(100, 3, 50)
        engine = Engine(model, block_size=2, kv_cache_tokens=12)
        results = engine.generate(prompts, max_new_tokens=40)
        assert [len(result.token_ids) for result in results] == [40] * 3
        assert_follows(model, prompts, results)
        assert engine.score(prompts)[0].logprobs == pytest.approx(token_logprobs(model, prompts[0]), abs=1e-4)
        with model.register_forward_hook(lambda *_: None), pytest.raises(ValueError, match="cache holds 12"):
            engine.generate(prompts)

    def test_windowed_layers_take_less_memory_than_full_ones(self):
        engine = Engine(tiny_model("gemma2"), block_size=4, max_batch_tokens=16)
        engine.generate(random_prompts(100, 100), max_new_tokens=100)
        assert {group.window: group.size for group in engine._core.pool.groups} == {4: 10, None: 100}

    def test_full_layers_get_the_memory_that_windowed_ones_have_no_use_for(self, monkeypatch):
        engine = Engine(tiny_model("gemma2"), max_batch_tokens=16, max_batch_sequences=2, memory_share=1)
        pool = engine._core.pool
        monkeypatch.setattr(type(modelzoo.platforms.current_platform()), "free_memory", lambda *_: 100 * 4096)
        assert [pool.reachable(group, 999) for group in pool.groups] == [16, 84]


def test_newcomers_join_a_full_batch_together(model, steps):
    Engine(model, max_batch_sequences=64).generate(random_prompts(*[2] * 72), max_new_tokens=[*range(1, 65)] + [40] * 8)
    assert [step.count(2) for step in steps if 2 in step] == [64, 4, 4]


@pytest.mark.parametrize("seed", range(40))
def test_random_traffic_gives_what_each_request_gets_alone(seed, monkeypatch):
    """Calls and streams arrive, share prefixes, crowd each other out and are cancelled."""
    rng = random.Random(seed)
    model = tiny_model(rng.choice(["llama", "mistral", "gemma2"]), **rng.choice([{}, {"sliding_window": 11}]))
    engine = Engine(
        model,
        block_size=rng.choice([1, 3, 4]),
        max_batch_tokens=rng.choice([1, 5, 16, 512]),
        max_batch_sequences=rng.choice([1, 3, 32]),
        kv_cache_tokens=rng.choice([44, 70, None]),
        keep_prefix_cache=rng.random() < 0.5,
    )
    take = BlockGroup.take

    def take_and_spoil(group, count):
        """Whoever still reads a block after it has changed hands reads NaN."""
        blocks, cache = take(group, count), engine._core.pool.cache
        for layer in cache._caches_of(group.index):
            layer.values.unflatten(0, (-1, cache.block_size))[blocks] = torch.nan
        return blocks

    monkeypatch.setattr(BlockGroup, "take", take_and_spoil)
    texts, streams = random_prompts(24, 24), []

    def new_prompt():
        return rng.choice(texts)[: rng.randint(0, 24)] + random_prompts(rng.randint(1, 4))[0]

    for _ in range(12):
        action = rng.choice(["generate", "score", "open", "read", "read", "cancel"])
        prompts = [new_prompt() for _ in range(rng.randint(1, 5))]
        if action == "generate":
            limits = [rng.randint(0, 12) for _ in prompts]
            results = engine.generate(prompts, max_new_tokens=limits, stop_token_ids=range(5))
            assert all(len(r.token_ids) == n or r.token_ids[-1] < 5 for r, n in zip(results, limits, strict=True))
            assert_follows(model, prompts, results)
            texts.append((prompts[0] + results[0].token_ids)[:24])
        elif action == "score":
            for prompt, score in zip(prompts, engine.score(prompts, [[7, 8]] * len(prompts)), strict=True):
                assert score.logprobs == pytest.approx(token_logprobs(model, [*prompt, 7, 8])[-2:], abs=1e-4)
        elif action == "open" or not streams:
            streams.append((prompts[0], engine.stream(prompts[0], max_new_tokens=12)))
        elif action == "cancel":
            streams.pop(rng.randrange(len(streams)))[1].close()
        for tokens, stream in streams:
            for _, chunk in zip(range(rng.randint(0, 3)), stream, strict=False):
                assert_follows(model, [tokens], [chunk])
                tokens += chunk.token_ids
    for _, stream in streams:
        stream.close()
    assert not held_blocks(engine)


def test_a_cache_a_tenth_of_the_size_gives_the_same_results(model):
    system, *questions = random_prompts(20, *range(1, 41))
    prompts = [system * (index % 2) + question for index, question in enumerate(questions)]
    needed = sum(len(prompt) + 30 for prompt in prompts)
    engine = Engine(model, block_size=4, kv_cache_tokens=needed // 10)
    results = engine.generate(prompts, max_new_tokens=30)
    assert all(len(result.token_ids) == 30 for result in results)
    assert_follows(model, prompts, results)
    assert not held_blocks(engine)
