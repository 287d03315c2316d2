"""Recording what the corresponding modules of a modelzoo model and a transformers one compute."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from modelzoo.checkpoint.layout import packings_of
from modelzoo.layers import Packing
from modelzoo.models import CausalLM
from modelzoo.models.matching import without_storage

#: transformers has no module for these, but their output is the input of a neighbour.
_INPUT_OF = {"attn": "o_proj", "act_fn": "down_proj"}
_INPUT, _OUTPUT, _ROTATED, _ROUTING = "input", "output", "rotated queries and keys", "routing"


class Pair(NamedTuple):
    """`[tokens, features]` from each model."""

    name: str
    ours: Tensor
    theirs: Tensor
    #: Whether everything that follows depends on it alone.
    is_stream: bool


def paired_activations(model: CausalLM, reference: nn.Module, ids: list[int]) -> list[Pair]:
    """In the order in which `model` computes them. Its blocks, and its last norm, get the reference's input."""
    return _Pairing(model, _Recording(reference, ids, model.naming.read_name), ids).pairs


class _Recording:
    """What each module of the reference saw, in its first call."""

    def __init__(self, reference: Any, ids: list[int], respelled: Callable[[str], str]) -> None:
        self.values: dict[tuple[str, str], Tensor] = {}
        self._tokens = len(ids)
        self._names = {module: respelled(f"{name}.")[:-1] for name, module in reference.named_modules()}
        with ExitStack() as hooks:
            for module in self._names:
                hooks.enter_context(module.register_forward_hook(self._note_call, with_kwargs=True))
            for source in {sys.modules[type(module).__module__] for module in self._names}:
                if attend := vars(source).get("eager_attention_forward"):
                    noting = partial(self._note_attention, attend)
                    hooks.enter_context(mock.patch.object(source, "eager_attention_forward", noting))
            self.logits = reference(torch.tensor([ids], device=reference.device), use_cache=False).logits

    def _note_call(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        inputs = (*args, *kwargs.values())
        self._note(module, _INPUT, _rows(inputs, self._tokens))
        self._note(module, _OUTPUT, _rows(output, self._tokens))
        if self._names[module].endswith(".experts"):
            self._note(module, _ROUTING, _routing(inputs))

    def _note_attention(self, attend: Any, module: nn.Module, q: Tensor, k: Tensor, *args: Any, **kwargs: Any) -> Any:
        if module in self._names:
            self._note(module, _ROTATED, _rows(torch.cat((q, k), 1).transpose(1, 2).contiguous(), self._tokens))
        return attend(module, q, k, *args, **kwargs)

    def _note(self, module: nn.Module, kind: str, rows: Tensor | None) -> None:
        if rows is not None:
            self.values.setdefault((self._names[module], kind), rows)


class _Pairing:
    def __init__(self, model: CausalLM, recording: _Recording, ids: list[int]) -> None:
        self.pairs: list[Pair] = []
        self._seen: set[str] = set()
        self._naming, self._values, self._tokens = model.naming, recording.values, len(ids)
        self._packings: dict[str, Packing] = packings_of(without_storage(type(model), model.config))
        self._blocks = {f"model.layers.{index}" for index in range(len(model.model.layers))}
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                if name not in ("", "model") and not hasattr(module, "cos_sin"):  # Theirs gives angles, not q and k.
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._before, name)))
                    hooks.enter_context(module.register_forward_hook(partial(self._after, name)))
            logits = model(torch.tensor([ids], device=model.device)).logits
        self._add("the logits", _rows(logits, len(ids)), _rows(recording.logits, len(ids)), is_stream=True)

    def _before(self, name: str, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        owner, _, attribute = name.rpartition(".")
        if attribute == "attn" and len(args) > 1:
            self._add(f"{owner}, {_ROTATED}", _rows(torch.cat(args[:2], -2), self._tokens), self._find(owner, _ROTATED))
        elif attribute == "experts":
            self._add(f"{owner}, {_ROUTING}", _routing(args), self._find(name, _ROUTING))
        elif name in self._blocks or name == "model.norm":
            ours, theirs = _rows(args, self._tokens), self._find(name, _INPUT)
            if self._add(f"{name}, its input", ours, theirs, is_stream=True) and theirs is not None:
                return (theirs.to(args[0], copy=True).view_as(args[0]), *args[1:])
        return None

    def _after(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        owner, _, attribute = name.rpartition(".")
        if attribute in _INPUT_OF:
            theirs = self._find(f"{owner}.{_INPUT_OF[attribute]}", _INPUT)
        elif (theirs := self._find(name, _OUTPUT)) is None and name in self._packings:
            parts = [self._find(f"{owner}.{projection}", _OUTPUT) for projection in self._packings[name].rows]
            theirs = None if any(part is None for part in parts) else torch.cat(parts, 1)  # type: ignore[arg-type]
        self._add(name, _rows(output, self._tokens), theirs, is_stream=name in self._blocks)

    def _find(self, name: str, kind: str) -> Tensor | None:
        return self._values.get((name, kind), self._values.get((self._naming.saved_name(f"{name}.")[:-1], kind)))

    def _add(self, name: str, ours: Tensor | None, theirs: Tensor | None, *, is_stream: bool = False) -> bool:
        """Returns whether this is a module's first call, and both values are there and alike in shape."""
        if name in self._seen or ours is None or theirs is None:
            return False
        self._seen.add(name)
        self.pairs.append(Pair(name, ours, theirs, is_stream))
        return ours.shape == theirs.shape


def _rows(value: Any, tokens: int) -> Tensor | None:
    """A copy of a floating tensor with a row per token, or of the first item of a tuple."""
    value = value[0] if isinstance(value, tuple) and value else value
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.numel() % tokens:
        return None
    if value.ndim == 4 and value.stride(1) < value.stride(2):  # A view with the heads before the tokens.
        value = value.transpose(1, 2)
    return value.reshape(tokens, -1).to("cpu", torch.float32, copy=True)


def _routing(inputs: tuple[Any, ...]) -> Tensor | None:
    """Each expert's weight for each token. The two libraries pass weights and choices in opposite orders."""
    by_kind = {each.is_floating_point(): each.cpu() for each in inputs[1:3] if isinstance(each, Tensor)}
    if len(by_kind) < 2:
        return None
    weights, columns = by_kind[True].float(), by_kind[False].long() + 1  # A choice of -1 names no expert.
    return weights.new_zeros(len(weights), int(columns.max()) + 1).scatter_add_(1, columns, weights)
