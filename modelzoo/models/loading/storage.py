"""Building a model without filling its matrices, and then giving them memory."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from modelzoo.layers import Experts
from modelzoo.layers.parallel import ParallelLayer
from modelzoo.platforms import platform_for

#: The modules that hold nearly all of a model's weights.
MATRIX_MODULES = (nn.Linear, nn.Embedding, Experts)

#: The default dtype and the registration hook are process-wide, so one model is built at a time.
_building = threading.RLock()


@contextmanager
def tensor_defaults(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    with _building, torch.device(device):
        previous = torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(previous)


@contextmanager
def matrices_deferred() -> Iterator[None]:
    """Matrices go to the meta device before they are initialised. Buffers and other parameters keep their values."""
    thread = threading.get_ident()

    def defer(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if threading.get_ident() == thread and _is_matrix(module, name) and not parameter.is_meta:
            return nn.Parameter(
                torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"), parameter.requires_grad
            )
        return None

    with register_module_parameter_registration_hook(defer):  # type: ignore[arg-type]
        yield


def defer_like(part: nn.Module, builtin: nn.Module) -> None:
    """Free the part's matrices that have the built-in's names. They are yet to be loaded or drawn."""
    deferred = {name for name, parameter in builtin.named_parameters() if parameter.is_meta}
    for name, parameter in part.named_parameters():
        owner, _, attribute = name.rpartition(".")
        if name in deferred and _is_matrix(part.get_submodule(owner), attribute):
            empty = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, empty)


def allocate(model: nn.Module, device: torch.device) -> None:
    """Put the whole model on `device`. Meta parameters get uninitialised storage, and shared ones stay shared."""
    needed = sum(parameter.nbytes for parameter in model.parameters())
    if needed > (capacity := platform_for(device).capacity(device)):
        raise MemoryError(f"The weights take {needed / 1e9:,.1f} GB, and the {device} has {capacity / 1e9:,.1f} GB.")
    allocated: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.is_meta:
                if parameter not in allocated:
                    storage = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
                    if isinstance(module, ParallelLayer):
                        storage.zero_()  # Nothing else fills the vocabulary's padding.
                    allocated[parameter] = nn.Parameter(storage, parameter.requires_grad)
                setattr(module, name, allocated[parameter])
    model.to(device)  # The default device misses ready-made modules, and factories such as `torch.from_numpy`.


def _is_matrix(module: nn.Module, name: str) -> bool:
    return isinstance(module, MATRIX_MODULES) and name in ("weight", "gate_up_proj", "down_proj")
