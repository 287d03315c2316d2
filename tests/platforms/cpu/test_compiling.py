"""Compiled kernels are kept on disk, and suit other processors than this one."""

import os
import platform
import shutil
import struct
import subprocess
import sys

import numba
import pytest
import torch

from modelzoo.platforms.cpu import launch, vectors
from tests.processes import forked_python

NORM = "import torch; from modelzoo.layers import Gemma3RMSNorm as N; print(N(4).requires_grad_(False)(torch.ones(4)))"


def python(*arguments, **environment):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} | environment
    result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def test_the_first_run_says_that_it_compiles_and_the_second_does_not(tmp_path):
    first, second = (python("-c", NORM, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert "Compiling the CPU kernel" in first.stderr and "Compiling" not in second.stderr
    assert first.stdout == second.stdout and "1.0000" in first.stdout


def _mark_kernel(first: int, stop: int, out: launch.Floats) -> None:
    out[0] = 1234.5


@pytest.fixture
def start_anew(tmp_path, monkeypatch):
    """Runs a kernel as a new process would. Returns its result, and whether it had to be compiled."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def start_anew():
        with numba.core.event.install_recorder("numba:compile") as compilations:
            launch.Kernel(_mark_kernel).launch(1, 1, (out := torch.zeros(1, device="cpu"),))
        return out.item(), bool(compilations.buffer)

    return start_anew


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        ("nbi", lambda content: b""),
        ("nbi", lambda content: bytes(len(content))),
        ("nbc", lambda content: content[: len(content) // 2]),
        ("nbc", lambda content: content.replace(struct.pack("f", 1234.5), struct.pack("f", 7))),
    ],
    ids=["empty index", "zeroed index", "half the code", "other code"],
)
def test_a_damaged_cache_is_compiled_again_and_mended(start_anew, tmp_path, suffix, damage):
    start_anew()
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(damage(file.read_bytes()))
    assert [start_anew(), start_anew()] == [(1234.5, True), (1234.5, False)]


def test_a_cache_that_cannot_be_replaced_is_done_without(start_anew, tmp_path):
    start_anew()
    (index,) = tmp_path.rglob("*.nbi")
    index.unlink()
    index.mkdir()
    assert start_anew() == (1234.5, True)


def test_nothing_is_announced_once_a_kernel_has_run(start_anew, tmp_path, caplog):
    """Decoding has kernels of its own, which are first needed when the answer has begun."""
    start_anew()
    shutil.rmtree(*tmp_path.iterdir())
    caplog.clear()
    assert start_anew() == (1234.5, True) and not caplog.records


def test_with_nowhere_to_keep_them_the_kernels_still_run():
    nowhere = "from numba.core import caching; caching.CacheImpl._locator_classes = []; "
    assert "1.0000" in forked_python("-c", nowhere + NORM).stdout


def test_numba_is_not_imported_until_a_kernel_runs():
    python("-c", "import sys, modelzoo; modelzoo.Engine; assert 'numba' not in sys.modules")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it picks among x86 processors")
@pytest.mark.parametrize(("name", "features"), [("generic", ""), ("haswell", "+avx,+avx2,+fma,+f16c")])
def test_narrower_vectors_and_no_half_precision_instructions(name, features):
    if name == "haswell" and vectors.LANES == 8:
        pytest.skip("every other test runs this processor's own AVX2 build")
    files = [
        "tests/platforms/cpu/test_arithmetic.py",
        *(f"tests/platforms/kernels/test_{n}.py" for n in ("matmul", "attention", "moe")),
    ]
    chosen = (
        "(widens or narrowing or functions or outer or cpu-float16 and not attention or cpu-bfloat16) and not experts"
    )
    python("-m", "pytest", "-q", "-x", *files, "-k", chosen, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)
