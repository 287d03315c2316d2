"""Gated activations over a packed projection, gate first."""

from collections.abc import Hashable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from modelzoo.layers.dispatch.gradients import differentiable
from modelzoo.layers.dispatch.op import kernel, widen
from modelzoo.layers.dispatch.repeating import RepeatingOp
from modelzoo.platforms import ascend, cpu, platform_for, triton
from modelzoo.platforms.fused import Epilogue

#: The activations that `config.json` may name, and what each one is.
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@kernel(backward=True)
def _triton_gated(layer: Any, x: Tensor) -> Tensor:
    kernels, activation = triton.activation, layer._activation
    return differentiable(
        lambda x: (kernels.gated_activation(x, activation),),
        lambda grads, x: (kernels.gated_activation_backward(grads[0], x, activation),),
        lambda x: gated(x, activation),
        _checked(x),
    )[0]


def _ascend_gated(layer: Any, x: Tensor) -> Tensor:
    return ascend.activation.gated_activation(_checked(x), layer._activation)


def _cpu_gated(layer: Any, x: Tensor) -> Tensor:
    return cpu.kernels.finished(_checked(x), Epilogue(layer._activation, gated=True))


class SiluAndMul(RepeatingOp):
    """`silu(gate) * up`, where the input's last dimension holds `gate` and then `up`."""

    _activation = "silu"
    forward_cuda, forward_npu, forward_cpu = _triton_gated, _ascend_gated, _cpu_gated

    def forward_native(self, x: Tensor) -> Tensor:
        return gated(x, self._activation)


class GeluAndMul(RepeatingOp):
    """`gelu(gate) * up`, where the input's last dimension holds `gate` and then `up`."""

    forward_cuda, forward_npu, forward_cpu = _triton_gated, _ascend_gated, _cpu_gated

    def __init__(self, approximate: Literal["none", "tanh"] = "none") -> None:
        super().__init__()
        if approximate not in ("none", "tanh"):
            raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}.")
        self.approximate = approximate

    @property
    def _activation(self) -> str:
        return "gelu_tanh" if self.approximate == "tanh" else "gelu"

    def forward_native(self, x: Tensor) -> Tensor:
        return gated(x, self._activation)

    def _launch_inputs(self) -> tuple[Hashable, tuple[Tensor, ...]]:
        return self.approximate, ()

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"


def activation_named(name: str) -> str:
    """The activation that a config means by `name`: silu, gelu or gelu_tanh."""
    if name not in ACTIVATIONS:
        raise ValueError(f"Unsupported activation '{name}' (hidden_act). Supported: {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[name]


def activate(x: Tensor, activation: str) -> Tensor:
    if activation == "gelu" and not platform_for(x.device).has_exact_gelu:
        wide = widen(x)
        return (0.5 * wide * (1 + torch.erf(wide * 0.5**0.5))).to(x.dtype)
    return F.silu(x) if activation == "silu" else F.gelu(x, approximate="none" if activation == "gelu" else "tanh")


def soft_capped(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else (cap * torch.tanh(widen(x) / cap)).to(x.dtype)


def gated(x: Tensor, activation: str) -> Tensor:
    gate, up = _checked(x).tensor_split(2, dim=-1)
    return activate(gate, activation) * up


def _checked(x: Tensor) -> Tensor:
    if x.shape[-1] % 2:
        raise ValueError(f"A gated activation needs an even last dimension, but its input has shape {tuple(x.shape)}.")
    return x
