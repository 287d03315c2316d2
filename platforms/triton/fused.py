"""The Triton kernels as `FusedKernels`: this module is the implementation."""

from torch import Tensor

from modelzoo.platforms.fused import NewToken, Pages
from modelzoo.platforms.triton import DTYPES, MAX_HEAD_DIM
from modelzoo.platforms.triton.decode_attention import attend_into
from modelzoo.platforms.triton.experts import run_experts
from modelzoo.platforms.triton.norm import add_normed
from modelzoo.platforms.triton.product import norm_for_products, product
from modelzoo.platforms.triton.routing import choose_experts

__all__ = [
    "DTYPES",
    "MAX_HEAD_DIM",
    "add_normed",
    "attend",
    "choose_experts",
    "norm_for_products",
    "product",
    "run_experts",
]


def attend(
    q: Tensor, new: NewToken | None, pages: Pages, scale: float, soft_cap: float | None, window: int | None
) -> Tensor:
    out = q.new_empty(q.shape)
    attend_into(out, len(q), q, new, pages, scale, soft_cap, window)
    return out
