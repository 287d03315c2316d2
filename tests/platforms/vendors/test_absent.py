"""Vendors' libraries that are missing or broken, and devices that are not there."""

import pytest

from modelzoo.platforms import resolve_device
from tests.support import ON_GPU, install_stub, run_python

BROKEN = "raise OSError('libhccl.so: cannot open shared object file')"


@pytest.mark.parametrize(
    ("device", "needs"),
    [
        ("npu", "the CANN toolkit and torch-npu"),
        ("npu:1", "No module named 'torch_npu'"),
        ("xpu", "an XPU build of PyTorch"),
        ("hip", "a ROCm build of PyTorch"),
        *([] if ON_GPU else [("cuda:0", "a CUDA build of PyTorch, or an AMD GPU and a ROCm build")]),
    ],
)
def test_an_absent_device_names_what_to_install(device, needs):
    with pytest.raises(ValueError, match=f"is not available: it needs .*{needs}"):
        resolve_device(device)


def test_broken_libraries_are_touched_only_on_request(tmp_path):
    for name in ("torch_npu", "aiter"):
        (tmp_path / f"{name}.py").write_text(f"print('imported {name}'); {BROKEN}")
    install_stub(tmp_path, "[torch.backends]\ntorch_npu = torch_npu:_autoload")
    result = run_python(
        "import os, modelzoo; os.environ['TORCH_DEVICE_BACKEND_AUTOLOAD'] = '0'\n"
        "import torch; torch.xpu.is_available = lambda: 1 / 0\n"
        "print(modelzoo.layers.RMSNorm(1)(torch.ones(1)).round().item())\n"
        "modelzoo.platforms.resolve_device('npu')",
        path=tmp_path,
    )
    assert result.stdout == "1.0\nimported torch_npu\n"
    assert "The xpu platform could not look for its device" in result.stderr
    assert "torch-npu (the `npu` extra). Loading it gave OSError('libhccl.so" in result.stderr.splitlines()[-1]


def test_the_kernels_import_in_a_triton_with_nothing_of_nvidias():
    pytest.importorskip("triton")
    result = run_python(
        "import sys, triton; sys.modules['triton.language.extra.cuda'] = None\n"
        "import modelzoo.platforms.triton.fused; print('imported')"
    )
    assert result.stdout == "imported\n", result.stderr
