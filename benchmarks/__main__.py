"""Prints modelzoo, its peers and the hardware's floor side by side, as Markdown tables, for the best device present."""

import argparse
import gc
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks import changes, cpu_layers, kernels, llama_cpp_peer, training, vllm_peer
from benchmarks.contenders import COMPILED, IN_FP32, scoring_bytes
from benchmarks.race import time_model
from benchmarks.shapes import SHAPES
from benchmarks.startup import command_lines, startups
from benchmarks.variants import VARIANTS, Variant
from modelzoo.platforms import platform_for, resolve_device
from modelzoo.throughput import tables
from modelzoo.throughput.timing import Ceilings, Timing
from modelzoo.throughput.workloads import KINDS, USUAL_KINDS, Workload

SMALL_SHAPE = "Llama-3.2-1B"
SMALL_CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    device = resolve_device(None)
    on_cpu = device.type == "cpu"
    arguments = _parse_arguments(device)
    ceilings = Ceilings.measure(device)
    tables.machine(device, ceilings)
    print(f"Peer: transformers {version('transformers')}")

    generating = [kind for kind in arguments.workloads if kind in (*KINDS, *VARIANTS)]
    if workloads := [workload for kind in generating for workload in Variant.named(kind, on_cpu)]:
        cpu_peers = [IN_FP32, *([llama_cpp_peer.NAME] if llama_cpp_peer.IS_INSTALLED else [])]
        second_peers = cpu_peers if on_cpu else [COMPILED] if arguments.with_compiled else []
        engines = [vllm_peer.NAME] if vllm_peer.NAME and device.type == "cuda" else []
        peers = [*(["transformers", *second_peers] if arguments.with_transformers else []), *engines]
        peers = peers if arguments.with_peers else []
        panels: dict[str, dict[str, Timing]] = defaultdict(dict)
        tables.model_header(peers)
        for shape in arguments.shapes:
            timings = time_model(shape, workloads, peers, device, ceilings, arguments.rounds)
            for workload, timing in zip(workloads, timings, strict=True):
                tables.model_row(timing, peers)
                panels[workload.label][shape] = timing
            torch.compiler.reset()
            gc.collect()
            platform_for(device).release_memory()
        if arguments.chart:
            from benchmarks.chart import draw

            draw(panels, platform_for(device).describe(device)["Device"], arguments.chart)
    if "changes" in arguments.workloads:
        kinds = [Workload.standard(kind, on_cpu) for kind in arguments.changed_workloads]
        for shape in arguments.shapes:
            tables.header(f"{shape}, share of the stock rate", *arguments.changed_workloads, "First call, s more")
            for name, delay, found in changes.shares(shape, arguments.changes, kinds, device, arguments.rounds):
                tables.row(name, *(f"{share:.0%}" for share in found), f"{delay:.1f}")
    if "scoring-memory" in arguments.workloads:
        tables.header("Scoring 32,768 tokens", "MiB beyond the weights and the cache")
        for shape in arguments.shapes:
            tables.row(shape, f"{scoring_bytes(shape, device) / 2**20:,.0f}")
    if "kernels" in arguments.workloads:
        kernels.print_table(kernels.timings(arguments.kernels, ceilings, arguments.with_peers))
    if "training" in arguments.workloads:
        tables.header(f"Training {SMALL_SHAPE}", "Step, ms", "Tokens/s", "Peak memory, GB")
        for label, seconds, peak in training.training_steps(SMALL_SHAPE, device, arguments.with_peers):
            rate = training.SEQUENCES * training.TOKENS / seconds
            tables.row(label, f"{1e3 * seconds:.0f}", f"{rate:,.0f}", f"{peak / 1e9:.1f}")
    checkpoint = next((shape for shape in arguments.shapes if shape not in SHAPES), SMALL_CHECKPOINT)  # For text.
    if "harness" in arguments.workloads:
        from benchmarks.harness import CONTENDERS, time_tasks

        tables.header(f"Evaluating {checkpoint}, s", *CONTENDERS)
        for label, times in time_tasks(checkpoint, device):
            tables.row(label, *(f"{time:.1f}" for time in times))
    if "startup" in arguments.workloads:
        tables.header(f"Starting {SMALL_SHAPE}, s", "Imports", "Model loaded", "First token", "Third token")
        for label, times in startups(SHAPES[SMALL_SHAPE], device):
            tables.row(f"{label} kernel cache", *(f"{time:.1f}" for time in times))
    if "command-line" in arguments.workloads:
        tables.header("First token printed, s", "modelzoo generate", "transformers")
        for label, times in command_lines(checkpoint):
            tables.row(f"{label} kernel cache", *(f"{time:.1f}" for time in times))
    if "layers" in arguments.workloads:
        sizes = (f"{str(dtype)[6:]}, {rows:,}" for dtype in cpu_layers.DTYPES for rows in cpu_layers.ROWS)
        tables.header("Microseconds by rows: ours / native", *sizes)
        for label, pairs in cpu_layers.timings():
            tables.row(label, *(" / ".join(f"{time:,.{int(time < 100)}f}" for time in pair) for pair in pairs))


def _parse_arguments(device: torch.device) -> argparse.Namespace:
    by_platform = {"cuda": ["scoring-memory", "kernels", "training"], "cpu": ["layers", "command-line"]}
    workloads = [*KINDS, *VARIANTS, "changes", "startup", "harness", *by_platform.get(platform_for(device).name, [])]
    on_gpu = ["Llama-3.2-1B", "Llama-3.1-8B", "gemma-2-2b", "Qwen1.5-MoE-A2.7B"]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    shapes_help = f"checkpoints' folders or Hub ids or, for random weights: {', '.join(SHAPES)}"
    add = parser.add_argument
    add("--shapes", nargs="+", default=["SmolLM2-135M"] if device.type == "cpu" else on_gpu, help=shapes_help)
    add("--workloads", nargs="+", choices=workloads, default=USUAL_KINDS)
    add("--kernels", nargs="+", choices=kernels.GROUPS, default=kernels.GROUPS, help="parts of the kernel table")
    add("--changes", nargs="+", choices=changes.CHANGES, default=changes.CHANGES, help="rows of the table of changes")
    add("--changed-workloads", nargs="+", choices=USUAL_KINDS, default=["decode", "offline"], help="its columns")
    add("--no-peers", dest="with_peers", action="store_false", help="time modelzoo alone")
    add("--no-transformers", dest="with_transformers", action="store_false", help="on a GPU, leave only vLLM")
    add("--no-compile", dest="with_compiled", action="store_false", help="leave out compiled transformers")
    add("--rounds", type=int, default=1, help="how often changes, and peers on the CPU, take turns, for a median")
    add("--chart", type=Path, help="also draw the model table in this image file")
    return parser.parse_args()


if __name__ == "__main__":
    main()
