"""A platform in a package of its own, with kernels for two of the library's layers. NumPy plays the vendor's library.

pip install examples/platform_plugin
MODELZOO_PLATFORM=numpy modelzoo check --dtype float32
"""

import os
from types import MappingProxyType

import numpy as np
import torch
from torch import Tensor

from modelzoo.layers import RMSNorm, SiluAndMul
from modelzoo.platforms import LayerKernel
from modelzoo.platforms.builtin import CpuPlatform


def silu_and_mul(layer: SiluAndMul, x: Tensor) -> Tensor:
    gate, up = np.split(x.detach().numpy(), 2, axis=-1)
    return torch.from_numpy(gate * (0.5 + 0.5 * np.tanh(gate / 2)) * up)


def decline_input(layer: torch.nn.Module, x: Tensor) -> str | None:
    if torch.compiler.is_compiling():
        return "torch.compile is at work"
    return None if x.dtype == torch.float32 else "the NumPy kernels take only float32"


def rms_norm(layer: RMSNorm, x: Tensor) -> Tensor:
    rows, weight = x.detach().numpy(), layer.weight.detach().numpy()
    return torch.from_numpy(rows / np.sqrt(np.square(rows).mean(-1, keepdims=True) + layer.variance_epsilon) * weight)


def decline_rms_norm(layer: RMSNorm, x: Tensor, *others: object, **keywords: object) -> str | None:
    """A kernel must turn away every argument and setting that it does not honour."""
    if others or keywords or layer.variance_size_override or layer.override_orig_dtype:
        return "the NumPy kernel has no residual and no options"
    if layer.weight is None or layer.weight.dtype != x.dtype or layer.weight.shape != x.shape[-1:]:
        return "the NumPy kernel takes a weight for each feature, in the input's dtype"
    return decline_input(layer, x)


class NumpyPlatform(CpuPlatform):
    """Other layers, and declined calls, get the CPU's own kernels. For a new kind of device, derive from `Platform`."""

    name = "numpy"
    requirement = "MODELZOO_PLATFORM=numpy"
    layer_kernels = MappingProxyType(
        {
            RMSNorm: LayerKernel(rms_norm, decline_rms_norm),
            SiluAndMul: LayerKernel(silu_and_mul, decline_input),
        }
    )

    def is_available(self) -> bool:
        """A real platform looks for its hardware here. One that is available comes before the built-in ones."""
        return os.environ.get("MODELZOO_PLATFORM") == self.name
