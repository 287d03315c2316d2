"""Whether Triton can build kernels here. It needs a C compiler and Python's headers, unless its cache is warm."""

from subprocess import CalledProcessError

import torch
import triton
import triton.language as tl

from modelzoo.platforms.triton.launch import is_last_to_arrive


@triton.jit
def _probe(counter: tl.tensor) -> None:
    """NVIDIA's GPUs before Volta lack this kind of atomic."""
    is_last_to_arrive(counter, 1)


def build_failure() -> str | None:
    """Builds all that a launch needs, but loads and runs nothing, so that it leaves no trace on a device."""
    if triton.knobs.runtime.interpret:
        return None
    try:
        built = _probe.warmup(torch.int32, grid=(1,))
        triton.runtime.driver.active.launcher_cls(built.src, built.metadata)
    except Exception as error:  # Each back end and each tool fails in its own way.
        cause = (
            f"{error.cmd[0]} failed" if isinstance(error, CalledProcessError) else " ".join(str(error).split())[:200]
        )
        return (
            f"Triton cannot build kernels ({cause}). It needs a GPU that it supports, a C compiler and Python's "
            "headers, such as those of the packages gcc and python3-dev"
        )
    return None
