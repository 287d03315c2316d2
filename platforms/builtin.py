"""The platforms that ship with the library."""

import os
import platform
from functools import cached_property
from importlib import import_module
from typing import Any

import torch

from modelzoo.platforms import aiter, ascend, cpu, triton
from modelzoo.platforms.ascend.step import Step
from modelzoo.platforms.base import GraphRecorder, Platform
from modelzoo.platforms.cpu.memory import scratch
from modelzoo.platforms.fused import FusedKernels
from modelzoo.platforms.graphs.cpu import CpuGraphRecorder
from modelzoo.platforms.graphs.cuda import CudaGraphRecorder
from modelzoo.platforms.memory import host_memory


def _triton_fused_kernels() -> FusedKernels | None:
    if triton.why_unusable() is not None:
        return None
    from modelzoo.platforms.triton import fused

    return fused


class CudaPlatform(Platform):
    name = "cuda"
    device_type = "cuda"
    methods: tuple[str, ...] = ("forward_cuda",)
    requirement = "an NVIDIA GPU and a CUDA build of PyTorch"
    distributed_backend = "nccl"
    has_invariant_kernels = True
    graph_recorder: type[GraphRecorder] | None = CudaGraphRecorder

    def is_available(self) -> bool:
        return not torch.version.hip and torch.cuda.is_available()

    def describe(self, device: torch.device) -> dict[str, str]:
        major, minor = torch.cuda.get_device_capability(device)
        return {**super().describe(device), "Architecture": f"sm_{major}{minor}", "CUDA": str(torch.version.cuda)}

    def fused_kernels(self) -> FusedKernels | None:
        return _triton_fused_kernels()

    def is_recording(self) -> bool:
        return torch.cuda.is_current_stream_capturing()


class HipPlatform(CudaPlatform):
    """ROCm builds of PyTorch pose as CUDA, down to graphs and NCCL. `use_aiter` defaults to `MODELZOO_AITER`."""

    name = "hip"
    methods = ("forward_hip", "forward_cuda")
    requirement = "an AMD GPU and a ROCm build of PyTorch"

    def __init__(self, *, use_aiter: bool | None = None) -> None:
        self._use_aiter = os.environ.get("MODELZOO_AITER", "0") not in ("", "0") if use_aiter is None else use_aiter

    @cached_property
    def aiter(self) -> Any:
        """Its norms, if they were asked for and can be loaded."""
        return aiter.load() if self._use_aiter else None

    def is_available(self) -> bool:
        return bool(torch.version.hip) and torch.cuda.is_available()

    def describe(self, device: torch.device) -> dict[str, str]:
        properties = torch.cuda.get_device_properties(device)
        return {
            "Device": properties.name,
            "Architecture": properties.gcnArchName,
            "ROCm": str(torch.version.hip),
            "Norms": "Triton's" if self.aiter is None else "aiter's, where they apply",
        }

    def fused_kernels(self) -> FusedKernels | None:
        kernels = _triton_fused_kernels()
        if kernels is None or self.aiter is None:
            return kernels
        return import_module("modelzoo.platforms.aiter.fused")


class NpuPlatform(Platform):
    name = "npu"
    device_type = "npu"
    methods = ("forward_npu",)
    requirement = "an Ascend device, the CANN toolkit and torch-npu (the `npu` extra)"
    distributed_backend = "hccl"
    block_size = ascend.BLOCK_SIZE
    # The vendor warns that it always approximates.
    has_exact_gelu = False

    def load(self) -> None:
        """PyTorch does this as it starts, unless its autoload is off."""
        import_module("torch_npu")

    def describe(self, device: torch.device) -> dict[str, str]:
        return {**super().describe(device), "CANN": import_module("torch_npu.npu.utils").get_cann_version()}

    def prepare_step(self, batch: Any) -> Step:
        return Step.of_batch(batch)


class XpuPlatform(Platform):
    name = "xpu"
    device_type = "xpu"
    methods = ("forward_xpu",)
    requirement = "an Intel GPU and an XPU build of PyTorch"
    distributed_backend = "xccl"
    has_invariant_kernels = True

    def describe(self, device: torch.device) -> dict[str, str]:
        driver = torch.xpu.get_device_properties(device).driver_version
        return {**super().describe(device), "Driver": driver, "oneAPI": str(torch.version.xpu)}

    def fused_kernels(self) -> FusedKernels | None:
        return None if triton.why_not_for_intel() else _triton_fused_kernels()

    def free_memory(self, device: torch.device) -> int:
        try:
            return super().free_memory(device)
        except RuntimeError:  # Integrated GPUs, and some Arc cards, cannot say.
            properties, used = torch.xpu.get_device_properties(device), torch.xpu.memory_allocated(device)
            free = properties.total_memory - used
            if not getattr(properties, "is_integrated_gpu", True):
                return free
            return min(free, host_memory.free_bytes() + torch.xpu.memory_reserved(device) - used)


class CpuPlatform(Platform):
    name = "cpu"
    device_type = "cpu"
    methods: tuple[str, ...] = ("forward_cpu",)
    max_batch_tokens = 1024
    asynchronous = False
    graph_recorder = CpuGraphRecorder
    records_any_kernel = False
    replays_pieces = True
    queues_replays = False
    has_invariant_kernels = True

    def describe(self, device: torch.device) -> dict[str, str]:
        name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        vectors = torch.backends.cpu.get_cpu_capability() + (", AMX" if cpu.has_feature("amx_bf16") else "")
        return {"Device": f"{name} ({vectors}), {torch.get_num_threads()} threads"}

    def fused_kernels(self) -> FusedKernels | None:
        return cpu.kernels

    def graph_rows(self, rows: int) -> int | None:
        """A padding row costs as much as a real one, and beside a large step Python's share is small."""
        return rows if rows <= 32 else None

    def is_recording(self) -> bool:
        return cpu.recording.tape is not None

    def free_memory(self, device: torch.device) -> int:
        return host_memory.free_bytes()

    def capacity(self, device: torch.device) -> float:
        return host_memory.capacity()

    def release_memory(self) -> None:
        scratch.clear()


#: In order of preference.
BUILTIN_PLATFORMS: tuple[type[Platform], ...] = (CudaPlatform, HipPlatform, NpuPlatform, XpuPlatform, CpuPlatform)
