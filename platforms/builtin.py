"""The platforms that ship with the library."""

import psutil
import torch

from modelzoo.platforms import cpu
from modelzoo.platforms.base import Platform
from modelzoo.platforms.cpu_graphs import CpuGraphRecorder
from modelzoo.platforms.cuda_graphs import CudaGraphRecorder
from modelzoo.platforms.fused import FusedKernels
from modelzoo.platforms.triton import why_unusable


class CudaPlatform(Platform):
    name = "cuda"
    device_type = "cuda"
    methods: tuple[str, ...] = ("forward_cuda",)
    requirement = "an NVIDIA GPU and a CUDA build of PyTorch"
    graph_recorder = CudaGraphRecorder

    def is_available(self) -> bool:
        return not torch.version.hip and torch.cuda.is_available()

    def fused_kernels(self) -> FusedKernels | None:
        if why_unusable() is not None:
            return None
        from modelzoo.platforms.triton import fused

        return fused

    def is_recording(self) -> bool:
        return torch.cuda.is_current_stream_capturing()


class HipPlatform(Platform):
    name = "hip"
    device_type = "cuda"  # ROCm builds of PyTorch pose as CUDA.
    methods = ("forward_hip", "forward_cuda")
    requirement = "an AMD GPU and a ROCm build of PyTorch"

    def is_available(self) -> bool:
        return bool(torch.version.hip) and torch.cuda.is_available()


class NpuPlatform(Platform):
    name = "npu"
    device_type = "npu"
    methods = ("forward_npu",)
    requirement = "an Ascend device, the CANN toolkit and torch-npu (the `npu` extra)"


class XpuPlatform(Platform):
    name = "xpu"
    device_type = "xpu"
    methods = ("forward_xpu",)
    requirement = "an Intel GPU and an XPU build of PyTorch"


class CpuPlatform(Platform):
    name = "cpu"
    device_type = "cpu"
    methods: tuple[str, ...] = ("forward_cpu",)
    max_batch_tokens = 1024
    asynchronous = False
    graph_recorder = CpuGraphRecorder
    # `.tolist()` and `.numpy()` go unseen.
    records_user_code = False
    queues_replays = False

    def fused_kernels(self) -> FusedKernels | None:
        return cpu.kernels

    def graph_rows(self, rows: int) -> int | None:
        """A padding row costs as much as a real one, and beside a large step Python's share is small."""
        return rows if rows <= 32 else None

    def is_recording(self) -> bool:
        return cpu.recording.tape is not None

    def free_memory(self, device: torch.device) -> int:
        return psutil.virtual_memory().available

    def release_memory(self) -> None:
        """PyTorch holds no CPU memory for reuse."""


#: In order of preference.
BUILTIN_PLATFORMS: tuple[type[Platform], ...] = (CudaPlatform, HipPlatform, NpuPlatform, XpuPlatform, CpuPlatform)
