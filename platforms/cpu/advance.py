"""The end of a graphed decode step, in one launch."""

import torch
from torch import Tensor

from modelzoo.platforms.cpu.launch import Ints, Kernel, Longs, empty


@Kernel
def _advance_kernel(
    first: int, stop: int, tokens: Longs, logprob_bits: Ints, report: Ints, sequences: Ints, token_ids: Ints,
    positions: Ints, rope_lengths: Ints, cached_lengths: Ints, slots: Ints, rows: int, groups: int, slot_stride: int,
) -> None:  # fmt: skip
    for row in range(first, stop):
        report[row], report[rows + row] = tokens[row], logprob_bits[row]
        if sequences[row] >= 0:
            token_ids[row] = tokens[row]
            positions[row] += 1
            cached_lengths[row] += 1
            rope_lengths[row] = max(rope_lengths[row], positions[row] + 1)
            for group in range(groups):
                slots[group * slot_stride + row] += 1


def advance(tokens: Tensor, logprobs: Tensor, *fields: Tensor) -> Tensor:
    """`fields` are the batch's, in the kernel's order from `sequences` to `slots`. Returns the report."""
    tokens, logprobs, slots = tokens.long().contiguous(), logprobs.float().contiguous(), fields[-1]
    report = empty(tokens, (2, len(tokens)), torch.int32)
    _advance_kernel.launch(
        len(tokens), 1, (tokens, logprobs, report, *fields), len(tokens), len(slots), slots.stride(0)
    )
    return report
