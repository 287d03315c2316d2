"""Prints modelzoo, its peers and the hardware's floor side by side, as Markdown tables, for the best device present."""

import argparse
import gc
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from typing import get_args

import torch

import modelzoo
from benchmarks import kernels
from benchmarks.contenders import engine_seconds, transformers_model, transformers_seconds
from benchmarks.shapes import SHAPES
from benchmarks.timing import Ceilings
from benchmarks.workloads import Kind, Workload
from modelzoo.platforms import platform_for, resolve_device


def main() -> None:
    device = resolve_device(None)
    on_cpu = device.type == "cpu"
    kinds = [*get_args(Kind), *(["kernels"] if platform_for(device).name == "cuda" else [])]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    default_shapes = ["SmolLM2-135M"] if on_cpu else ["Llama-3.2-1B", "Llama-3.1-8B"]
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=default_shapes)
    parser.add_argument("--workloads", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--no-peers", dest="with_peers", action="store_false", help="time modelzoo alone")
    arguments = parser.parse_args()

    ceilings = Ceilings.measure(device)
    name = f"{torch.get_num_threads()} CPU threads" if on_cpu else torch.get_device_module(device).get_device_name()
    print(f"{name}; torch {version('torch')}, transformers {version('transformers')}")
    print(f"Reading: {ceilings.bytes_per_second / 1e9:,.0f} GB/s. Matrix product: {ceilings.flops / 1e12:.3g} TFLOP/s.")
    if workloads := [Workload.of(kind, on_cpu) for kind in arguments.workloads if kind != "kernels"]:
        _header("Tokens/s")
        for shape in arguments.shapes:
            _time_model(shape, workloads, device, ceilings, arguments.with_peers)
            gc.collect()
            platform_for(device).release_memory()
    if "kernels" in arguments.workloads:
        _header("Microseconds")
        for timing in kernels.all_timings(ceilings, arguments.with_peers):
            _row(*timing, shown=lambda microseconds: f"{microseconds:,.1f}")


def _time_model(
    shape: str, workloads: Sequence[Workload], device: torch.device, ceilings: Ceilings, with_peers: bool
) -> None:
    model = modelzoo.from_config(SHAPES[shape], device=device, dtype=torch.bfloat16)
    dtypes = {"transformers": torch.bfloat16} | ({"transformers fp32": torch.float32} if device.type == "cpu" else {})
    peers = {name: transformers_model(SHAPES[shape], device, dtype) for name, dtype in dtypes.items() if with_peers}
    for workload in workloads:
        ours = engine_seconds(model, workload)
        times = {name: transformers_seconds(peer, workload) for name, peer in peers.items()}
        if peers and workload.kind == "decode" and device.type != "cpu":
            times["transformers compiled"] = transformers_seconds(peers["transformers"], workload, compiled=True)
        floor, tokens = workload.floor_seconds(model, ceilings), workload.counted_tokens
        _row(f"{shape}, {workload.kind}", ours, times, floor, shown=lambda seconds: f"{tokens / seconds:,.0f}")  # noqa: B023


def _header(unit: str) -> None:
    print(f"\n| {unit} | modelzoo | Peers | Floor | Share of floor |\n| --- | ---: | --- | ---: | ---: |")


def _row(
    label: str, ours: float, peers: Mapping[str, float], floor: float | None, shown: Callable[[float], str]
) -> None:
    """All the figures are times; `shown` turns one into the table's unit."""
    ranked = "; ".join(f"{name} {shown(time)}" for name, time in sorted(peers.items(), key=lambda peer: peer[1]))
    bound = "| " if floor is None else f"{shown(floor)} | {floor / ours:.0%}"
    print(f"| {label} | {shown(ours)} | {ranked} | {bound} |", flush=True)


if __name__ == "__main__":
    main()
