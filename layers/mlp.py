"""Feed-forward layers."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import Tensor

from modelzoo.layers.activation import GeluAndMul, SiluAndMul, activation_named
from modelzoo.layers.distributed.reductions import on_share
from modelzoo.layers.fusion.seams import Layer, project
from modelzoo.layers.fusion.step import Branch, sealing
from modelzoo.layers.linear import Linear, Packing


class GatedMLP(Branch):
    slot = "mlp"
    #: The ranks that share its features between them, if it is split.
    group: dist.ProcessGroup | None = None
    _beside_seams = ("act_fn",)

    def __init__(self, hidden_size: int, intermediate_size: int, activation: str = "silu", bias: bool = False) -> None:
        super().__init__()
        activation = activation_named(activation)
        self.packings = {"gate_up_proj": Packing.gate_up(intermediate_size)}
        self.gate_up_proj = Linear(hidden_size, 2 * intermediate_size, bias=bias)
        self.act_fn = SiluAndMul() if activation == "silu" else GeluAndMul("none" if activation == "gelu" else "tanh")
        self.down_proj = Linear(intermediate_size, hidden_size, bias=bias)

    @sealing
    def forward(self, hidden: Tensor, *, norm: Layer | None = None, **ending: Any) -> Tensor:
        activated = project(self.gate_up_proj, hidden, norm=norm, activation=on_share(self.act_fn, self.group))
        return project(self.down_proj, activated, **ending)


class MLP(Branch):
    """Two linear layers around an activation, with no gate."""

    slot = "mlp"

    def __init__(self, hidden_size: int, intermediate_size: int, activation: str = "gelu", bias: bool = True) -> None:
        super().__init__()
        self.activation = activation_named(activation)
        self.up_proj = Linear(hidden_size, intermediate_size, bias=bias)
        self.down_proj = Linear(intermediate_size, hidden_size, bias=bias)

    @sealing
    def forward(self, hidden: Tensor, *, norm: Layer | None = None, **ending: Any) -> Tensor:
        return project(self.down_proj, project(self.up_proj, hidden, norm=norm, activation=self.activation), **ending)
