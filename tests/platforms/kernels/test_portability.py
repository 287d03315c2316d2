import json
import re
from pathlib import Path

import pytest

import modelzoo.platforms.triton
from tests.processes import forked_python
from tests.support import ROOT


@pytest.fixture
def launches(request, target):
    unoptimised = {"TRITON_DISABLE_LINE_INFO": "1", "DISABLE_PTXAS_OPT": "1"}  # Neither changes what a kernel needs.
    command = ["-m", "tests.platforms.kernels.compile_ahead", target]
    command += ["--every-shape"] if request.config.getoption("--every-shape") else []
    result = forked_python(*command, cwd=ROOT, TRITON_INTERPRET="0", **unoptimised)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout)


def assert_within_the_limits(launches):
    compiled = [needs for needs in launches if "shared" in needs]
    assert {needs["kernel"] for needs in compiled} == {needs["kernel"] for needs in launches}
    assert not [needs for needs in compiled if needs["shared"] > needs["shared_limit"] or needs["threads"] > 1024]


@pytest.mark.parametrize("target", ["sm_90", "sm_80", "gfx942", "intel"])
def test_every_kernel_compiles_within_the_targets_limits(target, launches):
    sources = "".join(file.read_text() for file in Path(modelzoo.platforms.triton.__file__).parent.glob("*.py"))
    kernels = set(re.findall(r"def (_\w+_kernel)\(", sources))
    assert {needs["kernel"] for needs in launches} == kernels
    hoppers_own = {"launch_pdl", "maxnreg"} if target == "sm_90" else set()
    everyones = {"num_warps", "num_stages", "enable_fp_fusion"}
    assert {option for needs in launches for option in needs["options"]} == everyones | hoppers_own
    if target != "intel":
        assert_within_the_limits(launches)


@pytest.mark.parametrize("target", ["sm_75"])
def test_attention_fits_turing_whose_products_are_in_fp32(launches):
    assert sum(needs["kernel"] == "_key_gradient_kernel" for needs in launches) == 2
    assert_within_the_limits(launches)
