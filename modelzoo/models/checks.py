"""Checks on the values in a model's inputs."""

import torch
from torch import Tensor

from modelzoo.layers.dispatch.gradients import is_transformed
from modelzoo.platforms import platform_for


def can_read(tensor: Tensor) -> bool:
    """Whether its values exist, as they do not while a compiler or a graph is recording."""
    if torch.compiler.is_compiling() or tensor.is_meta or is_transformed():
        return False
    return not platform_for(tensor.device).is_recording()


def check_indices(name: str, indices: Tensor, limit: int, what: str = "token id", table: str = "vocabulary") -> None:
    """On a GPU a bad index would be a device-side assertion, which ends the process's use of the device."""
    if not isinstance(indices, Tensor) or indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be a tensor of int32 or int64.")
    if can_read(indices) and (outside := (indices < 0) | (indices >= limit)).any():
        raise ValueError(f"{name} holds the {what} {int(indices[outside][0])}, outside the {table} of {limit}.")
