"""Kernels work on raw memory, where nothing that follows PyTorch's operators can see them."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_compiling


def is_traced() -> bool:
    """Whether `torch.compile`, `torch.jit.trace` or a dispatch mode, such as that of `make_fx`, is at work."""
    return is_compiling() or _is_tracing() or _len_torch_dispatch_stack() > 0


@contextmanager
def uncompiled() -> Iterator[None]:
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # Importing it would take a second.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
