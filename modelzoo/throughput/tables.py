"""Timings as rows of Markdown tables."""

from collections.abc import Sequence

import torch

from modelzoo.platforms import platform_for
from modelzoo.throughput.timing import Ceilings, Timing


def machine(device: torch.device, ceilings: Ceilings) -> None:
    print(f"{platform_for(device).describe(device).get('Device', device)}; torch {torch.__version__}")
    print(f"Reading: {ceilings.bytes_per_second / 1e9:,.0f} GB/s. Matrix product: {ceilings.flops / 1e12:.3g} TFLOP/s.")


def header(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n| --- |{' ---: |' * (len(columns) - 1)}")


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |".replace("|  ", "| "), flush=True)


def model_header(peers: Sequence[str]) -> None:
    header("Tokens/s", "modelzoo", *peers, "Floor", "Share of floor")


def model_row(timing: Timing, peers: Sequence[str]) -> None:
    """Its times are seconds per token."""
    assert timing.floor is not None
    times = (timing.ours, *map(timing.peers.get, peers), timing.floor)
    row(timing.label, *(f"{1 / time:,.0f}" if time else "" for time in times), f"{timing.floor / timing.ours:.0%}")
