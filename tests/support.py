"""What the tests share: the device, tiny checkpoints, and transformers as the reference."""

import copy
import functools
import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import modelzoo
from modelzoo.conformance import run_checks
from modelzoo.conformance.inputs import Inputs
from modelzoo.conformance.measures import TOLERANCE
from modelzoo.layers import Attention
from modelzoo.platforms import Platform, current_platform, strict, use_platform
from modelzoo.platforms.builtin import BUILTIN_PLATFORMS, CpuPlatform, CudaPlatform
from modelzoo.platforms.cpu import has_matmul_for

ROOT = Path(__file__).parents[1]
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
# The interpreter truncates to bf16 where hardware rounds.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if ON_GPU else [])]
# On a machine with no network, point this at a local copy.
SMOLLM2 = os.environ.get("MODELZOO_TEST_CHECKPOINT", "HuggingFaceTB/SmolLM2-135M-Instruct")

TINY = {
    "model_type": "llama",
    "vocab_size": 101,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "eos_token_id": None,
}

_ORIGINAL = {"original_max_position_embeddings": 32}
_LONGROPE = {"short_factor": [1 + i / 8 for i in range(8)], "long_factor": [2.0 + i for i in range(8)], **_ORIGINAL}
#: For heads of 16 features.
ROPE_SCHEMES = {
    "default": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_ORIGINAL},
    "yarn": {"rope_type": "yarn", "factor": 4.0, **_ORIGINAL},
    "yarn-mscale": {"rope_type": "yarn", "factor": 4.0, "mscale": 1.3, "mscale_all_dim": 0.7, **_ORIGINAL},
    "yarn-betas": {
        "rope_type": "yarn",
        "factor": 2.0,
        "beta_fast": 4.0,
        "beta_slow": 0.5,
        "truncate": False,
        **_ORIGINAL,
    },
    "longrope": {"rope_type": "longrope", **_LONGROPE},
    "longrope-amplitude": {"rope_type": "longrope", "attention_factor": 1.5, "factor": 4.0, **_LONGROPE},
}


def posing_as(name, device_type=DEVICE.type):
    """A built-in platform that serves tensors of another device type, with that device's memory and graphs."""
    host = CudaPlatform if device_type == "cuda" else CpuPlatform
    builtin = next(platform for platform in BUILTIN_PLATFORMS if platform.name == name)
    borrowed = {key: getattr(host, key) for key in ("asynchronous", "free_memory", "release_memory")}
    borrowed["describe"] = lambda _, device: host().describe(device)
    if device_type != "cuda" and name != "cpu":
        borrowed |= {"graph_recorder": None, "is_recording": Platform.is_recording, "max_batch_tokens": 1024}
    return type(builtin.__name__, (builtin,), {"device_type": device_type, **borrowed})()


def run_python(code, path=None, **environment):
    if path is not None:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, (str(path), os.environ.get("PYTHONPATH"))))
    return subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)


def install_stub(folder, entry_points):
    """Makes `folder` look as if a package with these entry points were installed in it."""
    (metadata := folder / "stub-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: stub\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(entry_points)


def assert_checks_pass(names, dtype):
    """These rows of `modelzoo check`. Returns their findings."""
    findings = dict(run_checks(names, DEVICE, dtype, timed=False))
    assert {name: finding.traceback or finding for name, finding in findings.items() if not finding.passed} == {}
    return findings


class QuickProducts(TorchFunctionMode):
    """The same fp32 sums, rounded once, as a CPU with no 16-bit instructions makes far more slowly by itself."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_product = function in (torch.nn.functional.linear, torch.matmul) and not kwargs
        if is_product and args[0].is_cpu and args[0].itemsize == 2 and not has_matmul_for(args[0].dtype):
            return function(*(None if x is None else x.float() for x in args)).to(args[0].dtype)
        return function(*args, **kwargs or {})


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def noisy(module, std=0.2):
    """Fresh norm weights are all equal and fresh matrices tiny, which hides mistakes."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter) * std)
    return module


def assert_close(actual, expected, dtype=None):
    tolerance = TOLERANCE[dtype or (actual[0] if isinstance(actual, tuple) else actual).dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def assert_same_gradients(layer, *inputs, extra=(), order=1):
    """The layer's gradients of that `order`, for its weights and floating inputs, are the reference path's in fp32."""
    dtype = inputs[0].dtype

    def gradients(call, layer, inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        sources = [*leaves, *layer.parameters()]
        values = tree_leaves(call(layer, *leaves, *extra))
        torch.manual_seed(1)
        for remaining in reversed(range(order)):
            total = sum((y.float() * randn(*y.shape).to(dtype)).sum() for y in values if y.requires_grad)
            values = torch.autograd.grad(total, sources, create_graph=remaining > 0, materialize_grads=True)
        return values

    with (
        torch.enable_grad(),
        strict(False) if current_platform().name == "cpu" else nullcontext(),
    ):  # It has no backward.
        actual = gradients(lambda layer, *args: layer(*args), layer, inputs)
        expected = gradients(native, copy.deepcopy(layer).float(), [x.float() for x in inputs])
    for ours, truth in zip(actual, expected, strict=True):
        assert (ours - truth).norm() <= TOLERANCE[dtype] * max(truth.norm(), 1)


def native(layer, *args, **kwargs):
    with use_platform("native"):
        return layer(*args, **kwargs)


def save_checkpoint(folder, fields, save_options=None, std=0.2):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**fields))
    noisy(model, std).save_pretrained(folder, **(save_options or {}))
    return folder


def save_tiny_llama(folder, save_options=None, **fields):
    return save_checkpoint(folder, TINY | fields, save_options)


def reference(source, dtype=torch.float32, device=DEVICE):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )
    return model.to(device).eval()


def random_prompts(*lengths, vocab_size=TINY["vocab_size"]):
    return [torch.randint(vocab_size, (length,)).tolist() for length in lengths]


def ids_tensor(*prompts):
    return torch.tensor(prompts, device=DEVICE)


@torch.no_grad()
def greedy_without_cache(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(ids_tensor(tokens)).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


@torch.no_grad()
def token_logprobs(model, tokens):
    """Of every token but the first, from one pass with no cache."""
    ids = ids_tensor(tokens)
    return model(ids).logits[0, :-1].float().log_softmax(-1).gather(-1, ids[0, 1:, None])[:, 0].tolist()


def paged_batch(layer, spans, dtype, block_size=16, pad_to=None):
    return Inputs(DEVICE, dtype, block_size).batch(layer, spans, pad_to)


def decode_batch(model, cached_lengths, pad_to=None, block_size=16):
    """One new token for each of these sequences. Their cached keys and values are random, and other slots NaN."""
    batch = Inputs(model.device, model.dtype, block_size).batch(model, [(n, 1) for n in cached_lengths], pad_to)
    batch.token_ids[: len(cached_lengths)] = torch.randint(model.config.vocab_size, (len(cached_lengths),))
    return batch


def cache_tensors(model, batch):
    caches = [batch.cache[layer] for layer in model.modules() if isinstance(layer, Attention)]
    return [stored for cache in caches for stored in (cache.keys, cache.values)]


def packed_qkv(layer, *tokens, dtype=torch.float32):
    """Strided views of one projection, as a model passes them."""
    heads = [layer.num_heads, layer.num_kv_heads, layer.num_kv_heads]
    return randn(*tokens, sum(heads), layer.head_dim, dtype=dtype).split(heads, dim=-2)


def assert_follows(model, prompts, results):
    """Each result is the model's greedy continuation, with its logprobs, as one pass with no cache finds them."""
    for prompt, result in zip(prompts, results, strict=True):
        with torch.no_grad():
            logits = model(ids_tensor(prompt + result.token_ids)).logits[0, len(prompt) - 1 : -1]
        best = logits.log_softmax(-1).max(-1)
        assert result.token_ids == best.indices.tolist()
        assert result.logprobs == pytest.approx(best.values.tolist(), abs=1e-4)


def held_blocks(engine):
    """How many of the cache's blocks are not free, once every call that has ended has given its own back."""
    pool = engine._core.in_turn(lambda: engine._core.pool)
    for group in pool.groups:
        free = [*group._blank, *group._idle, *range(group._never_used_from, group.size)]
        assert len(set(free)) == len(free) and not group._other_users.keys() & free
    return sum(group.size - group.num_free for group in pool.groups)


def tokens_of(results):
    return [result.token_ids for result in results]


def assert_error_rule(source, dtype, exact, prompts, new_tokens):
    """Our root-mean-square error is at most 1.5 times that of transformers at the same dtype."""
    engine, peer = modelzoo.Engine.from_pretrained(source, dtype=dtype), reference(source, dtype)
    explanation = modelzoo.explain(engine.model)
    assert all(not ON_GPU and "no soft cap" in choice.reason for choice in explanation.fallbacks)
    ratios = error_ratios(engine, peer, exact, prompts, new_tokens)
    assert max(ratios.values()) <= 1.5, ratios
    if current_platform().graph_recorder is not None:
        assert explanation.graph_obstacle is None


def error_ratios(engine, peer, exact, prompts, new_tokens, has_graphs=True):
    """Our root-mean-square error over that of `peer`: for the model's logits, for generating and for scoring."""
    results = engine.generate(prompts, max_new_tokens=new_tokens, temperature=1.0, seed=0, ignore_eos=True)
    assert (engine._core.runner.graphs.obstacle is None) == bool(has_graphs and current_platform().graph_recorder)
    sequences = [prompt + result.token_ids for prompt, result in zip(prompts, results, strict=True)]

    ids = torch.nn.utils.rnn.pad_sequence([ids_tensor(tokens)[0] for tokens in sequences], batch_first=True)
    lengths = torch.tensor([len(tokens) for tokens in sequences], device=DEVICE)
    remaining = lengths[:, None] - torch.arange(ids.shape[1], device=DEVICE)

    @functools.cache
    def padded_logits(model):
        with QuickProducts() if model is peer else nullcontext():
            return torch.cat([model(rows).logits.float() for rows in ids.split(16)])

    def logits(model):
        return padded_logits(model)[remaining > 0]

    def new_logprobs(model):
        every = padded_logits(model)[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
        return every[(remaining[:, 1:] > 0) & (remaining[:, 1:] <= new_tokens)].view(-1, new_tokens).cpu()

    logprobs = new_logprobs(peer), new_logprobs(exact)
    scores = engine.score(prompts, [result.token_ids for result in results])
    compared = {
        "model": (logits(engine.model), logits(peer), logits(exact)),
        "generate": (torch.tensor([result.logprobs for result in results]), *logprobs),
        "score": (torch.tensor([score.logprobs for score in scores]), *logprobs),
    }
    ratios = {path: float((a - truth).norm() / (b - truth).norm()) for path, (a, b, truth) in compared.items()}
    print(f"Times transformers' error in {engine.model.dtype}: {ratios}")
    return ratios


class PlatformLikeAGpu(CpuPlatform):
    """A GPU's rules for graphs over the CPU's kernels, which are far quicker than Triton's interpreter."""

    queues_replays = True
    graph_rows = CudaPlatform.graph_rows
