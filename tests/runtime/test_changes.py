"""Every step follows the model and the modes as they are at that step, and no change outlasts its end."""

import contextlib
import copy
import os
import random
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import modelzoo
from modelzoo import Engine
from modelzoo.layers import Attention, PagedKVCache, RaggedBatch, RMSNorm
from modelzoo.platforms import current_platform, use_platform
from tests.families import tiny_model
from tests.support import (
    DEVICE,
    ON_GPU,
    PlatformLikeAGpu,
    assert_follows,
    held_blocks,
    ids_tensor,
    native,
    random_prompts,
)

SETTINGS = types.SimpleNamespace(shift=0.0)


def present_shift():
    return SETTINGS.shift


class Shifted(RMSNorm):
    def forward_native(self, x):
        return super().forward_native(x) + present_shift()


class ReadsTheEnvironment(RMSNorm):
    def forward_native(self, x):
        return super().forward_native(x) + float(os.environ.get("MODELZOO_TEST_SHIFT", 0))


class Scaling(TorchFunctionMode):
    def __init__(self, function, factor=-1.5):
        super().__init__()
        self.function, self.factor = function, factor

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result * self.factor if function is self.function else result


class NegatingEmbeddings(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        return -result if operator is torch.ops.aten.embedding.default else result


def patched(namespace, name):
    original = getattr(namespace, name)
    return mock.patch.object(namespace, name, lambda *args, **kwargs: -original(*args, **kwargs))


@contextlib.contextmanager
def edited(tensor):
    """Where PyTorch does not count it. Doubling is exact, so edits may end in any order."""
    tensor.data.mul_(2)
    try:
        yield
    finally:
        tensor.data.div_(2)


@contextlib.contextmanager
def assigned(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def first(model):
    return model.model.layers[0]


#: Each gives a context manager.
EDITS = {
    "hook": lambda model: first(model).mlp.register_forward_hook(lambda _, args, out: -out),
    "hook on a block": lambda model: model.model.layers[1].register_forward_hook(lambda _, args, out: out + 0.2),
    "impure class": lambda model: assigned(first(model).post_attention_layernorm, "__class__", ReadsTheEnvironment),
    "pre-hook": lambda model: model.lm_head.register_forward_pre_hook(lambda _, args: (args[0].flip(-1),)),
    "weight": lambda model: edited(first(model).self_attn.qkv_proj.weight),
    "one row": lambda model: edited(first(model).self_attn.o_proj.weight[3]),
    "setting": lambda model: assigned(first(model).input_layernorm, "variance_epsilon", 0.5),
    "new weight": lambda model: assigned(model.model.norm, "weight", torch.nn.Parameter(-model.model.norm.weight)),
    "class": lambda model: assigned(model.model.layers[1].input_layernorm, "__class__", Shifted),
    "global": lambda model: assigned(SETTINGS, "shift", 0.7),
    "F.embedding": lambda model: patched(F, "embedding"),
    "F.silu": lambda model: patched(F, "silu"),
    "torch.rsqrt": lambda model: patched(torch, "rsqrt"),
    "Tensor.cos": lambda model: patched(torch.Tensor, "cos"),
}
MODES = {
    "mode on F.linear": lambda model: Scaling(F.linear),
    "mode on F.embedding": lambda model: Scaling(F.embedding),
    "dispatch mode": lambda model: NegatingEmbeddings(),
}
CHANGES = EDITS | MODES


@pytest.fixture(params=["own"] if ON_GPU else ["own", "like a GPU"])
def platform(request):
    with use_platform(current_platform() if request.param == "own" else PlatformLikeAGpu()):
        yield


class Decoding:
    """The model's own forward on the reference path, over a cache that is driven by hand."""

    def __init__(self, model, prompt):
        layers = [module for module in model.modules() if isinstance(module, Attention)]
        self._batch = RaggedBatch(PagedKVCache(layers, 1, 128, device=DEVICE), 128, 1, 128)
        self._model, self._new, self._cached = model, prompt, 0

    @torch.no_grad()
    def check(self, chunk):
        batch = self._batch
        batch.clear()
        batch.insert_sequence(self._new, [[0]] * len(batch.cache.windows), cached_length=self._cached)
        batch.finalize()
        assert_is_greedy(native(self._model, batch.token_ids, batch=batch).logits, chunk)
        self._new, self._cached = chunk.token_ids, self._cached + len(self._new)


def assert_is_greedy(logits, result):
    logprobs = logits.log_softmax(-1)
    chosen = logprobs.gather(-1, ids_tensor(result.token_ids).T)[:, 0].tolist()
    assert result.logprobs == pytest.approx(chosen, abs=3e-4)
    assert chosen == pytest.approx(logprobs.amax(-1).tolist(), abs=3e-4)


@torch.no_grad()
def check_call(engine, prompts, count=4):
    for prompt, result in zip(prompts, engine.generate(prompts, max_new_tokens=count), strict=True):
        logits = native(engine.model, ids_tensor(prompt + result.token_ids)).logits[0, len(prompt) - 1 : -1]
        assert_is_greedy(logits, result)


@pytest.mark.parametrize("moment", [0, 2, 4])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_for_one_token_of_a_stream(platform, change, moment):
    """The stream's steps 1 and 2 warm its graph up and record it."""
    model, (prompt,) = tiny_model(parts={"model.norm": Shifted} if change == "global" else None), random_prompts(7)
    engine, expected = Engine(model, keep_prefix_cache=True, block_size=2), Decoding(model, prompt)
    stream, tokens = engine.stream(prompt, max_new_tokens=8), prompt[:]
    for index in range(8):
        with CHANGES[change](model) if index == moment else contextlib.nullcontext():
            expected.check(chunk := next(stream))
        tokens += chunk.token_ids
    check_call(engine, [tokens])


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_for_one_call(platform, change, keep):
    model, prompts = tiny_model(parts={"model.norm": Shifted} if change == "global" else None), random_prompts(35)
    engine = Engine(model, keep_prefix_cache=keep)
    for is_changed in (True, False, True):
        with CHANGES[change](model) if is_changed else contextlib.nullcontext():
            check_call(engine, prompts)


@pytest.mark.parametrize("change", ["hook", "weight", "setting", "global"])
def test_a_change_made_by_on_result(platform, change):
    model, (opening,) = tiny_model(parts={"norm": Shifted} if change == "global" else None), random_prompts(20)
    prompts, engine = [[*opening, last] for last in range(4)], Engine(model, max_batch_sequences=1)
    for call in (lambda **options: engine.generate(prompts, max_new_tokens=5, **options), None):
        with contextlib.ExitStack() as changes:

            def on_result(index, _, changes=changes):
                if index == 0:
                    changes.enter_context(CHANGES[change](model))

            if call is None:  # The second is queued before the first is read.
                scores = engine.score(prompts, [[7, 8]] * 4, on_result=on_result)
                assert scores[2].logprobs == pytest.approx(engine.score(prompts[2], [7, 8])[0].logprobs, abs=1e-4)
            else:
                assert_follows(model, prompts[2:], call(on_result=on_result)[2:])


@pytest.mark.parametrize("rows", [1, 8, 32, 200])
@pytest.mark.parametrize("change", ["mode on F.linear", "F.silu", "torch.rsqrt"])
@torch.no_grad()
def test_the_model_itself_follows_modes_and_patches_at_any_size(change, rows):
    model, ids = tiny_model(), ids_tensor(*random_prompts(rows))
    clean = model(ids).logits
    with CHANGES[change](model):
        actual, expected = model(ids).logits, native(model, ids).logits
    assert not torch.allclose(expected, clean, atol=0.1)
    torch.testing.assert_close((actual, model(ids).logits), (expected, clean), atol=1e-4, rtol=1e-4)


def test_a_default_device_is_no_obstacle(model):
    with torch.device(DEVICE):
        explanation = modelzoo.explain(model)
    assert not explanation.fallbacks and set(explanation.fusion_obstacles.values()) == {None}
    with Scaling(F.linear):
        assert "because the mode Scaling is active" in str(modelzoo.explain(model))


def test_a_checkpointed_block_is_computed_again_under_the_same_mode():
    model, ids, gradients = tiny_model().train(), ids_tensor([1, 2, 3, 4]), []
    for model.model.gradient_checkpointing in (False, True):
        with Scaling(F.linear):
            loss = model(ids, labels=ids).loss
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("part", [Shifted, ReadsTheEnvironment])
def test_whatever_a_part_reads_is_never_stale(platform, part, monkeypatch):
    model, prompts = tiny_model(parts={"norm": part}), random_prompts(37)
    engine, expected = Engine(model, keep_prefix_cache=True), Decoding(model, prompts[0])
    stream = engine.stream(prompts[0], max_new_tokens=8)
    for index in range(8):
        monkeypatch.setattr(SETTINGS, "shift", index // 4 * 0.5)
        monkeypatch.setenv("MODELZOO_TEST_SHIFT", str(index // 4 * 0.5))
        expected.check(next(stream))
        if index in (0, 7):
            check_call(engine, prompts)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_edit_of_one_weight_is_never_answered_from_kept_blocks(dtype):
    model, (prompt,), rng = tiny_model(dtype=dtype, hidden_size=512), random_prompts(40), random.Random(0)
    engine, weight = Engine(model, keep_prefix_cache=True), first(model).self_attn.qkv_proj.weight.data
    engine.generate(prompt, max_new_tokens=1)
    for _ in range(6):
        weight[rng.randrange(len(weight)), 354] += 2  # Its place in a checksum that multiplies by sin(355) = 0.00003.
        expected = Engine(copy.deepcopy(model)).generate(prompt, max_new_tokens=1)
        assert engine.generate(prompt, max_new_tokens=1) == expected


@pytest.mark.parametrize("seed", range(40 if ON_GPU else 12))
def test_calls_streams_hooks_modes_and_edits_in_any_order(platform, seed):
    rng = random.Random(seed)
    family, parts = rng.choice(["llama", "mistral", "qwen2_moe"]), rng.choice([None, None, {"model.norm": Shifted}])
    model, texts = tiny_model(family, parts=parts), random_prompts(20, 20)
    limits = {"block_size": rng.choice([1, 4]), "max_batch_tokens": rng.choice([7, 256])}
    engine = Engine(model, keep_prefix_cache=rng.random() < 0.6, **limits)
    edits, streams = {}, []

    def prompt():
        return rng.choice(texts)[: rng.randint(0, 40)] + random_prompts(rng.randint(1, 3))[0]

    def read():
        tokens, stream, expected = entry = rng.choice(streams)
        for _ in range(rng.randint(1, 5)):
            if (chunk := next(stream, None)) is None:
                return streams.remove(entry)
            expected.check(chunk)
            tokens += chunk.token_ids
        texts.append(tokens[:])

    try:
        for _ in range(40):
            action = rng.choice(["edit", "undo", "undo", "generate", "score", "open", "read", "read", "read"])
            if action == "edit" and (name := rng.choice(list(EDITS))) not in edits:
                edits[name] = contextlib.ExitStack()
                edits[name].enter_context(EDITS[name](model))
            elif action == "undo" and edits:
                edits.pop(rng.choice(list(edits))).close()
            with MODES[rng.choice(list(MODES))](model) if rng.random() < 0.15 else contextlib.nullcontext():
                if action == "generate":
                    check_call(engine, [prompt() for _ in range(rng.randint(1, 3))], rng.randint(1, 6))
                elif action == "score":
                    (score,) = engine.score(tokens := prompt(), [7, 8])
                    logits = native(model, ids_tensor([*tokens, 7])).logits[0, -2:].log_softmax(-1)
                    assert score.logprobs == pytest.approx([logits[0, 7].item(), logits[1, 8].item()], abs=3e-4)
                elif action == "open" or (action == "read" and not streams):
                    tokens = prompt()
                    streams.append((tokens[:], engine.stream(tokens, max_new_tokens=14), Decoding(model, tokens)))
                elif action == "read":
                    read()
    finally:
        for edit in edits.values():
            edit.close()
    for _, stream, _ in streams:
        stream.close()
    assert not held_blocks(engine)
