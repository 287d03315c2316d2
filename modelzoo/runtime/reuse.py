"""When a cache block may serve another request than the one that filled it, or be given back early."""

import os
from dataclasses import dataclass, replace
from hashlib import blake2b

import torch
from torch import Tensor, nn

from modelzoo.models.checksum import checksum
from modelzoo.platforms.overrides import only_modes
from modelzoo.runtime.peers import Peers
from modelzoo.runtime.prompts import Tokens
from modelzoo.runtime.survey import Survey
from modelzoo.runtime.user_code.probe import Verdict, probe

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
    #: Whether windowed layers give back blocks that have left the window.
    slides: bool = False

    def extend_names(self, names: list[bytes], tokens: Tokens, prompt_length: int, block_size: int, count: int) -> None:
        """Bring `names` up to `count` blocks. A name stands for everything that the block's contents depend on."""
        assert self.salt is not None
        angles = prompt_length if prompt_length > self.same_angles_up_to else 0
        name = names[-1] if names else self.salt + angles.to_bytes(8)
        for start in range(len(names) * block_size, count * block_size, block_size):
            name = blake2b(name + tokens[start : start + block_size].tobytes(), digest_size=_NAME_BYTES).digest()
            names.append(name)


class ReusePolicy:
    """It also probes the user's code, whenever the model has changed, and refuses a model that fails."""

    def __init__(self, model: nn.Module, keeps: bool, peers: Peers) -> None:
        self._model, self._peers = model, peers
        self.keeps = keeps
        self._seen: ModelState | None = None
        self._verdict = Verdict()
        self._probed_code: object = None
        self.forget()

    def forget(self) -> None:
        self._salt: bytes | None = None

    def allows_sliding(self, survey: Survey) -> bool:
        """Code that must see every token, or that may read or edit the cache in its own way, gets no reuse at all."""
        return survey.why_python_must_run() is None and not survey.has_own_attention

    def for_call(self, survey: Survey) -> tuple[Reuse, bool]:
        """Also returns whether the blocks of earlier calls have become useless."""
        is_new = True
        if survey.unknown_modules or (self.keeps and self.allows_sliding(survey)):
            is_new = self._peers.any("looking for changes", self._seen is None or not self._seen.describes(survey))
            if is_new:
                self._seen = self._salt = None
                self._probe(survey)
                self._seen = ModelState(survey)
        else:
            self._seen, self._verdict = None, Verdict()
        self._refuse_if_wrong()
        slides = self.allows_sliding(survey)
        if not slides or not self._verdict.is_pure:  # Noise is each request's own, and state must see every token.
            self.forget()
            return Reuse(slides=slides), True
        keeps = self.keeps and self._seen is not None and self._seen.is_complete
        if is_new := is_new or not keeps or self._salt is None:
            self._salt = os.urandom(_NAME_BYTES)
        return Reuse(self._salt, keeps, survey.same_angles_up_to, slides), is_new

    def for_rest_of_call(self, survey: Survey, reuse: Reuse) -> Reuse:
        """Once the model may have changed within a call: its later blocks are no use to any other."""
        if self._peers.any("looking for changes", _code_of(survey) != self._probed_code):
            self._seen = None
            self._probe(survey)
        self._refuse_if_wrong()
        shares = reuse.salt is not None and self._verdict.is_pure and self.allows_sliding(survey)
        salt = os.urandom(_NAME_BYTES) if shares else None
        return replace(reuse, salt=salt, same_angles_up_to=survey.same_angles_up_to)

    def _probe(self, survey: Survey) -> None:
        self._verdict = probe(self._model, survey, self._peers) if survey.unknown_modules else Verdict()
        self._probed_code = _code_of(survey)

    def _refuse_if_wrong(self) -> None:
        if self._verdict.refusal is not None:
            raise ValueError(self._verdict.refusal)


class ModelState:
    """All that can be seen of a model's arithmetic."""

    def __init__(self, survey: Survey) -> None:
        self._survey, self._switches, self._python = survey, survey.switches(), survey.python_state()
        self._checksum = self._present_checksum()
        self.is_complete = not self._python.is_opaque

    def describes(self, survey: Survey) -> bool:
        same = survey is self._survey and survey.switches() == self._switches and self._python.are_current()
        return same and torch.equal(self._present_checksum(), self._checksum)

    def _present_checksum(self) -> Tensor:
        with only_modes():
            return checksum(dict.fromkeys((*self._survey.tensors, *self._python.tensors)), self._survey.device)


def _code_of(survey: Survey) -> object:
    return [(m, type(m), type(m).forward, *filter(callable, vars(m).values())) for m in survey.unknown_modules]
