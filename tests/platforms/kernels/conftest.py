import pytest
import torch

from modelzoo.platforms import strict
from tests.support import DTYPES, ON_GPU, threads


def pytest_generate_tests(metafunc):
    """Tests marked `also_on_cpu` run once more for the CPU's kernels, where no GPU is the default device."""
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    is_shared = "also_on_cpu" in marks and not {"gpu", "triton_only"} & marks and not ON_GPU
    kinds = {"triton": DTYPES}
    if is_shared and "hopper_tiles" not in metafunc.fixturenames:
        kinds["cpu"] = [torch.float32, torch.float16, torch.bfloat16]
    if "dtype" in metafunc.fixturenames:
        cases = [(kind, dtype) for kind, dtypes in kinds.items() for dtype in dtypes]
        metafunc.parametrize(("kernel_set", "dtype"), cases, ids=lambda value: str(value).removeprefix("torch."))
    else:
        metafunc.parametrize("kernel_set", kinds)


@pytest.fixture(autouse=True)
def _only_kernels(kernel_set, request, monkeypatch):
    if kernel_set == "triton":
        request.getfixturevalue("triton_platform")
        from triton.runtime.interpreter import interpreter_builder

        # The interpreter then refuses what Intel's compiler does, the strictest: too few rows, columns or terms.
        monkeypatch.setitem(interpreter_builder.codegen_fns, "min_dot_size", lambda *_: (8, 16, 16))
    # Three threads divide little evenly.
    with strict(), torch.no_grad(), threads(3 if kernel_set == "cpu" else torch.get_num_threads()):
        yield
