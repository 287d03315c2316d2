"""Comparing the experts that two models choose, where a tie may fall either way."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Routing(NamedTuple):
    """Both are `[tokens, top_k]`."""

    weights: Tensor
    chosen: Tensor

    @classmethod
    def among(cls, inputs: tuple[Any, ...]) -> "Routing | None":
        """From the arguments of the experts. The two libraries pass weights and choices in opposite orders."""
        by_kind = {each.is_floating_point(): each for each in inputs[1:3] if isinstance(each, Tensor)}
        if len(by_kind) < 2:
            return None
        return cls(by_kind[True].to("cpu", torch.float32, copy=True), by_kind[False].to("cpu", torch.long, copy=True))

    def by_expert(self, num_experts: int) -> Tensor:
        columns = self.chosen + 1  # A choice of -1 names no expert.
        return self.weights.new_zeros(len(columns), num_experts + 1).scatter_add_(1, columns, self.weights)


def same_ties(model: nn.Module, routing_of: Callable[[str], Routing | None], limit: float) -> ExitStack:
    """Within the block, where a router's logits tie within `limit`, the choice is that of `routing_of` the experts."""
    hooks, logits = ExitStack(), {}

    def note(name: str, gate: nn.Module, args: Any, output: Any) -> None:
        logits[name] = output

    def settle(name: str, experts: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        ours, theirs, scores = Routing.among(args), routing_of(f"{name}.experts"), logits.pop(name, None)
        if ours is None or theirs is None or not isinstance(scores, Tensor) or not args[1].is_floating_point():
            return None
        if not (tied := _tied(ours, theirs, scores.float().cpu(), limit)).any():
            return None
        weights, chosen = (torch.where(tied[:, None], *pair) for pair in zip(theirs, ours, strict=True))
        return (args[0], weights.to(args[1]), chosen.to(args[2]), *args[3:])

    for name, module in model.named_modules():
        gate, experts = getattr(module, "gate", None), getattr(module, "experts", None)
        if isinstance(gate, nn.Module) and isinstance(experts, nn.Module):
            hooks.enter_context(gate.register_forward_hook(partial(note, name)))
            hooks.enter_context(experts.register_forward_pre_hook(partial(settle, name)))
    return hooks


def _tied(ours: Routing, theirs: Routing, logits: Tensor, limit: float) -> Tensor:
    """The tokens that go to other experts, but with the same logits and the same weights."""
    fits = ours.chosen.shape == theirs.chosen.shape and logits.shape[:-1] == ours.chosen.shape[:-1]
    if not fits or not all(0 <= each.chosen.min() <= each.chosen.max() < logits.shape[-1] for each in (ours, theirs)):
        return torch.tensor([False])

    def gap(first: Tensor, second: Tensor) -> Tensor:
        return (first.sort().values - second.sort().values).abs().amax(-1)

    scale = logits.square().mean(-1).sqrt()
    is_close = gap(logits.gather(-1, ours.chosen), logits.gather(-1, theirs.chosen)) <= limit * scale
    is_close &= gap(ours.weights, theirs.weights) <= limit * theirs.weights.norm(dim=-1)
    return is_close & (gap(ours.chosen, theirs.chosen) > 0)
