import os
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

# Triton reads this when a kernel is defined, so it comes before any import of ours.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    if find_spec("triton"):
        from tests.interpreter import skip_idle_work

        skip_idle_work()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

pytest.register_assert_rewrite("tests.support", "tests.runtime.fusing")

from modelzoo.platforms import strict, use_platform
from tests.support import DEVICE, ON_GPU, InterpreterPlatform, save_tiny_llama


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not ON_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def triton_platform():
    """Layers pick their Triton kernels: on the GPU if there is one, else in Triton's interpreter."""
    pytest.importorskip("triton")
    with use_platform("cuda" if ON_GPU else InterpreterPlatform()):
        yield


@pytest.fixture
def kernels(triton_platform):
    """As `triton_platform`, and a layer that does not run its kernel fails the test."""
    with strict(), torch.no_grad():
        yield


@pytest.fixture
def hopper_tiles(triton_platform, monkeypatch):
    """Hopper's tile rules and copy engine, in the interpreter too, on a device so small that tiny inputs fill it."""
    from modelzoo.platforms.triton import launch

    actual = launch.target_of(DEVICE)
    target = replace(actual, multiprocessors=2) if ON_GPU else launch.Target(2, 232448, tile_copies=True)
    monkeypatch.setattr(launch, "Target", lambda *_, **__: target)
    launch.target_of.cache_clear()
    yield
    launch.target_of.cache_clear()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny noisy Llama, saved by transformers."""
    return save_tiny_llama(tmp_path_factory.mktemp("tiny"))
