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

_PROGRAM = """
import sys, modelzoo
for _ in modelzoo.Engine.from_pretrained(sys.argv[1]).stream(list(range(128)), max_new_tokens=3, ignore_eos=True):
    print(flush=True)
"""


def startups(fields: dict[str, Any], device: torch.device) -> Iterator[tuple[str, float, float]]:
    """With an empty kernel cache and then a full one: the seconds to the first token, and to the third."""
    with tempfile.TemporaryDirectory() as name:
        checkpoint, cache = Path(name, "checkpoint"), Path(name, "kernels")
        modelzoo.from_config(fields, device=device, dtype=torch.bfloat16).save_pretrained(checkpoint)
        environment = {**os.environ, "TRITON_CACHE_DIR": str(cache)}
        for label in ("cold", "warm"):
            start = time.perf_counter()
            command = [sys.executable, "-c", _PROGRAM, str(checkpoint)]
            with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
                times = [time.perf_counter() - start for _ in process.stdout or ()]
            if process.returncode:
                raise subprocess.CalledProcessError(process.returncode, command)
            yield label, times[0], times[-1]
