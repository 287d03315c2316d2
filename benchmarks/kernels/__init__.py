"""Each kernel beside its peers on an NVIDIA GPU. Liger and FlashInfer join in when they are installed."""

from collections.abc import Callable, Iterable, Iterator

import torch

from benchmarks.kernels import attention, moe, rowwise
from benchmarks.kernels.case import DEVICE, Case
from benchmarks.timing import Ceilings, Timing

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


@torch.no_grad()
def timings(groups: Iterable[str], ceilings: Ceilings, with_peers: bool) -> Iterator[Timing]:
    for group in groups:
        with DEVICE:
            cases = list(GROUPS[group]())
        yield from (case.time(ceilings, with_peers) for case in cases)
