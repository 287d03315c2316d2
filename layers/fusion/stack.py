"""Calling a stack of blocks within a step: sealed one after another, or replayed in runs."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from modelzoo.layers.fusion.step import current


def call_blocks(blocks: Iterable[nn.Module], hidden: Tensor, rotations: Sequence[Any], batch: Any) -> Tensor:
    """Call a stack's blocks in order, each with its rotation."""
    # Another container's own code may run between two blocks.
    if (fusion := current()) is None or type(blocks) is not nn.ModuleList:
        return _in_order(blocks, hidden, rotations, batch, are_adjacent=False)
    if fusion.pieces is None:
        return _in_order(blocks, hidden, rotations, batch)
    stack = tuple(blocks)
    if len(stack) != len(rotations):
        raise ValueError(f"There are {len(stack)} blocks, but {len(rotations)} rotations.")
    for run, is_quiet in fusion.pieces.runs_of(stack):
        args = hidden, list(rotations[run]), batch
        output = fusion.replayed(stack[run], _in_order, args, {}) if is_quiet and current() else None
        if output is not None:
            hidden = output
            continue
        for block, rotation in zip(stack[run], rotations[run], strict=True):  # Each may still be a piece, or hold some.
            hidden = block(hidden, rotation, batch)
    return hidden


def _in_order(
    blocks: Iterable[nn.Module], hidden: Tensor, rotations: Sequence[Any], batch: Any, are_adjacent: bool = True
) -> Tensor:
    for index, (block, rotation) in enumerate(zip(blocks, rotations, strict=True), 1):
        if (fusion := current()) is None:
            hidden = block(hidden, rotation, batch)
        elif fusion.sealed is None:
            hidden = fusion.call_sealed(
                block, partial(block, hidden, rotation, batch), hidden, are_adjacent and index > 1
            )
        else:
            fusion.drops_rows = index == len(rotations)
            hidden = block(hidden, rotation, batch)
    return hidden
