"""Each kernel beside its peers on an NVIDIA GPU. Liger and FlashInfer join in when they are installed."""

from collections.abc import Callable, Iterable, Iterator

import torch

from benchmarks.kernels import attention, moe, rowwise
from benchmarks.kernels.case import DEVICE, Case
from modelzoo.throughput.tables import header, row
from modelzoo.throughput.timing import Ceilings, Timing

GROUPS: dict[str, Callable[[], Iterator[Case]]] = {
    "norms": rowwise.norms,
    "rope": rowwise.ropes,
    "activations": rowwise.activations,
    "cache": attention.cache_writes,
    "decode-attention": attention.decodes,
    "prefill-attention": attention.prefills,
    "token-attention": attention.token_stages,
    "moe": moe.cases,
}
_PEERS = ("FlashInfer", "Liger", "torch.compile", "torch")
#: A kernel that is no further than this behind its best peer counts as level with it.
_LEVEL = 1.03


@torch.no_grad()
def timings(groups: Iterable[str], ceilings: Ceilings, with_peers: bool) -> Iterator[Timing]:
    for group in groups:
        with DEVICE:
            cases = list(GROUPS[group]())
        yield from (case.time(ceilings, with_peers) for case in cases)


def print_table(timings: Iterable[Timing]) -> None:
    header("Microseconds", "modelzoo", *_PEERS, "Floor", "Behind the best")
    for label, ours, peers, floor in timings:
        # "torch, cuDNN" and "torch, flash" share a column, which shows the faster.
        columns = [[time for name, time in peers.items() if name.split(",")[0] == peer] for peer in _PEERS]
        times = (ours, *(min(column, default=None) for column in columns), floor)
        ratio = ours / min(peers.values(), default=ours)
        row(label, *(f"{time:,.1f}" if time else "" for time in times), f"{ratio - 1:.0%}" if ratio > _LEVEL else "")
