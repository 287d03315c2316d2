"""How a hook's edit treats the rows of a step, found by repeating its operations on made-up values."""

import random
import warnings
from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from modelzoo.runtime.hooks.trace import Operation, Program, Trace
from modelzoo.runtime.inspection.probe import row_errors

#: For a row, relative to its length. Only rounding may differ between two runs.
_TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 2e-3}
_FULL_PRECISION_TOLERANCE = 1e-4
#: These stand in for a lone row, which has no neighbour.
_SPARE_ROWS = 13
_READS_SIZES = frozenset({"shape", "size", "__len__", "numel", "__iter__", "unbind"})
_READS_RANK = frozenset({"dim", "ndim", "ndimension"})
_BRANCHES_ON_VALUES = frozenset({"__bool__", "__index__", "tolist", "numpy", "__array__"})


class Habit(Enum):
    """What makes an edit depend on how tokens are packed, and what to do instead."""

    COUNTS_FROM_FRONT = (
        "counts dimensions from the front, and sees [tokens, hidden] here but [batch, tokens, hidden] under "
        "model(...). Count from the last: out[..., i] is a feature, and out[..., i, :] a token"
    )
    MIXES_ROWS = (
        "lets tokens meet, and a step holds only the new tokens of several sequences. Let tokens meet only in "
        "modelzoo's Attention, or run model(input_ids)"
    )
    PICKS_ROWS = (
        "picks tokens by their row, and this step holds several sequences, or only a part of one. Pick by "
        "batch.positions, which a block gets as args[2], or generate from one prompt at a time"
    )


class Finding(NamedTuple):
    habit: Habit | None = None
    #: How many rows the hook was seen with.
    rows: int = 0
    #: Whether one more row at the end is known to change nothing.
    is_causal: bool = False
    #: Whether it holds beyond this call. A tensor of zeros may hide what an edit does.
    lasts: bool = True


def examine(trace: Trace, inputs: list[Tensor], outputs: list[Tensor], *, is_logits: bool) -> Finding:
    """The tensors have a row for each token. What cannot be repeated counts as harmless."""
    program, names = Program(trace, inputs, outputs), {operation.name for operation in trace.operations}
    seen, fits_any_size = len(inputs[0]), names.isdisjoint(_READS_SIZES)
    if not trace.is_whole or program.is_elementwise:
        return Finding(None, seen)
    rows = _SPARE_ROWS if seen == 1 and fits_any_size else seen
    # Such a constant is a mask or a saved activation, made for these very rows.
    knows_rows = any(rows in (each.shape[:-1] or each.shape) for each in program.constants)
    # Nobody takes logits[:, 7] for a token, nor logits[:, -1] for a word.
    may_mean_tokens = not is_logits or any(map(_indexes_last, program.operations))
    trials = [
        (Habit.COUNTS_FROM_FRONT, _Trial.in_a_batch, may_mean_tokens and names.isdisjoint(_READS_RANK)),
        (Habit.MIXES_ROWS, _Trial.among_other_rows, rows > 1),
        (Habit.PICKS_ROWS, _Trial.in_other_rows, rows > 1 and not knows_rows and names.isdisjoint(_BRANCHES_ON_VALUES)),
    ]
    habit = next((habit for habit, trial, applies in trials if applies and _fails(program, rows, trial)), None)
    is_causal = habit is not None and fits_any_size and not _fails(program, rows, _Trial.before_another_row)
    return Finding(habit, seen, is_causal, habit is None and all(each.any() for each in program.constants))


def _indexes_last(operation: Operation) -> bool:
    index = operation.args[1] if operation.name in ("__getitem__", "__setitem__") else None
    return isinstance(index, tuple) and list(map(type, index)) == [slice, int] and index[1] == -1


def _fails(program: Program, rows: int, trial: "Callable[[_Trial], Tensor]") -> bool:
    """The same row must differ for two sets of values, since rounding may tip a top-k in one."""
    try:
        with warnings.catch_warnings(action="ignore"):
            differs = trial(_Trial(program, rows, 0))
            return bool(differs.any()) and bool((differs & trial(_Trial(program, rows, 1))).any())
    except Exception:
        return False


class _Trial:
    """Each method says which rows of the result change."""

    def __init__(self, program: Program, rows: int, seed: int) -> None:
        self._program, self._rows = program, rows
        self._device = program.inputs[0].device
        self._generator = torch.Generator(self._device).manual_seed(seed)
        self._inputs = list(map(self._made_up, program.inputs))
        self._expected = program(self._inputs)

    def in_a_batch(self) -> Tensor:
        return self._differs(self._program([each[None] for each in self._inputs]))

    def among_other_rows(self) -> Tensor:
        """Half of the rows stay, and then the other half. A mean over rows would hardly notice equal spreads."""
        stays = torch.tensor(random.Random(0).sample(range(self._rows), self._rows), device=self._device) % 2 == 0
        differs = torch.zeros_like(stays)
        for kept in (stays, ~stays):
            inputs = [self._made_up(each) * (3 if each.is_floating_point() else 1) for each in self._program.inputs]
            for other, each in zip(inputs, self._inputs, strict=True):
                other[kept] = each[kept]
            differs |= kept & self._differs(self._program(inputs))
        return differs

    def in_other_rows(self) -> Tensor:
        """Noise belongs to a row, and is no fault."""
        moved = self._program([each.roll(1, 0) for each in self._inputs])
        is_noisy = self._differs(self._program(self._inputs, seed=1)).any()
        return self._differs([each.roll(-1, 0) for each in moved]) & ~is_noisy

    def before_another_row(self) -> Tensor:
        longer = [torch.cat((each, self._made_up(each)[:1])) for each in self._inputs]
        return self._differs([each[:-1] for each in self._program(longer)])

    def _made_up(self, like: Tensor) -> Tensor:
        if not like.is_floating_point():  # Ids must stay in range.
            return like[torch.randint(len(like), (self._rows,), generator=self._generator, device=self._device)]
        return like.new_empty((self._rows, *like.shape[1:])).normal_(generator=self._generator)

    def _differs(self, outputs: list[Tensor]) -> Tensor:
        differs = torch.zeros(self._rows, dtype=torch.bool, device=self._device)
        for ours, theirs in zip(outputs, self._expected, strict=True):
            differs |= row_errors(ours.reshape(theirs.shape), theirs) > _TOLERANCE.get(
                ours.dtype, _FULL_PRECISION_TOLERANCE
            )
        return differs
