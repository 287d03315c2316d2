"""When a cache block may serve another request than the one that filled it, or be given back early."""

import os
from collections.abc import Hashable
from dataclasses import dataclass
from hashlib import blake2b

import torch
from torch import Tensor, nn

from modelzoo.platforms import batch_invariant
from modelzoo.runtime import inspection
from modelzoo.runtime.prompts import Tokens
from modelzoo.runtime.survey import Survey

_NAME_BYTES = 16


@dataclass(frozen=True)
class Reuse:
    """What one call may do with its blocks."""

    #: Starts every block's name, so that only calls with the same salt share. None where nothing is reused.
    salt: bytes | None = None
    #: Whether later calls may have this salt too.
    keeps: bool = False
    #: Prompts longer than this rotate their keys differently, each by its own length.
    same_angles_up_to: float = float("inf")

    @property
    def slides(self) -> bool:
        """Whether windowed layers give back blocks that have left the window."""
        return self.salt is not None

    def extend_names(self, names: list[bytes], tokens: Tokens, prompt_length: int, block_size: int, count: int) -> None:
        """Bring `names` up to `count` blocks. A name stands for everything that the block's contents depend on."""
        assert self.salt is not None
        angles = prompt_length if prompt_length > self.same_angles_up_to else 0
        name = names[-1] if names else self.salt + angles.to_bytes(8)
        for start in range(len(names) * block_size, count * block_size, block_size):
            name = blake2b(name + tokens[start : start + block_size].tobytes(), digest_size=_NAME_BYTES).digest()
            names.append(name)


class ReusePolicy:
    def __init__(self, keeps: bool) -> None:
        self.keeps = keeps
        self._salt = b""
        self.forget()

    def forget(self) -> None:
        self._kept: _ModelState | None = None

    def allows_reuse(self, survey: Survey) -> bool:
        """Code that must see every token, or that may read or edit the cache in its own way, gets none."""
        return survey.why_python_must_run() is None and not survey.has_own_attention

    def for_call(self, survey: Survey) -> tuple[Reuse, bool]:
        """Also returns whether the blocks of earlier calls have become useless."""
        if not self.allows_reuse(survey):
            self.forget()
            return Reuse(), True
        is_new = self._kept is None or not self._kept.describes(survey)
        if is_new:
            self._salt = os.urandom(_NAME_BYTES)
            self._kept = _ModelState(survey) if self.keeps else None
        return Reuse(self._salt, self.keeps, survey.same_angles_up_to), is_new


class _ModelState:
    """What can be seen of a model's arithmetic. PyTorch does not count edits through `.data` or by fused optimisers."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._values, self._digest = self._present_values(), self._present_digest()

    def describes(self, survey: Survey) -> bool:
        same = survey is self._survey and self._present_values() == self._values
        return same and torch.equal(self._present_digest(), self._digest)

    def _present_values(self) -> Hashable:
        versions = tuple(tensor._version for tensor in self._survey.tensors if not tensor.is_inference())
        return versions, inspection.python_values(self._survey.user_modules), self._survey.switches()

    def _present_digest(self) -> Tensor:
        """Each matrix times one fixed vector, and the other tensors whole: the cost of about one decode step."""
        parts, probes = [], {}
        for tensor in map(Tensor.to_dense, self._survey.tensors):
            tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            if tensor.ndim > 1 and tensor.is_floating_point():
                kind = (tensor.shape[-1], tensor.dtype, tensor.device)
                if kind not in probes:
                    probes[kind] = torch.arange(1, kind[0] + 1, device=tensor.device).sin().to(tensor.dtype)
                with batch_invariant(False):
                    tensor = nn.functional.linear(probes[kind][None], tensor.flatten(0, -2))
            parts.append(tensor.flatten())
        return torch.cat([part.to(self._survey.device, torch.float32) for part in parts])
