"""The table of findings, under the versions that a bug report needs."""

import os
import platform
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

import torch

from modelzoo.conformance import run_checks
from modelzoo.platforms import platform_for

_DISTRIBUTIONS = (
    "torch-modelzoo", "triton", "triton-rocm", "triton-xpu", "pytorch-triton-rocm", "pytorch-triton-xpu", "torch-npu",
    "amd-aiter", "numba", "transformers",
)  # fmt: skip


def print_report(names: Sequence[str], device: torch.device, dtypes: Sequence[torch.dtype], tracebacks: bool) -> bool:
    """Prints each row as soon as it is known. Returns whether all have passed."""
    for label, value in _environment(device).items():
        print(f"{label}: {value}")
    width, failed = max(map(len, names)), []
    for dtype in dtypes:
        label = str(dtype).removeprefix("torch.")
        print(f"\n{label:{width}}  Result    Error    Limit  Speed-up  Implementation", flush=True)
        for name, finding in run_checks(names, device, dtype):
            speed = "" if finding.speed_up is None else f"{finding.speed_up:.1f}x"
            figures = (
                f"{'ok' if finding.passed else 'FAILED':6}  {finding.error:7.1e}  {finding.limit:7.1e}  {speed:>8}"
            )
            print(f"{name:{width}}  {figures}  {finding.implementation}", flush=True)
            if tracebacks and finding.traceback:
                print(finding.traceback)
            if not finding.passed:
                failed.append(f"{name} in {label}")
    total = len(names) * len(dtypes)
    print(
        f"\n{len(failed)} of {total} checks failed: {'; '.join(failed)}."
        if failed
        else f"\nPassed: {total} of {total}."
    )
    return not failed


def _environment(device: torch.device) -> dict[str, str]:
    served_by, versions = platform_for(device), [f"torch {torch.__version__}"]
    for name in _DISTRIBUTIONS:
        with suppress(PackageNotFoundError):
            versions.append(f"{name} {version(name)}")
    switches = " ".join(f"{name}={value}" for name, value in os.environ.items() if name.startswith("MODELZOO_"))
    return {
        "Platform": f"{served_by.name}, on {device}",
        **served_by.describe(device),
        "System": f"{platform.platform()}, Python {platform.python_version()}",
        "Packages": ", ".join(versions),
        "Switches": switches or "none",
    }
