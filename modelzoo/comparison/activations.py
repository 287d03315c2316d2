"""Recording what the corresponding modules of a modelzoo model and a transformers one compute."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from modelzoo.checkpoint.layout import packings_of
from modelzoo.comparison.memory import LAST_TOKENS, wrapping_attention
from modelzoo.comparison.routing import Routing, same_ties
from modelzoo.conformance.measures import worst_row_error
from modelzoo.layers import Packing
from modelzoo.layers.moe.mixture import TopKRouter
from modelzoo.models import CausalLM
from modelzoo.models.loading.matching import without_storage

#: transformers has no module for these, but their output is the input of a neighbour.
_INPUT_OF = {"attn": "o_proj", "act_fn": "down_proj"}
_INPUT, _OUTPUT, _ROTATED, _ROUTING = "input", "output", "rotated queries and keys", "routing"
#: What reaches the rest of a block only through attention's output, and only through the routing.
_BEFORE_ATTENTION, _BEFORE_ROUTING = (".qkv_proj", ".q_norm", ".k_norm", f", {_ROTATED}"), (".gate", ".router")


class Pair(NamedTuple):
    """A value that both models compute."""

    name: str
    error: float
    #: Whether everything that follows depends on it alone.
    is_stream: bool
    #: The earlier values, with all inside them, that have no effect but through this one.
    sources: tuple[str, ...]


def measure(model: CausalLM, reference: nn.Module, ids: list[int], limit: float) -> tuple[list[Pair], float]:
    """The pairs, in the order in which `model` computes them, and the error of the whole model.

    For the pairs, its blocks and its last norm get the reference's input.
    """
    recording = _Recording(reference, model, ids)
    with same_ties(model, partial(recording.find, kind=_ROUTING), limit):
        return _Pairing(model, recording, ids).pairs, _error(last_logits(model, ids), recording.logits)


def last_logits(model: Any, ids: list[int]) -> Tensor:
    return model(torch.tensor([ids], device=model.device), use_cache=False).logits[0, -LAST_TOKENS:].float().cpu()


def blocks_of(model: CausalLM) -> list[str]:
    return [f"model.layers.{index}" for index in range(len(model.model.layers))]


class _Recording:
    """What each module of the reference saw, in its first call."""

    def __init__(self, reference: Any, model: CausalLM, ids: list[int]) -> None:
        self._values: dict[tuple[str, str], Any] = {}
        self._tokens, self._naming = len(ids), model.naming
        self._names = {module: model.naming.read_name(f"{name}.")[:-1] for name, module in reference.named_modules()}
        #: The modules that read the stream.
        self.readers = {*blocks_of(model), "model.norm"}
        self._kept_whole = self.readers | set(map(self._saved, self.readers))
        with wrapping_attention(reference, self._note_attention) as hooks:
            for module in self._names:
                hooks.enter_context(module.register_forward_hook(self._note_call, with_kwargs=True))
            self.logits = last_logits(reference, ids)

    def find(self, name: str, kind: str) -> Any:
        """By the name of our module."""
        return self._values.get((name, kind), self._values.get((self._saved(name), kind)))

    def _saved(self, name: str) -> str:
        return self._naming.saved_name(f"{name}.")[:-1]

    def _note_call(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        inputs, whole = (*args, *kwargs.values()), self._names[module] in self._kept_whole
        self._note(module, _INPUT, _rows(inputs, self._tokens, whole))
        self._note(module, _OUTPUT, _rows(output, self._tokens, whole))
        if self._names[module].endswith(".experts"):
            self._note(module, _ROUTING, Routing.among(inputs))

    def _note_attention(self, attend: Any, module: nn.Module, q: Tensor, k: Tensor, *args: Any, **kwargs: Any) -> Any:
        if module in self._names:
            self._note(module, _ROTATED, _rows(torch.cat((q, k), 1).transpose(1, 2).contiguous(), self._tokens))
        return attend(module, q, k, *args, **kwargs)

    def _note(self, module: nn.Module, kind: str, value: object) -> None:
        if value is not None:
            self._values.setdefault((self._names[module], kind), value)


class _Pairing:
    def __init__(self, model: CausalLM, recording: _Recording, ids: list[int]) -> None:
        self.pairs: list[Pair] = []
        self._seen: set[str] = set()
        self._find, self._readers, self._tokens = recording.find, recording.readers, len(ids)
        self._packings: dict[str, Packing] = packings_of(without_storage(type(model), model.config))
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                # Their namesakes give angles, not q and k, and logits, not weights.
                if name not in ("", "model") and not hasattr(module, "cos_sin") and not isinstance(module, TopKRouter):
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._before, name)))
                    hooks.enter_context(module.register_forward_hook(partial(self._after, name)))
            logits = last_logits(model, ids)
        self._add("the logits", logits, recording.logits, is_stream=True)

    def _before(self, name: str, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        owner, _, attribute = name.rpartition(".")
        if attribute == "attn" and len(args) > 1:
            self._add(f"{owner}, {_ROTATED}", _rows(torch.cat(args[:2], -2), self._tokens), self._find(owner, _ROTATED))
        elif attribute == "experts" and (own := Routing.among(args)) and (other := self._find(name, _ROUTING)):
            experts = int(max(own.chosen.max(), other.chosen.max())) + 1
            sources = tuple(owner + each for each in _BEFORE_ROUTING)
            self._add(f"{owner}, {_ROUTING}", own.by_expert(experts), other.by_expert(experts), sources)
        elif name in self._readers:
            ours, theirs = _rows(args, self._tokens, whole=True), self._find(name, _INPUT)
            if self._add(f"{name}, its input", ours, theirs, is_stream=True):
                return (theirs.to(args[0], copy=True).view_as(args[0]), *args[1:])
        return None

    def _after(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        owner, _, attribute = name.rpartition(".")
        if attribute in _INPUT_OF:
            theirs = self._find(f"{owner}.{_INPUT_OF[attribute]}", _INPUT)
        elif (theirs := self._find(name, _OUTPUT)) is None and name in self._packings:
            parts = [self._find(f"{owner}.{projection}", _OUTPUT) for projection in self._packings[name].rows]
            theirs = None if any(part is None for part in parts) else torch.cat(parts, 1)
        sources = (name, *(owner + each for each in _BEFORE_ATTENTION if attribute == "attn"))
        ours = _rows(output, self._tokens, whole=name in self._readers)
        self._add(name, ours, theirs, sources, is_stream=name in self._readers - {"model.norm"})

    def _add(
        self, name: str, ours: Tensor | None, theirs: Any, sources: tuple[str, ...] = (), *, is_stream: bool = False
    ) -> bool:
        """Returns whether this is a module's first call, and both values are there and alike in shape."""
        if name in self._seen or ours is None or theirs is None:
            return False
        self._seen.add(name)
        self.pairs.append(Pair(name, _error(ours, theirs), is_stream, sources))
        return ours.shape == theirs.shape


def _rows(value: Any, tokens: int, whole: bool = False) -> Tensor | None:
    """A copy, as `[tokens, features]`, of a floating tensor with a row per token, or of the first item of a tuple."""
    value = value[0] if isinstance(value, tuple) and value else value
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.numel() % tokens:
        return None
    if value.ndim == 4 and value.stride(1) < value.stride(2):  # A view with the heads before the tokens.
        value = value.transpose(1, 2)
    return value.reshape(tokens, -1)[0 if whole else -LAST_TOKENS :].to("cpu", torch.float32, copy=True)


def _error(ours: Tensor, theirs: Tensor) -> float:
    if ours.shape != theirs.shape:
        return math.inf
    return 0.0 if torch.equal(ours, theirs) else worst_row_error([ours], [theirs])
