"""The linear layer, and the description of several projections packed into one."""

import torch.nn.functional as F
from torch import Tensor, nn

from modelzoo.layers.op import MultiPlatformOp


class Linear(MultiPlatformOp, nn.Linear):
    """`nn.Linear`, with the same arguments, as a dispatched layer."""

    slot: str | None = "linear"

    def forward_native(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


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
