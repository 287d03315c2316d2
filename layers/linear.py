"""The linear layer, and the description of several projections packed into one."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modelzoo.layers.dispatch.op import MultiPlatformOp, kernel
from modelzoo.layers.fusion.seams import streamed_linear
from modelzoo.platforms import cpu


class Linear(MultiPlatformOp, nn.Linear):
    """`nn.Linear`, with the same arguments, as a dispatched layer."""

    slot: str | None = "linear"
    #: The ranks whose shares add up to its output, if it is split so.
    summing_group: Any = None

    def forward_native(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    @kernel(backward=True)
    def forward_cuda(self, x: Tensor) -> Tensor:
        return streamed_linear(x, self.weight, self.bias)

    def decline_cpu(self, x: Tensor, *args: Any, **kwargs: Any) -> str | None:
        weight, bias = self.weight, self.bias
        if reason := cpu.why_unusable(x, weight, bias):
            return reason
        if torch.is_autocast_enabled("cpu") or x.dtype != weight.dtype or not (bias is None or bias.dtype == x.dtype):
            return "autocast is on, or the input and the weights differ in dtype"
        if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:] or not weight.is_contiguous():
            return "the weight is not a dense matrix as wide as the input"
        return None if bias is None or bias.stride() == (1,) else "the bias is not a dense vector"

    def forward_cpu(self, x: Tensor) -> Tensor:
        return cpu_linear(x, self.weight, self.bias)


def cpu_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.ndim == 2:
        return cpu.kernels.matmul(x, weight, bias)
    values = cpu.kernels.matmul(x[None].flatten(0, -2), weight, bias)
    return values.view(*x.shape[:-1], values.shape[1])


class Packing:
    """The projections that one linear layer holds, in order, by their checkpoint names and widths.

    The module that owns the layer lists it in `packings`, under the layer's attribute name. The checkpoint code reads
    it there, so the layer itself may be any module with a `weight`. Listed under the name of a parameter, it describes
    each matrix in a stack of experts.
    """

    def __init__(self, **widths: int) -> None:
        self.width = 0
        self.rows: dict[str, slice] = {}
        for name, width in widths.items():
            self.rows[name] = slice(self.width, self.width + width)
            self.width += width
        self._widths = list(widths.values())

    @classmethod
    def qkv(cls, num_heads: int, num_kv_heads: int, head_dim: int) -> "Packing":
        return cls(q_proj=num_heads * head_dim, k_proj=num_kv_heads * head_dim, v_proj=num_kv_heads * head_dim)

    @classmethod
    def gate_up(cls, intermediate_size: int) -> "Packing":
        return cls(gate_proj=intermediate_size, up_proj=intermediate_size)

    def split(self, packed: Tensor, dim: int = -1) -> tuple[Tensor, ...]:
        """Views of each projection: of the layer's output, or with `dim=0` of its weight or bias."""
        return packed.split_with_sizes(self._widths, dim)
