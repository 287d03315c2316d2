"""Prints modelzoo, its peers and the hardware's floor side by side, as Markdown tables, for the best device present."""

import argparse
import gc
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from typing import get_args

import torch

from benchmarks import cpu_layers, kernels, llama_cpp_peer, tables, training
from benchmarks.contenders import COMPILED, IN_FP32, engine_seconds, our_model, peer_seconds, scoring_bytes
from benchmarks.shapes import SHAPES
from benchmarks.startup import command_lines, startups
from benchmarks.timing import Ceilings, Timing
from benchmarks.workloads import VARIANTS, Kind, Workload
from modelzoo.platforms import platform_for, resolve_device

SMALL_SHAPE = "Llama-3.2-1B"


def main() -> None:
    device = resolve_device(None)
    on_cpu = device.type == "cpu"
    arguments = _parse_arguments(device)
    ceilings = Ceilings.measure(device)
    name = f"{torch.get_num_threads()} CPU threads" if on_cpu else torch.get_device_module(device).get_device_name()
    print(f"{name}; torch {version('torch')}, transformers {version('transformers')}")
    print(f"Reading: {ceilings.bytes_per_second / 1e9:,.0f} GB/s. Matrix product: {ceilings.flops / 1e12:.3g} TFLOP/s.")

    generating = [kind for kind in arguments.workloads if kind in (*get_args(Kind), *VARIANTS)]
    if workloads := [workload for kind in generating for workload in Workload.named(kind, on_cpu)]:
        cpu_peers = [IN_FP32, *([llama_cpp_peer.NAME] if llama_cpp_peer.IS_INSTALLED else [])]
        second_peers = cpu_peers if on_cpu else [COMPILED] if arguments.with_compiled else []
        peers = ["transformers", *second_peers] if arguments.with_peers else []
        panels: dict[str, dict[str, Timing]] = defaultdict(dict)
        tables.model_header(peers)
        for shape in arguments.shapes:
            for workload, timing in zip(workloads, _time_model(shape, workloads, peers, device, ceilings), strict=True):
                tables.model_row(timing, peers)
                panels[workload.label][shape] = timing
            torch.compiler.reset()
            gc.collect()
            platform_for(device).release_memory()
        if arguments.chart:
            from benchmarks.chart import draw

            draw(panels, name, arguments.chart)
    if "scoring-memory" in arguments.workloads:
        tables.header("Scoring 32,768 tokens", "MiB beyond the weights and the cache")
        for shape in arguments.shapes:
            tables.row(shape, f"{scoring_bytes(shape, device) / 2**20:,.0f}")
    if "kernels" in arguments.workloads:
        tables.kernel_table(kernels.timings(arguments.kernels, ceilings, arguments.with_peers))
    if "training" in arguments.workloads:
        tables.header(f"Training {SMALL_SHAPE}", "Step, ms", "Tokens/s", "Peak memory, GB")
        for label, seconds, peak in training.training_steps(SMALL_SHAPE, device, arguments.with_peers):
            rate = training.SEQUENCES * training.TOKENS / seconds
            tables.row(label, f"{1e3 * seconds:.0f}", f"{rate:,.0f}", f"{peak / 1e9:.1f}")
    if "startup" in arguments.workloads:
        tables.header(f"Starting {SMALL_SHAPE}, s", "Imports", "Model loaded", "First token", "Third token")
        for label, times in startups(SHAPES[SMALL_SHAPE], device):
            tables.row(f"{label} kernel cache", *(f"{time:.1f}" for time in times))
    if "command-line" in arguments.workloads:
        tables.header("First token printed, s", "modelzoo generate", "transformers")
        for label, times in command_lines(arguments.shapes[0]):
            tables.row(f"{label} kernel cache", *(f"{time:.1f}" for time in times))
    if "layers" in arguments.workloads:
        sizes = (f"{str(dtype)[6:]}, {rows:,}" for dtype in cpu_layers.DTYPES for rows in cpu_layers.ROWS)
        tables.header("Microseconds by rows: ours / native", *sizes)
        for label, pairs in cpu_layers.timings():
            tables.row(label, *(" / ".join(f"{time:,.{int(time < 100)}f}" for time in pair) for pair in pairs))


def _parse_arguments(device: torch.device) -> argparse.Namespace:
    by_platform = {"cuda": ["scoring-memory", "kernels", "training"], "cpu": ["layers", "command-line"]}
    workloads = [*get_args(Kind), *VARIANTS, "startup", *by_platform.get(platform_for(device).name, [])]
    on_gpu = ["Llama-3.2-1B", "Llama-3.1-8B", "gemma-2-2b", "Qwen1.5-MoE-A2.7B"]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    shapes_help = f"checkpoints' folders or Hub ids or, for random weights: {', '.join(SHAPES)}"
    add = parser.add_argument
    add("--shapes", nargs="+", default=["SmolLM2-135M"] if device.type == "cpu" else on_gpu, help=shapes_help)
    add("--workloads", nargs="+", choices=workloads, default=get_args(Kind)[:3])
    add("--kernels", nargs="+", choices=kernels.GROUPS, default=kernels.GROUPS, help="parts of the kernel table")
    add("--no-peers", dest="with_peers", action="store_false", help="time modelzoo alone")
    add("--no-compile", dest="with_compiled", action="store_false", help="leave out compiled transformers")
    add("--chart", type=Path, help="also draw the model table in this image file")
    return parser.parse_args()


def _time_model(
    shape: str, workloads: Sequence[Workload], peers: Sequence[str], device: torch.device, ceilings: Ceilings
) -> Iterator[Timing]:
    """In seconds per token. One model is in memory at a time, so that each has the whole device."""
    model = our_model(shape, device)
    ours = [(engine_seconds(model, workload), workload.floor_seconds(model, ceilings)) for workload in workloads]
    times: list[dict[str, float]] = [{} for _ in workloads]
    for workload, found in zip(workloads, times, strict=True):
        if llama_cpp_peer.NAME in peers and llama_cpp_peer.takes(model, workload):
            found[llama_cpp_peer.NAME] = llama_cpp_peer.seconds(model, workload) / workload.counted_tokens
    del model
    for name in (name for name in peers if name != llama_cpp_peer.NAME):
        # In a process of its own: our CPU kernels change how the allocator behaves, which would speed the peer up.
        with ProcessPoolExecutor(1, get_context("spawn")) if device.type == "cpu" else nullcontext() as pool:
            arguments = (name, shape, workloads, device)
            found_times = pool.submit(peer_seconds, *arguments).result() if pool else peer_seconds(*arguments)
        for workload, found, seconds in zip(workloads, times, found_times, strict=True):
            found.update({name: seconds / workload.counted_tokens} if seconds else {})
    for workload, (ours_seconds, floor), found in zip(workloads, ours, times, strict=True):
        tokens = workload.counted_tokens
        yield Timing(f"{shape}, {workload.label}", ours_seconds / tokens, found, floor / tokens)


if __name__ == "__main__":
    main()
