"""Recording and replaying CUDA graphs."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor


class CudaGraphRecorder:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()

    def record(self, step: Callable[[], Tensor], *, refuse_waits: bool) -> Callable[[], Tensor]:
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache every time.
        with torch.cuda.device(self.device), torch.cuda.stream(self.stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty|Synchronization debug mode")
            # cuBLAS keeps a workspace per stream for good. Forgetting them before and after, as torch.compile does,
            # makes this graph's a temporary in its own pool, which nobody else can free and which leaves with it.
            torch._C._cuda_clearCublasWorkspaces()
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                with _raise_on_wait() if refuse_waits else nullcontext():
                    output = step()
            finally:
                torch._C._cuda_clearCublasWorkspaces()
                graph.capture_end()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


@contextmanager
def _raise_on_wait() -> Iterator[None]:
    """Stop `.item()` and its kind before they reach CUDA: an aborted capture breaks PyTorch's random generator."""
    previous = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)
