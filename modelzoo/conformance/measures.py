"""Errors and speed-ups."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from modelzoo.platforms import use_platform
from modelzoo.platforms.clock import seconds

#: For `worst_row_error`: two units in the last place of the 16-bit dtypes.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
#: Rows shorter than this are measured together: among a few values, one unlucky rounding would decide.
_SHORT_ROW = 16
_SECONDS_PER_TIMING = 0.03


@dataclass(frozen=True)
class Finding:
    #: What ran and, after a fallback, why.
    implementation: str
    error: float
    limit: float
    #: Over the reference path on the same device.
    speed_up: float | None = None
    traceback: str | None = None

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # False for NaN.


def worst_row_error(results: Sequence[Tensor], truths: Sequence[Tensor]) -> float:
    """Relative to the row's length, or to a typical row's if that is greater. Integers must be equal."""
    errors = [torch.zeros(())]
    for result, truth in zip(results, truths, strict=True):
        if result.shape != truth.shape:
            raise ValueError(f"A result has shape {tuple(result.shape)} in place of {tuple(truth.shape)}.")
        if truth.is_floating_point():
            if truth.shape[-1] < _SHORT_ROW:
                result, truth = result.flatten(), truth.flatten()
            lengths = truth.norm(dim=-1)
            scales = lengths.clamp(min=lengths.square().mean().sqrt())
            errors.append(((result.cpu().float() - truth).norm(dim=-1) / scales).max())
        elif not torch.equal(result.cpu(), truth):
            errors.append(torch.tensor(torch.inf))
    return float(torch.stack(errors).max())


def speed_up(call: Callable[[], object], device: torch.device) -> float:
    ours = seconds(call, device, 1, _SECONDS_PER_TIMING)
    with use_platform("native"):
        return seconds(call, device, 1, _SECONDS_PER_TIMING) / ours
