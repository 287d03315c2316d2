"""From the start of a new process to its first token, with a checkpoint on disk."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import modelzoo

_ENGINE = """
import sys
from modelzoo import Engine
print(flush=True)
engine = Engine.from_pretrained(sys.argv[1])
print(flush=True)
for _ in engine.stream(list(range(128)), max_new_tokens=3, ignore_eos=True):
    print(flush=True)
"""
_TRANSFORMERS = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
ids = model.generate(**tokenizer(sys.argv[2], return_tensors="pt"), max_new_tokens=1)
print(tokenizer.decode(ids[0, -1]), flush=True)
"""
_PROMPT = "The capital of France is"
_CACHES = ("Empty", "Filled", "Filled", "Filled")


def startups(fields: dict[str, Any], device: torch.device) -> Iterator[tuple[str, list[float]]]:
    """For each state of the kernel cache: when the imports, the loading, and tokens one and three end."""
    with tempfile.TemporaryDirectory() as name:
        checkpoint = Path(name, "checkpoint")
        modelzoo.from_config(fields, device=device, dtype=torch.bfloat16).save_pretrained(checkpoint)
        for label in _CACHES:
            times = _times_of_lines(name, "-c", _ENGINE, str(checkpoint))
            yield label, [*times[:3], times[-1]]


def command_lines(source: str) -> Iterator[tuple[str, list[float]]]:
    """For each state of the kernel cache: when `modelzoo generate`, and a transformers script, print one token."""
    ours = ("-m", "modelzoo", "generate", f"model.source={source}", "sampling.max_new_tokens=1", "--prompt", _PROMPT)
    with tempfile.TemporaryDirectory() as name:
        for label in _CACHES:
            yield label, [_times_of_lines(name, *each)[-1] for each in (ours, ("-c", _TRANSFORMERS, source, _PROMPT))]


def _times_of_lines(folder: str, *arguments: str) -> list[float]:
    caches = {name: str(Path(folder, name)) for name in ("TRITON_CACHE_DIR", "NUMBA_CACHE_DIR")}
    command, start = [sys.executable, "-u", *arguments], time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=os.environ | caches
    ) as process:
        times = [time.perf_counter() - start for _ in process.stdout or ()]
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return times
