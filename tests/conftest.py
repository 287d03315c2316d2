import atexit
import functools
import gc
import os
import shutil
from dataclasses import replace
from importlib.util import find_spec

import tests.startup.sitecustomize

STARTUP = os.path.dirname(tests.startup.sitecustomize.__file__)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (STARTUP, os.environ.get("PYTHONPATH"))))

import pytest
import torch

# Triton reads this when a kernel is defined, so it comes before any import of ours.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    if find_spec("triton"):
        from tests.interpreter import speed_up

        speed_up()
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # Loading a local data set would call home.
os.environ["OMP_WAIT_POLICY"] = "passive"  # For the workers: one's idle threads would spin on another's core.
if hasattr(os, "SCHED_BATCH"):  # Otherwise gloo's thread preempts the holder of a lock, and then spins on it.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # For the processes that tests start.

pytest.register_assert_rewrite("tests.support", "tests.families", "tests.layers.fusion.fusing")

import modelzoo
from modelzoo.conformance.families import FAMILY_OPTIONS
from modelzoo.platforms import current_platform, selection, strict, use_platform
from modelzoo.throughput.timing import Ceilings
from tests.families import save_family
from tests.support import DEVICE, ON_GPU, SMOLLM2, posing_as, save_tiny_llama


def pytest_addoption(parser):
    parser.addoption("--pose-as", choices=("hip", "xpu"), help="on an NVIDIA GPU, run that platform's code and tiles")
    parser.addoption("--every-shape", action="store_true", help="compile ahead all that published shapes select")


def pytest_configure(config):
    if name := config.getoption("--pose-as"):
        from modelzoo.platforms import triton
        from modelzoo.platforms.triton import target

        selection.available_platforms()["cuda"] = posing_as(name, "cuda")
        triton._TARGETS_INTEL = True
        target._detect = lambda _: target.Target(304, lanes=64) if name == "hip" else target.Target()


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not ON_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
    gc.freeze()  # No collection need walk through the imported modules again.
    atexit.register(gc.unfreeze)  # Triton's bindings would report what is frozen as leaked.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def triton_platform():
    """Layers pick their Triton kernels: on the GPU if there is one, else in Triton's interpreter."""
    pytest.importorskip("triton")
    with use_platform(current_platform() if ON_GPU else posing_as("cuda")):
        yield


@pytest.fixture
def kernels(triton_platform):
    """As `triton_platform`, and a layer that does not run its kernel fails the test."""
    with strict(), torch.no_grad():
        yield


@pytest.fixture
def hopper_tiles(triton_platform, monkeypatch):
    """Hopper's tile rules and copy engine, in the interpreter too, on a device so small that tiny inputs fill it."""
    from modelzoo.platforms.triton import target

    small = replace(target.target_of(DEVICE), multiprocessors=2)
    hopper = small if ON_GPU else replace(small, shared_memory=232448, tile_copies=True, uniform_matmuls=True)
    monkeypatch.setattr(target, "_detect", lambda _: hopper)
    target.target_of.cache_clear()
    yield
    target.target_of.cache_clear()


@pytest.fixture
def only_local_tasks(monkeypatch):
    """The harness takes ten seconds to index its own, and as long to list the installed packages in each result."""
    monkeypatch.setattr(pytest.importorskip("lm_eval.evaluator"), "add_env_info", lambda _: None)
    manager = pytest.importorskip("lm_eval.tasks").TaskManager
    monkeypatch.setattr(manager, "__init__", functools.partialmethod(manager.__init__, include_defaults=False))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny noisy Llama, saved by transformers."""
    return save_tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def two_layers(tmp_path_factory):
    """SmolLM2's first two layers and its tokenizer, for where the text does not matter."""
    model = modelzoo.from_pretrained(SMOLLM2, device="cpu", overrides={"num_hidden_layers": 2})
    model.save_pretrained(folder := tmp_path_factory.mktemp("two_layers"))
    model.origin.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def quick_ceilings(monkeypatch):
    """Measuring them takes six seconds, so only the report's own test does."""
    monkeypatch.setattr(Ceilings, "measure", lambda *_: Ceilings(1e10, 1e11))


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy of the tiny checkpoint, to edit."""
    return shutil.copytree(tiny, tmp_path / "copy")


@pytest.fixture(scope="session")
def checkpoint_of(tmp_path_factory):
    return functools.cache(lambda family: save_family(tmp_path_factory.mktemp(family), family))


@pytest.fixture(params=FAMILY_OPTIONS)
def family(request):
    return request.param


@pytest.fixture
def checkpoint(family, checkpoint_of):
    return checkpoint_of(family)
