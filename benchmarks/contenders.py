"""Timing a workload through modelzoo's engine and through transformers, by the wall clock."""

import copy
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.timing import seconds, synchronize
from benchmarks.workloads import Workload
from modelzoo import Engine
from modelzoo.models import CausalLM
from modelzoo.runtime.options import Options

#: Padded `generate` holds every prompt's activations at once, and 256 long ones do not fit beside a large model.
_PEER_BATCH_ELEMENTS = 1 << 19


@contextmanager
def _native_norms(model: CausalLM) -> Iterator[None]:
    """Within the block, each norm is of a subclass that has only a `forward_native`."""

    def subclass(builtin: Any) -> type:
        return type("Native", (builtin,), {"forward_native": lambda self, x: builtin.forward_native(self, x)})

    classes = {module: type(module) for module in model.modules() if getattr(module, "slot", None) == "norm"}
    subclasses = {builtin: subclass(builtin) for builtin in set(classes.values())}
    for module, builtin in classes.items():
        module.__class__ = subclasses[builtin]
    yield
    for module, builtin in classes.items():
        module.__class__ = builtin


def engine_seconds(model: CausalLM, workload: Workload) -> float:
    with _native_norms(model) if workload.native_norms else nullcontext():
        return _engine_seconds(model, workload)


def _engine_seconds(model: CausalLM, workload: Workload) -> float:
    prompts = workload.prompts(model.config.vocab_size)

    def run(engine: Engine, new_tokens: int) -> None:
        options: Options = {**workload.sampling, "max_new_tokens": new_tokens, "ignore_eos": True}
        results = engine.generate(prompts, **options)
        assert all(len(result.token_ids) == new_tokens for result in results)

    if workload.kind == "offline":
        # A new engine each time, so that taking the cache and recording graphs count. Kernels are compiled by then.
        return seconds(lambda: run(Engine(model, progress=False), workload.new_tokens), 1)
    engine = Engine(model, progress=False)
    whole = seconds(lambda: run(engine, workload.new_tokens))
    return whole - seconds(lambda: run(engine, 1)) if workload.kind == "decode" else whole


def transformers_model(fields: dict[str, Any], device: torch.device, dtype: torch.dtype) -> Any:
    config = transformers.AutoConfig.for_model(**copy.deepcopy(fields)).get_text_config()
    config.eos_token_id, config.pad_token_id = None, 0
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def transformers_seconds(model: Any, workload: Workload, *, compiled: bool = False) -> float:
    prompts = workload.prompts(model.config.vocab_size)
    batch_size = _PEER_BATCH_ELEMENTS // model.config.hidden_size
    first_token_at: list[float] = []

    def note_first_token(input_ids: Tensor, scores: Tensor) -> Tensor:
        if not first_token_at:
            synchronize()
            first_token_at.append(time.perf_counter())
        return scores

    def run() -> float:
        first_token_at.clear()
        start = time.perf_counter()
        for index in range(0, len(prompts), batch_size):
            rows = [torch.tensor(prompt) for prompt in prompts[index : index + batch_size]]
            ids = torch.nn.utils.rnn.pad_sequence(rows, True, -1, "left").to(model.device)
            model.generate(
                ids.clamp(min=0),
                attention_mask=(ids >= 0).long(),
                max_new_tokens=workload.new_tokens,
                do_sample=False,
                logits_processor=[note_first_token],
                cache_implementation="static" if compiled else None,
            )
        synchronize()
        return time.perf_counter() - (first_token_at[0] if workload.kind == "decode" else start)

    if workload.kind == "offline":
        # cuDNN attention builds a plan for each new length, which only slows a call that sees each length once.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return run()
    return statistics.median(
        [run() for _ in range(5 if compiled else 4 if workload.kind == "prefill" else 2)][2 if compiled else 1 :]
    )
