"""The Triton kernels as `FusedKernels`: this module is the implementation."""

from torch import Tensor

from modelzoo.platforms.fused import AttentionSpec, NewToken, Pages
from modelzoo.platforms.triton import DTYPES, MAX_HEAD_DIM
from modelzoo.platforms.triton.decode_attention import attend_into
from modelzoo.platforms.triton.experts import run_experts
from modelzoo.platforms.triton.launch import fence
from modelzoo.platforms.triton.matmul import matmul, norm_for_matmuls
from modelzoo.platforms.triton.norm import add_normed

__all__ = [
    "DTYPES",
    "MAX_HEAD_DIM",
    "add_normed",
    "attend",
    "fence",
    "matmul",
    "norm_for_matmuls",
    "run_experts",
]


def attend(q: Tensor, new: NewToken | None, pages: Pages, spec: AttentionSpec) -> Tensor:
    out = q.new_empty(q.shape)
    attend_into(out, len(q), q, new, pages, spec)
    return out
