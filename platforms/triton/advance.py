"""Moving a decode batch on to its next step."""

import triton
import triton.language as tl
from torch import Tensor

from modelzoo.platforms.triton.launch import await_inputs, launch


@triton.jit(do_not_specialize=["group_stride"])
def _advance_kernel(
    tokens: tl.tensor,
    logprobs: tl.tensor,
    report: tl.tensor,
    sequences: tl.tensor,
    token_ids: tl.tensor,
    positions: tl.tensor,
    rope_lengths: tl.tensor,
    cached_lengths: tl.tensor,
    slots: tl.tensor,
    group_stride: int,
    GROUPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0)
    token, logprob = tl.load(tokens + row).to(tl.int32), tl.load(logprobs + row)
    is_real, length = tl.load(sequences + row) >= 0, tl.load(positions + row) + 1
    rope_length = tl.maximum(tl.load(rope_lengths + row), length + 1)
    tl.store(report + row, token)
    tl.store(report + tl.num_programs(0) + row, logprob.to(tl.int32, bitcast=True))
    if is_real:
        tl.store(token_ids + row, token)
        tl.store(positions + row, length)
        tl.store(cached_lengths + row, length)
        tl.store(rope_lengths + row, rope_length)
        for group in tl.static_range(GROUPS):
            tl.store(slots + group_stride * group + row, tl.load(slots + group_stride * group + row) + 1)


def advance(tokens: Tensor, logprobs: Tensor, report: Tensor, *fields: Tensor) -> None:
    """`fields` are a `RaggedBatch`'s, in the kernel's order."""
    slots = fields[-1]
    launch(
        _advance_kernel, (len(tokens),), tokens, logprobs, report, *fields, slots.stride(0),
        GROUPS=len(slots), num_warps=1,
    )  # fmt: skip
