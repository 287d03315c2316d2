"""What a machine can do: one `Platform` per kind of device, and kernels on plain tensors."""

from modelzoo.platforms.base import LayerKernel, Platform
from modelzoo.platforms.invariance import batch_invariant
from modelzoo.platforms.selection import current_platform, platform_for, resolve_device, use_platform
from modelzoo.platforms.switches import strict

__all__ = [
    "LayerKernel",
    "Platform",
    "batch_invariant",
    "current_platform",
    "platform_for",
    "resolve_device",
    "strict",
    "use_platform",
]
