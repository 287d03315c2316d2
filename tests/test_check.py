"""`modelzoo check` passes on this machine's device, and fails when a kernel is wrong."""

import re

import pytest
import torch

from modelzoo import layers
from modelzoo.cli import main
from modelzoo.conformance import CHECKS, DTYPES
from modelzoo.conformance.families import FAMILY_OPTIONS
from modelzoo.conformance.inputs import Inputs
from modelzoo.conformance.layer_cases import LAYER_CASES
from modelzoo.layers.dispatch.op import KernelOp
from modelzoo.layers.parallel import ParallelLayer
from modelzoo.models import registry
from modelzoo.platforms import current_platform
from modelzoo.runtime.execution.advance import Advance
from tests.support import DEVICE, ROOT, assert_checks_pass

SUBJECTS = sorted({name.partition(",")[0] for name in CHECKS})


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("subject", SUBJECTS)
def test_it_passes(subject, dtype):
    assert_checks_pass([name for name in CHECKS if name.partition(",")[0] == subject], dtype)


def test_every_layer_and_family_has_a_check():
    def descendants(cls):
        return {cls}.union(*map(descendants, cls.__subclasses__()))

    checked = {type(case.build(Inputs(DEVICE, torch.float32)).layer) for case in LAYER_CASES}
    own = {cls for cls in descendants(layers.MultiPlatformOp) if cls.__module__.startswith("modelzoo.")}
    # Only a graph ends in Advance, so the engine's checks run it.
    own = {cls for cls in own if not issubclass(cls, ParallelLayer)}  # They add no kernel, and need several processes.
    assert {cls for cls in own if "forward_native" in vars(cls)} - checked == {layers.MultiPlatformOp, Advance}
    for cls in descendants(KernelOp) & own:
        assert len({name in vars(cls) for name in ("forward_cuda", "forward_hip", "forward_xpu")}) == 1
    built_in = {name for name, (family, _) in registry._families.items() if family.__module__.startswith("modelzoo.")}
    assert built_in - {"gemma3"} == FAMILY_OPTIONS.keys()  # That one is gemma3_text, read from a larger checkpoint.


def test_the_platform_table_says_native_exactly_where_there_is_no_method():
    page = (ROOT / "docs" / "platforms.md").read_text()
    rows = re.findall(
        r"^\| (`[A-Z].*?) \| (.*) \|$", page.partition("## Layers by platform")[2].split("\n## ")[0], re.M
    )
    classes = {type(case.build(Inputs(DEVICE, torch.float32)).layer) for case in LAYER_CASES}
    listed = {name: cells.split(" | ") for names, cells in rows for name in re.findall(r"`(\w+)`", names)}
    for cls in (cls for cls in classes if issubclass(cls, layers.MultiPlatformOp) and not cls.delegates):
        has_method = [hasattr(cls, f"forward_{name}") for name in ("cuda", "cpu", "hip", "xpu", "npu")]
        assert [cell != "Native" for cell in listed[cls.__name__]] == has_method, cls


def run_check(capsys, *arguments):
    status = main(["check", "--dtype", "bfloat16", *arguments])
    output = capsys.readouterr()
    return status, output.out + output.err


def test_the_table(capsys):
    status, text = run_check(capsys, "siluandmul")
    assert status == 0 and f"torch {torch.__version__}" in text and f"Platform: {current_platform().name}" in text
    assert re.search(rf"^SiluAndMul +ok +\d\.\de-03 +1\.6e-02 +[\d.]+x +{current_platform().methods[0]}$", text, re.M)
    assert text.endswith("Passed: 2 of 2.\n")


def one_element_off(out, x):
    out[-1, -1] += 2
    return out


def changing_the_input(out, x):
    x.add_(1e-2).sub_(1e-2)
    return out


def raising(out, x):
    raise RuntimeError("illegal instruction\nmore")


@pytest.mark.parametrize(
    ("fault", "shown"),
    [
        (lambda out, x: out * 1.03, "FAILED  3.0e-02"),
        (one_element_off, "FAILED"),
        (lambda out, x: out.where(out < 3, torch.nan), "FAILED      nan"),
        (lambda out, x: out[:-1], "A result has shape"),
        (changing_the_input, "The layer changed its inputs"),
        (raising, "raised RuntimeError: illegal instruction\n"),
    ],
)
def test_a_wrong_layer_kernel_fails(fault, shown, capsys, monkeypatch):
    name = current_platform().methods[0]
    right = getattr(layers.GemmaRMSNorm, name)

    def wrong(self, x, residual=None):
        return fault(right(self, x), x) if residual is None else right(self, x, residual)

    monkeypatch.setattr(layers.GemmaRMSNorm, name, wrong)
    status, text = run_check(capsys, "GemmaRMSNorm")
    assert status == 1 and shown in text
    assert text.endswith("1 of 2 checks failed: GemmaRMSNorm in bfloat16.\n")


@pytest.mark.parametrize("rows", [1, 8])
def test_a_fused_kernel_that_is_wrong_for_one_batch_size_fails(rows, capsys, monkeypatch):
    kernels = current_platform().fused_kernels()
    attend = kernels.attend

    def with_a_wrong_scale(q, new, pages, spec):
        return attend(q, new, pages, spec._replace(scale=spec.scale * (1.3 if new and len(q) == rows else 1)))

    monkeypatch.setattr(kernels, "attend", with_a_wrong_scale)
    status, text = run_check(capsys, "llama, model", "llama, engine")
    assert status == 1 and text.endswith("1 of 2 checks failed: llama, Engine in bfloat16.\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "npu"], "it needs an Ascend device"),
        (["--device", "meta"], "holds no values"),
        (["lama4"], "No check is named 'lama4'"),
        (["model.device=cpu"], "Use --device"),
    ],
)
def test_mistakes(arguments, message, capsys):
    status, text = run_check(capsys, *arguments)
    assert status == 1 and message in text and len(text.splitlines()) == 1
