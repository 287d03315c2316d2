"""`FusedKernels` in which the norm before a matmul of several rows, a launch of its own, is aiter's."""

from torch import Tensor

from modelzoo.platforms.aiter import norms
from modelzoo.platforms.fused import NO_EPILOGUE, Epilogue, Norm
from modelzoo.platforms.triton import fused
from modelzoo.platforms.triton.fused import DTYPES, MAX_HEAD_DIM, add_normed, attend, fence, run_experts

__all__ = ["DTYPES", "MAX_HEAD_DIM", "add_normed", "attend", "fence", "run_experts"]


def norm_for_matmuls(x: Tensor, norm: Norm) -> tuple[Tensor, Norm | None]:
    norm.check(x)
    if len(x) > 1 and norms.takes(x) and norm.weight.dtype == x.dtype and not norm.weight_offset:
        if not norm.center:
            return norms.rms_norm(x, norm.weight, norm.eps), None
        if norm.bias is not None and norm.bias.dtype == x.dtype:
            return norms.layer_norm(x, norm.weight, norm.bias, norm.eps), None
    return fused.norm_for_matmuls(x, norm)


def matmul(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, norm: Norm | None = None, epilogue: Epilogue = NO_EPILOGUE
) -> Tensor:
    if norm is not None:
        x, norm = norm_for_matmuls(x, norm)
    return fused.matmul(x, weight, bias, norm, epilogue)
