"""Timings as rows of Markdown tables."""

from collections.abc import Iterable, Sequence

from benchmarks.timing import Timing

_KERNEL_PEERS = ("FlashInfer", "Liger", "torch.compile", "torch")
#: A kernel that is no further than this behind its best peer counts as level with it.
_LEVEL = 1.03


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


def kernel_table(timings: Iterable[Timing]) -> None:
    header("Microseconds", "modelzoo", *_KERNEL_PEERS, "Floor", "Behind the best")
    for label, ours, peers, floor in timings:
        # "torch, cuDNN" and "torch, flash" share a column, which shows the faster.
        columns = [[time for name, time in peers.items() if name.split(",")[0] == peer] for peer in _KERNEL_PEERS]
        times = (ours, *(min(column, default=None) for column in columns), floor)
        ratio = ours / min(peers.values(), default=ours)
        row(label, *(f"{time:,.1f}" if time else "" for time in times), f"{ratio - 1:.0%}" if ratio > _LEVEL else "")
