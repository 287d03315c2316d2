"""All that layers call. This module is also the CPU's `FusedKernels`."""

import sys

from torch import Tensor

from modelzoo.platforms.cpu import DTYPES
from modelzoo.platforms.cpu.activation import finished
from modelzoo.platforms.cpu.advance import advance
from modelzoo.platforms.cpu.decode_attention import decode_attention
from modelzoo.platforms.cpu.experts import choose_experts, run_experts
from modelzoo.platforms.cpu.heads import copy_heads, rotate
from modelzoo.platforms.cpu.launch import empty
from modelzoo.platforms.cpu.logits import token_at, token_logprobs
from modelzoo.platforms.cpu.matmul import adapted_matmul, matmul, norm_for_matmuls
from modelzoo.platforms.cpu.norm import add_normed, normalize
from modelzoo.platforms.cpu.prefill_attention import prefill_attention
from modelzoo.platforms.fused import AttentionSpec, NewToken, Pages

__all__ = [
    "DTYPES",
    "adapted_matmul",
    "add_normed",
    "advance",
    "attend",
    "choose_experts",
    "copy_heads",
    "decode_attention",
    "finished",
    "matmul",
    "norm_for_matmuls",
    "normalize",
    "prefill_attention",
    "rotate",
    "run_experts",
    "token_at",
    "token_logprobs",
]

MAX_HEAD_DIM = sys.maxsize


def fence() -> None:
    """A launch ends before the next one starts."""


def attend(q: Tensor, new: NewToken | None, pages: Pages, spec: AttentionSpec) -> Tensor:
    if new is not None:
        given, q = q, empty(q, q.shape)
        copy_heads((given, new.k, new.v), (q, pages.keys, pages.values), new.slots, new.q_norm, new.k_norm, new.rotary)
    return decode_attention(empty(q, q.shape), q, pages, spec)
