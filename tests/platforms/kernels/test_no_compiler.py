"""Triton builds its launchers with a C compiler, which slim containers lack."""

import json
import os
import shutil
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch

from modelzoo import Engine, layers
from modelzoo.platforms import triton as kernel_set
from modelzoo.platforms import use_platform
from tests.families import tiny_model
from tests.support import DEVICE, ON_GPU, ROOT, assert_follows, posing_as, random_prompts

LAUNCHER = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "launcher"};
PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&module); }
"""
NO_COMPILER, BROKEN_COMPILER = {"PATH": ""}, {"CC": shutil.which("false")}


def outcomes(cache, *environments):
    """In a process without the interpreter: the method that a layer runs in each environment, and the warnings."""
    environment = {name: value for name, value in os.environ.items() if name not in ("TRITON_INTERPRET", "CC")}
    command = [sys.executable, "-m", __name__, json.dumps(environments)]
    result = subprocess.run(
        command, env=environment | {"TRITON_CACHE_DIR": str(cache)}, cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout)


@pytest.mark.skipif(ON_GPU or not shutil.which("gcc"), reason="it warms a cache for a GPU that is not there")
def test_layers_run_native_and_say_why_once_unless_the_cache_is_warm(tmp_path):
    absent, broken, present, warm = outcomes(tmp_path, NO_COMPILER, BROKEN_COMPILER, {}, NO_COMPILER)
    for (method, (message,)), cause in ((absent, "Failed to find C compiler"), (broken, "false failed")):
        assert method == "forward_native" and cause in message and "python3-dev" in message
    assert present == warm == ["forward_cuda", []]


@pytest.mark.gpu
def test_the_same_on_a_gpu(tmp_path):
    ((method, messages),) = outcomes(tmp_path, BROKEN_COMPILER)
    assert (method, len(messages)) == ("forward_native", 1)
    assert outcomes(tmp_path, {}) == outcomes(tmp_path, BROKEN_COMPILER) == [["forward_cuda", []]]


@torch.no_grad()
def outcome(is_first):
    kernel_set._build_failure = []
    norm, x = layers.RMSNorm(8).to(DEVICE), torch.ones(2, 8, device=DEVICE)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if ON_GPU or os.environ.get("CC"):  # Whichever call comes first finds it out.
            torch.testing.assert_close(torch.compile(norm, fullgraph=True, backend="eager")(x), x)
        method = norm.choose(x)[0]
        if is_first:
            model, prompts = tiny_model(), random_prompts(5, 9)
            assert_follows(model, prompts, Engine(model).generate(prompts, max_new_tokens=5))
    return method, [str(each.message) for each in caught if "Layers run" in str(each.message)]


def main(environments):
    if not ON_GPU:
        from triton.backends.compiler import GPUTarget
        from triton.runtime import build

        from tests.platforms.kernels.compile_ahead import pretend_to_have

        pretend_to_have(GPUTarget("cuda", 80, 32), lambda *_: build.compile_module_from_src(LAUNCHER, "launcher"))
        if hasattr(build, "_find_compiler"):
            build._find_compiler = build._find_compiler.__wrapped__  # It would remember the first that it found.
    results = []
    for environment in environments:
        with mock.patch.dict(os.environ, environment), use_platform(posing_as("cuda")):
            results.append(outcome(is_first=not results))
    print(json.dumps(results))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
