"""Whatever ends a call, the engine then gives right results and holds no block."""

import gc
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress

import psutil
import pytest
import torch

import modelzoo
from modelzoo import Engine
from modelzoo.layers import PagedKVCache, RMSNorm
from tests.families import tiny_model
from tests.support import ON_GPU, assert_follows, held_blocks, random_prompts, token_logprobs, tokens_of

#: So tight that blocks are shared, kept, overwritten and taken from the youngest request.
TIGHT = {"block_size": 4, "kv_cache_tokens": 48, "max_batch_tokens": 16, "keep_prefix_cache": True}
PROMPTS = [[7] * 9 + [1, 2], [7] * 9 + [3], [4, 5, 6]]
CALLS = {
    "generate": lambda engine: engine.generate(PROMPTS, max_new_tokens=12),
    "score": lambda engine: engine.score(PROMPTS),
    "stream": lambda engine: list(engine.stream(PROMPTS[0], max_new_tokens=6, temperature=1.0)),
}


def assert_usable(engine):
    assert not held_blocks(engine)
    assert_follows(engine.model, PROMPTS, engine.generate(PROMPTS, max_new_tokens=5))
    assert not held_blocks(engine)


@contextmanager
def interrupted_at(moment):
    """Python acts on Ctrl-C as a function starts or a built-in returns. Yields a count of those moments."""
    seen = [0]

    def count(frame, event, _):
        if event in ("call", "c_return") and frame.f_globals.get("__name__", "").startswith("modelzoo"):
            seen[0] += 1
            if seen[0] == moment:
                raise KeyboardInterrupt

    sys.setprofile(count)
    try:
        yield seen
    finally:
        sys.setprofile(None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("call", CALLS)
def test_ctrl_c_at_any_moment(call):
    engine, rng = Engine(tiny_model("gemma2"), **TIGHT), random.Random(0)
    CALLS[call](engine)
    engine.reset_cache()
    with interrupted_at(None) as moments:
        CALLS[call](engine)
    interruptions = 0
    for moment in rng.sample(range(moments[0]), 60):
        engine.reset_cache()
        try:
            with interrupted_at(moment):
                CALLS[call](engine)
        except KeyboardInterrupt:
            interruptions += 1
        assert_usable(engine)
    assert interruptions > 50


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("error", [ZeroDivisionError, torch.OutOfMemoryError, MemoryError])
def test_an_error_in_a_users_layer(tiny, call, error):
    calls_left = [-1]

    class Failing(RMSNorm):
        capturable = False

        def forward_native(self, x):
            calls_left[0] -= 1
            if calls_left[0] == 0:
                raise error
            return super().forward_native(x)

    engine = Engine.from_pretrained(tiny, parts={"norm": Failing}, **TIGHT)
    calls_left[0] = 8
    with pytest.raises(error):
        CALLS[call](engine)
    assert_usable(engine)


def test_memory_runs_out_while_the_cache_grows(model, monkeypatch):
    engine, grow = Engine(model, block_size=4), PagedKVCache.grow
    stream = engine.stream(PROMPTS[0], max_new_tokens=6)
    chunks = [next(stream), next(stream)]
    with monkeypatch.context() as patches:
        patches.setattr(PagedKVCache, "grow", lambda cache, _, group: grow(cache, 1 << 48, group))
        with pytest.raises(RuntimeError, match="allocate"):
            engine.generate(random_prompts(200, 200))
    expected = engine.generate(PROMPTS[0], max_new_tokens=6)[0].token_ids
    assert [chunk.token_ids[0] for chunk in (*chunks, *stream)] == expected
    assert_usable(engine)


def test_an_error_in_the_callers_callback(engine):
    with pytest.raises(ZeroDivisionError):
        engine.generate(PROMPTS, max_new_tokens=[2, 9, 9], on_result=lambda *_: 1 / 0)
    assert_usable(engine)


def test_a_call_from_inside_a_step(engine, model):
    with model.register_forward_hook(lambda *_: engine.generate([1])), pytest.raises(RuntimeError, match="own step"):
        engine.generate([1])
    assert_usable(engine)


def test_an_abandoned_stream(engine):
    stream, never_started = engine.stream([1, 2, 3]), engine.stream([4])
    next(stream)
    assert held_blocks(engine)
    del stream, never_started
    assert_usable(engine)


def test_calls_from_several_threads(model):
    engine, prompts = Engine(model, **TIGHT), random_prompts(*range(2, 26))

    def work(prompt):
        if len(prompt) % 3 == 0:
            return engine.score(prompt)[0].logprobs
        if len(prompt) % 3 == 1:
            return engine.generate(prompt, max_new_tokens=8)[0].token_ids
        with suppress(ValueError):
            engine.generate([-1])
        next(engine.stream(prompt))
        return [chunk.token_ids[0] for chunk in engine.stream(prompt, max_new_tokens=8)]

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(work, prompts))
    alone = tokens_of(Engine(model).generate(prompts, max_new_tokens=8))
    for prompt, result, tokens in zip(prompts, results, alone, strict=True):
        assert result == (tokens if len(prompt) % 3 else pytest.approx(token_logprobs(model, prompt), abs=1e-4))
    assert_usable(engine)


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "top_p": 0.5, "repetition_penalty": 1.2}], ids=str)
@pytest.mark.parametrize("fault", ["weight", "one NaN", "one infinity", "nothing allowed"])
@torch.no_grad()
def test_logits_that_are_not_finite(engine, model, fault, options):
    def spoil(_, args, logits):
        logits = logits.clone()
        logits[..., slice(None) if fault == "nothing allowed" else 50] = values[fault]
        return logits

    values = {"one NaN": torch.nan, "one infinity": torch.inf, "nothing allowed": -torch.inf}
    weight = model.lm_head.weight
    kept = weight.clone()
    if fault == "weight":
        weight[50, 0] = torch.nan
    with model.lm_head.register_forward_hook(spoil) if fault in values else nullcontext():
        for call in (engine.generate, lambda *a, **o: next(engine.stream(*a, **o)), lambda ids, **_: engine.score(ids)):
            with pytest.raises(FloatingPointError, match="not finite"):
                call([1, 2], **options)
    weight.copy_(kept)
    assert_usable(engine)


def test_weights_that_cannot_fit_are_refused(tiny):
    sizes = {"hidden_size": 1 << 13, "intermediate_size": 1 << 16, "num_hidden_layers": 1000}
    with pytest.raises(MemoryError, match=r"The weights take [\d,.]+ GB"):
        modelzoo.from_config(tiny, device="cpu", overrides=sizes)


def test_a_soak_with_cancellations_keeps_memory_flat(monkeypatch):
    monkeypatch.setattr(
        "modelzoo.layers.dispatch.repeating._MAX_KINDS", 16
    )  # So that this table is full before we measure.
    engine, rng = Engine(tiny_model("gemma2"), kv_cache_tokens=2048, keep_prefix_cache=True), random.Random(0)
    openings = random_prompts(0, 20, 40)

    def prompts(count):
        return [rng.choice(openings) + rng.choices(range(100), k=rng.randint(1, 30)) for _ in range(count)]

    def cancel(*_):
        raise KeyboardInterrupt

    def hundred_requests():
        options = {"temperature": rng.choice([0, rng.random()]), "repetition_penalty": rng.choice([1, 1.1])}
        engine.generate(prompts(25), n=2, max_new_tokens=[rng.randint(0, 8) for _ in range(25)], **options)
        engine.score(prompts(25), prompts(25))
        for prompt in prompts(5):
            next(engine.stream(prompt, **options))
        with pytest.raises(KeyboardInterrupt):
            engine.generate(prompts(20), max_new_tokens=[rng.randint(1, 8) for _ in range(20)], on_result=cancel)

    def memory_after(rounds):
        for _ in range(rounds):
            hundred_requests()
        assert_usable(engine)
        gc.collect()
        on_device = torch.cuda.memory_allocated() if ON_GPU else 0
        return sys.getallocatedblocks(), on_device, psutil.Process().memory_info().rss

    before, after = memory_after(20), memory_after(100)
    objects, on_device, resident = (end - start for start, end in zip(before, after, strict=True))
    print(f"Growth over 10,000 requests: {objects} objects, {on_device} bytes on the device, {resident} resident")
    assert objects < 2000 and on_device < 1e5 and resident < 16e6
