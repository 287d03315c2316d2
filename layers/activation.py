"""Gated activations over a packed projection, gate first."""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from modelzoo.layers.op import TritonOp


class SiluAndMul(TritonOp):
    """`silu(gate) * up`, where the input's last dimension holds `gate` and then `up`."""

    def forward_native(self, x: Tensor) -> Tensor:
        gate, up = _checked(x).tensor_split(2, dim=-1)
        return F.silu(gate) * up

    def forward_cuda(self, x: Tensor) -> Tensor:
        from modelzoo.platforms.triton.activation import gated_activation

        return gated_activation(_checked(x), "silu")


class GeluAndMul(TritonOp):
    """`gelu(gate) * up`, where the input's last dimension holds `gate` and then `up`."""

    def __init__(self, approximate: Literal["none", "tanh"] = "none") -> None:
        super().__init__()
        if approximate not in ("none", "tanh"):
            raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}.")
        self.approximate = approximate

    def forward_native(self, x: Tensor) -> Tensor:
        gate, up = _checked(x).tensor_split(2, dim=-1)
        return F.gelu(gate, approximate=self.approximate) * up

    def forward_cuda(self, x: Tensor) -> Tensor:
        from modelzoo.platforms.triton.activation import gated_activation

        return gated_activation(_checked(x), "gelu_tanh" if self.approximate == "tanh" else "gelu")

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"


def _checked(x: Tensor) -> Tensor:
    if x.shape[-1] % 2:
        raise ValueError(f"A gated activation needs an even last dimension, but its input has shape {tuple(x.shape)}.")
    return x
