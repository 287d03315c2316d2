"""`modelzoo check`: what a device computes, beside what the reference path computes in fp32 on the CPU."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from traceback import format_exception

import torch

from modelzoo.conformance.families import FAMILY_OPTIONS, check_engine, check_forward, check_invariance
from modelzoo.conformance.layer_cases import LAYER_CASES
from modelzoo.conformance.layers import check_backward, check_layer
from modelzoo.conformance.measures import Finding
from modelzoo.platforms import strict

DTYPES = (torch.bfloat16, torch.float16, torch.float32)

#: By name. Each takes a device, a dtype, and whether to time the call.
CHECKS: dict[str, Callable[[torch.device, torch.dtype, bool], Finding]] = {}
for _case in LAYER_CASES:
    CHECKS[_case.name] = partial(check_layer, _case)
    if _case.has_gradient:
        CHECKS[f"{_case.name}, backward"] = partial(check_backward, _case)
for _family in FAMILY_OPTIONS:
    CHECKS[f"{_family}, model(...)"] = partial(check_forward, _family)
    CHECKS[f"{_family}, Engine"] = partial(check_engine, _family)
for _family in ("llama", "qwen2_moe", "gemma2", "gpt2"):  # Between them, they have every kernel.
    CHECKS[f"{_family}, batch invariance"] = partial(check_invariance, _family)


def names_matching(words: Sequence[str]) -> list[str]:
    """The checks whose names contain any of `words`, in any case; all of them if there are none."""
    for word in words:
        if not any(word.lower() in name.lower() for name in CHECKS):
            subjects = ", ".join(dict.fromkeys(name.partition(",")[0] for name in CHECKS))
            raise ValueError(f"No check is named '{word}'. There are checks of: {subjects}.")
    return [name for name in CHECKS if not words or any(word.lower() in name.lower() for word in words)]


def run_checks(
    names: Sequence[str], device: torch.device, dtype: torch.dtype, *, timed: bool = True
) -> Iterator[tuple[str, Finding]]:
    """A check that raises has failed, and the others still run."""
    for name in names:
        try:
            with strict(False), torch.no_grad():
                finding = CHECKS[name](device, dtype, timed)
        except Exception as error:
            summary = f"raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            finding = Finding(summary, torch.nan, torch.nan, traceback="".join(format_exception(error)))
        yield name, finding
