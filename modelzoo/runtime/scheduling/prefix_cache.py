"""When a cache block may serve another request than the one that filled it, or be given back early."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from hashlib import blake2b

import torch
from torch import Tensor, nn

from modelzoo.models.checksum import checksum
from modelzoo.platforms.overrides import only_modes
from modelzoo.runtime.inspection.model_info import ModelInfo
from modelzoo.runtime.inspection.probe import Verdict, probe
from modelzoo.runtime.rank_group import RankGroup
from modelzoo.runtime.requests.prompts import Tokens

_HASH_BYTES = 16


@dataclass(frozen=True)
class CachePolicy:
    """What one call may do with its blocks."""

    #: Starts every block's hash, so that only calls with the same salt share. None where nothing is reused.
    salt: bytes | None = None
    #: Whether later calls may have this salt too.
    keeps: bool = False
    #: Prompts longer than this rotate their keys differently, each by its own length.
    same_angles_up_to: float = float("inf")
    #: Whether windowed layers give back blocks that have left the window.
    slides: bool = False

    def extend_hashes(
        self, hashes: list[bytes], tokens: Tokens, prompt_length: int, block_size: int, count: int
    ) -> None:
        """Bring `hashes` up to `count` blocks. Each stands for everything that the block's contents depend on."""
        assert self.salt is not None
        angles = prompt_length if prompt_length > self.same_angles_up_to else 0
        digest = hashes[-1] if hashes else self.salt + angles.to_bytes(8)
        for start in range(len(hashes) * block_size, count * block_size, block_size):
            digest = blake2b(digest + tokens[start : start + block_size].tobytes(), digest_size=_HASH_BYTES).digest()
            hashes.append(digest)


class CacheValidator:
    """It also probes the user's code, whenever the model has changed, and refuses a model that fails."""

    def __init__(self, model: nn.Module, keeps: bool, ranks: RankGroup) -> None:
        self._model, self._ranks = model, ranks
        self.keeps = keeps
        self._seen: ModelState | None = None
        self._verdict = Verdict()
        self._probed_code: object = None
        self.forget()

    def forget(self) -> None:
        self._salt: bytes | None = None

    @property
    def impure(self) -> Mapping[str, str]:
        return self._verdict.impure

    def allows_sliding(self, info: ModelInfo) -> bool:
        """Code that must see every token, or that may read or edit the cache in its own way, gets no reuse at all."""
        return info.why_python_must_run() is None and not info.has_own_attention

    def for_call(self, info: ModelInfo) -> tuple[CachePolicy, bool]:
        """Also returns whether the blocks of earlier calls have become useless."""
        is_new = True
        if info.unknown_modules or (self.keeps and self.allows_sliding(info)):
            is_new = self._ranks.any("looking for changes", self._seen is None or not self._seen.describes(info))
            if is_new:
                self._seen = self._salt = None
                self._probe(info)
                self._seen = ModelState(info)
        else:
            self._seen, self._verdict = None, Verdict()
        self._refuse_if_wrong()
        slides = self.allows_sliding(info)
        if not slides or not self._verdict.is_pure:  # Noise is each request's own, and state must see every token.
            self.forget()
            return CachePolicy(slides=slides), True
        keeps = self.keeps and self._seen is not None and self._seen.is_complete
        if is_new := is_new or not keeps or self._salt is None:
            self._salt = os.urandom(_HASH_BYTES)
        return CachePolicy(self._salt, keeps, info.same_angles_up_to, slides), is_new

    def for_rest_of_call(self, info: ModelInfo, policy: CachePolicy) -> CachePolicy:
        """Once the model may have changed within a call: its later blocks are no use to any other."""
        if self._ranks.any("looking for changes", _code_of(info) != self._probed_code):
            self._seen = None
            self._probe(info)
        self._refuse_if_wrong()
        shares = policy.salt is not None and self._verdict.is_pure and self.allows_sliding(info)
        salt = os.urandom(_HASH_BYTES) if shares else None
        return replace(policy, salt=salt, same_angles_up_to=info.same_angles_up_to)

    def _probe(self, info: ModelInfo) -> None:
        self._verdict = probe(self._model, info, self._ranks) if info.unknown_modules else Verdict()
        self._probed_code = _code_of(info)

    def _refuse_if_wrong(self) -> None:
        if self._verdict.refusal is not None:
            raise ValueError(self._verdict.refusal)


class ModelState:
    """All that can be seen of a model's arithmetic."""

    def __init__(self, info: ModelInfo) -> None:
        self._info, self._switches, self._python = info, info.switches(), info.python_state()
        self._checksum = self._present_checksum()
        self.is_complete = not self._python.is_opaque

    def describes(self, info: ModelInfo) -> bool:
        same = info is self._info and info.switches() == self._switches and self._python.are_current()
        return same and torch.equal(self._present_checksum(), self._checksum)

    def _present_checksum(self) -> Tensor:
        with only_modes():
            return checksum(dict.fromkeys((*self._info.tensors, *self._python.tensors)), self._info.device)


def _code_of(info: ModelInfo) -> object:
    return [(m, type(m), type(m).forward, *filter(callable, vars(m).values())) for m in info.unknown_modules]
