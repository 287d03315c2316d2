"""vLLM on an NVIDIA GPU, with its defaults but for prefix caching. It joins in when it is installed."""

import json
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from benchmarks.shapes import SHAPES
from benchmarks.variants import Variant
from modelzoo.platforms import clock

NAME = f"vLLM {version('vllm')}" if find_spec("vllm") else None


def seconds(shape: str, workloads: Sequence[Variant]) -> list[float | None]:
    """In a process of its own, which takes most of the device's memory and then gives it back."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_seconds, shape, workloads).result()


def _seconds(shape: str, workloads: Sequence[Variant]) -> list[float | None]:
    import vllm

    longest = max(max(each.prompt_lengths) + each.new_tokens for each in workloads)
    # The workloads repeat their prompts, which a prefix cache would answer.
    settings = {"dtype": "bfloat16", "max_model_len": longest, "max_num_seqs": 256, "enable_prefix_caching": False}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES.get(shape)))
        source = {"model": folder, "load_format": "dummy"} if shape in SHAPES else {"model": shape}
        engine = vllm.LLM(**source, **settings, skip_tokenizer_init=True, gpu_memory_utilization=0.8)
        try:
            return [_time(engine, each) if each.has_peers and each.kind != "scoring" else None for each in workloads]
        finally:
            engine.llm_engine.engine_core.shutdown()


def _time(engine: Any, workload: Variant) -> float:
    import vllm

    prompts = [{"prompt_token_ids": ids} for ids in workload.prompts(engine.model_config.get_vocab_size())]

    def taken(new_tokens: int) -> float:
        params = vllm.SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True, detokenize=False)
        repeats = 1 if workload.kind == "offline" else 5
        return clock.seconds(lambda: engine.generate(prompts, params, use_tqdm=False), torch.device("cpu"), repeats)

    return taken(workload.new_tokens) - (taken(1) if workload.kind == "decode" else 0)
