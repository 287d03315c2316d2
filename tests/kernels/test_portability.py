import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import modelzoo.platforms.triton


@pytest.mark.parametrize("target", ["sm_90", "sm_86", "gfx942"])
def test_every_kernel_compiles_within_the_targets_limits(target):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_ahead", target]
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    report = json.loads(result.stdout)

    sources = "".join(file.read_text() for file in Path(modelzoo.platforms.triton.__file__).parent.glob("*.py"))
    kernels = set(re.findall(r"def (_\w+_kernel)\(", sources))
    needs_copy_engine = set() if target == "sm_90" else {"_gated_product_kernel"}
    assert {needs["kernel"] for needs in report["kernels"]} == kernels - needs_copy_engine
    for needs in report["kernels"]:
        assert needs["shared"] <= report["shared_limit"] and needs["threads"] <= 1024, needs
