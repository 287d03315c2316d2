"""Prints modelzoo, its peers and the hardware's floor side by side, as Markdown tables, for the best device present."""

import argparse
import contextlib
import gc
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.metadata import version
from typing import get_args

import torch

import modelzoo
from benchmarks import kernels, training
from benchmarks.contenders import engine_seconds, transformers_model, transformers_seconds
from benchmarks.shapes import SHAPES
from benchmarks.startup import startups
from benchmarks.timing import Ceilings
from benchmarks.workloads import VARIANTS, Kind, Workload
from modelzoo.platforms import platform_for, resolve_device

SMALL_SHAPE = "Llama-3.2-1B"


def main() -> None:
    device = resolve_device(None)
    on_cpu = device.type == "cpu"
    on_cuda, generating = platform_for(device).name == "cuda", [*get_args(Kind), *VARIANTS]
    kinds = [*generating, *(["kernels", "training", "startup"] if on_cuda else [])]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    default_shapes = ["SmolLM2-135M"] if on_cpu else ["Llama-3.2-1B", "Llama-3.1-8B", "gemma-2-2b", "Qwen1.5-MoE-A2.7B"]
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=default_shapes)
    parser.add_argument(
        "--workloads", nargs="+", choices=kinds, default=[kind for kind in kinds if kind not in VARIANTS]
    )
    parser.add_argument("--no-peers", dest="with_peers", action="store_false", help="time modelzoo alone")
    parser.add_argument(
        "--no-compile", dest="with_compiled", action="store_false", help="leave out compiled transformers"
    )
    arguments = parser.parse_args()

    ceilings = Ceilings.measure(device)
    name = f"{torch.get_num_threads()} CPU threads" if on_cpu else torch.get_device_module(device).get_device_name()
    print(f"{name}; torch {version('torch')}, transformers {version('transformers')}")
    print(f"Reading: {ceilings.bytes_per_second / 1e9:,.0f} GB/s. Matrix product: {ceilings.flops / 1e12:.3g} TFLOP/s.")
    if workloads := [w for name in arguments.workloads if name in generating for w in Workload.named(name, on_cpu)]:
        _header("Tokens/s")
        for shape in arguments.shapes:
            _time_model(
                shape, workloads, device, ceilings, arguments.with_peers, arguments.with_compiled and not on_cpu
            )
            torch.compiler.reset()
            gc.collect()
            platform_for(device).release_memory()
    if "kernels" in arguments.workloads:
        _header("Microseconds")
        for timing in kernels.all_timings(ceilings, arguments.with_peers):
            _row(*timing, shown=lambda microseconds: f"{microseconds:,.1f}")
    if "training" in arguments.workloads:
        _time_training(device, arguments.with_peers)
    if "startup" in arguments.workloads:
        print(f"\n| Starting {SMALL_SHAPE} | First token, s | Third token, s |\n| --- | ---: | ---: |")
        for label, first, third in startups(SHAPES[SMALL_SHAPE], device):
            print(f"| {label} kernel cache | {first:.1f} | {third:.1f} |", flush=True)


def _time_training(device: torch.device, with_peers: bool) -> None:
    print(f"\n| Training {SMALL_SHAPE} | Step, ms | Tokens/s | Peak memory, GB |\n| --- | ---: | ---: | ---: |")
    for name, seconds, peak in training.training_steps(SHAPES[SMALL_SHAPE], device, with_peers):
        rate = training.SEQUENCES * training.TOKENS / seconds
        print(f"| {name} | {1e3 * seconds:.0f} | {rate:,.0f} | {peak / 1e9:.1f} |", flush=True)


def _time_model(
    shape: str,
    workloads: Sequence[Workload],
    device: torch.device,
    ceilings: Ceilings,
    with_peers: bool,
    with_compiled: bool,
) -> None:
    """One model is in memory at a time, so that each has the whole device."""
    model = modelzoo.from_config(SHAPES[shape], device=device, dtype=torch.bfloat16)
    ours = [(engine_seconds(model, workload), workload.floor_seconds(model, ceilings)) for workload in workloads]
    del model
    times: list[dict[str, float]] = [{} for _ in workloads]
    dtypes = {"transformers": torch.bfloat16} | ({"transformers fp32": torch.float32} if device.type == "cpu" else {})
    for name, dtype in dtypes.items() if with_peers else ():
        peer = transformers_model(SHAPES[shape], device, dtype)
        for workload, found in zip(workloads, times, strict=True):
            if workload.variant:
                continue
            with contextlib.suppress(torch.OutOfMemoryError):  # A peer that does not fit has no figure.
                found[name] = transformers_seconds(peer, workload)
            if workload.kind == "decode" and with_compiled:
                found[f"{name} compiled"] = transformers_seconds(peer, workload, compiled=True)
    for workload, (seconds, floor), found in zip(workloads, ours, times, strict=True):
        _row(f"{shape}, {workload.label}", seconds, found, floor, shown=partial(_rate, workload.counted_tokens))


def _rate(tokens: int, seconds: float) -> str:
    return f"{tokens / seconds:,.0f}"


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
