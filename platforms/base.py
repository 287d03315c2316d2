"""The interface between the library and one kind of device."""

import math
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from modelzoo.platforms.fused import FusedKernels


class GraphRecorder(Protocol):
    """Records device work for replay. Its graphs share memory, so they run one at a time and are dropped together."""

    def __init__(self, device: torch.device) -> None: ...

    def record(self, step: Callable[[], Tensor], *, refuse_waits: bool) -> Callable[[], Tensor]:
        """Trace `step` without running it. The function returned runs it and gives its (reused) output tensor."""


class LayerKernel(NamedTuple):
    """Functions that stand in for a layer's platform method and its `decline_*`. Each takes the layer first.

    `forward` may declare `@kernel(backward=True)`. It is never handed `out=`.
    """

    forward: Callable[..., Any]
    decline: Callable[..., str | None] | None = None


class Platform:
    """A kind of device. The defaults suit any accelerator that `torch.accelerator` drives."""

    name: str
    device_type: str
    #: The layer methods that this platform runs, best first. With none, layers run `forward_native`.
    methods: tuple[str, ...] = ()
    #: Kernels for layer classes that this platform cannot edit. Where one declines a call, `methods` come next.
    layer_kernels: Mapping[type, LayerKernel] = MappingProxyType({})
    #: Completes "it needs ..." when someone asks for this platform on a machine that lacks it.
    requirement = "its device and a PyTorch build that supports it"
    #: For `torch.distributed`.
    distributed_backend = "gloo"
    block_size = 16
    max_batch_tokens = 8192
    #: Whether the device runs behind the host, so that copies want pinned memory and events.
    asynchronous = True
    #: Built with a device, where the platform can record graphs.
    graph_recorder: type[GraphRecorder] | None = None
    #: Whether a recording notices work on a tensor's memory that passes PyTorch and the library by.
    records_any_kernel = True
    #: Whether graphs may also stand for parts of a step, between which Python runs.
    replays_pieces = False
    #: Whether `torch.compile` makes the user's small layers faster there.
    compiles_user_code = False
    #: Whether a replay only queues its work. If so, the host runs a step ahead, and a spare row costs next to nothing.
    queues_replays = True
    #: Whether PyTorch's GELU is the exact one there unless it is asked to approximate.
    has_exact_gelu = True
    #: Whether its layers' kernels, and those of `fused_kernels`, heed the switch `batch_invariant`.
    has_invariant_kernels = False

    def load(self) -> None:
        """Import the vendor's library, if need be. It is called only when someone asks for this platform or device."""

    def is_available(self) -> bool:
        module = getattr(torch, self.device_type, None)
        return module is not None and module.is_available()

    def describe(self, device: torch.device) -> dict[str, str]:
        """The device and the vendor's software, for a bug report."""
        return {"Device": torch.get_device_module(device).get_device_name(device)}

    def prepare_step(self, batch: Any) -> Any:
        """Derive what this platform's kernels want from a finalized `RaggedBatch`; kept as `batch.platform_data`."""
        return None

    def fused_kernels(self) -> FusedKernels | None:
        """The kernels for fused decode steps, if this platform has them."""
        return None

    def graph_rows(self, rows: int) -> int | None:
        """The size that a decode step is padded to for its graph, or None to run it without one."""
        if rows <= 16:
            return 1 << (rows - 1).bit_length()
        multiple = 16 if rows <= 128 else 32
        return -(-rows // multiple) * multiple

    def graph_tokens(self, tokens: int) -> int | None:
        """The same for a step with a prompt. Its attention must go by `RaggedBatch.shape`."""
        return None

    def is_recording(self) -> bool:
        """Whether work is being recorded into a graph instead of run."""
        return False

    def free_memory(self, device: torch.device) -> int:
        """Bytes that new tensors can take, counting those that PyTorch holds for reuse."""
        module = torch.get_device_module(device)
        return module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)

    def capacity(self, device: torch.device) -> float:
        """The most bytes that could ever fit, where the allocator does not itself refuse more."""
        return math.inf

    def release_memory(self) -> None:
        """Hand the memory that PyTorch holds for reuse back to the device."""
        torch.get_device_module(self.device_type).empty_cache()

    def record_event(self, device: torch.device) -> torch.Event | None:
        """An event that completes when the work queued so far has, or None where nothing is ever queued."""
        if not self.asynchronous:
            return None
        event = torch.Event(device)
        event.record(torch.accelerator.current_stream(device))
        return event

    def step_tokens(self, width: int | None) -> int:
        """The default step for a model of this width. A narrow one needs more tokens, or the device awaits the host."""
        return self.max_batch_tokens * (2 if self.asynchronous and width is not None and width <= 1024 else 1)

    def upload(self, values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Copy host values to the device without waiting for the work queued there."""
        host = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=self.asynchronous)
        return host.to(device, non_blocking=True)

    def __repr__(self) -> str:
        return f"<{self.name} platform>"
