"""In what order modelzoo and its peers run a model's workloads, so that none is favoured."""

import gc
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from multiprocessing import get_context

import torch

from benchmarks import llama_cpp_peer, vllm_peer
from benchmarks.contenders import our_model, our_seconds, peer_timer
from benchmarks.variants import Variant
from modelzoo.platforms import platform_for
from modelzoo.throughput.floor import floor_seconds
from modelzoo.throughput.timing import Ceilings, Timing

#: A workload's seconds for modelzoo, for the floor, and for each peer.
_Result = tuple[float, float, dict[str, float | None]]

_resident_timer = cache(peer_timer)


def time_model(
    shape: str,
    workloads: Sequence[Variant],
    peers: Sequence[str],
    device: torch.device,
    ceilings: Ceilings,
    rounds: int,
) -> Iterator[Timing]:
    """In seconds per token."""
    if device.type == "cpu":
        results = _in_turns(shape, workloads, peers, device, ceilings, rounds)
    else:
        results = _one_at_a_time(shape, workloads, peers, device, ceilings)
    for workload, (ours, floor, theirs) in zip(workloads, results, strict=True):
        tokens = workload.counted_tokens
        found = {name: seconds / tokens for name, seconds in theirs.items() if seconds}
        yield Timing(f"{shape}, {workload.label}", ours / tokens, found, floor / tokens)


def _one_at_a_time(
    shape: str, workloads: Sequence[Variant], peers: Sequence[str], device: torch.device, ceilings: Ceilings
) -> Iterator[_Result]:
    """Each model has the device's whole memory."""
    model = our_model(shape, device)
    ours = [(our_seconds(model, workload), floor_seconds(workload, model, ceilings)) for workload in workloads]
    del model
    theirs = {}
    for name in peers:
        gc.collect()
        platform_for(device).release_memory()
        is_vllm = name == vllm_peer.NAME
        theirs[name] = (
            vllm_peer.seconds(shape, workloads) if is_vllm else list(map(peer_timer(name, shape, device), workloads))
        )
    for index, (seconds, floor) in enumerate(ours):
        yield seconds, floor, {name: times[index] for name, times in theirs.items()}


def _in_turns(
    shape: str,
    workloads: Sequence[Variant],
    peers: Sequence[str],
    device: torch.device,
    ceilings: Ceilings,
    rounds: int,
) -> Iterator[_Result]:
    """A shared processor's speed drifts within a minute, so all stay loaded and follow one another closely."""
    model = our_model(shape, device)
    with ExitStack() as stack:
        # Each peer has an allocator and threads of its own.
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for name in peers}

        def peer_seconds(name: str, workload: Variant) -> float | None:
            if name == llama_cpp_peer.NAME:
                return llama_cpp_peer.seconds(model, workload) if llama_cpp_peer.takes(model, workload) else None
            return processes[name].submit(_resident_seconds, name, shape, device, workload).result()

        for workload in workloads:
            turns = [
                (our_seconds(model, workload), *(peer_seconds(name, workload) or 0 for name in peers))
                for _ in range(rounds)
            ]
            ours, *theirs = map(statistics.median, zip(*turns, strict=True))
            yield ours, floor_seconds(workload, model, ceilings), dict(zip(peers, theirs, strict=True))


def _resident_seconds(name: str, shape: str, device: torch.device, workload: Variant) -> float | None:
    return _resident_timer(name, shape, device)(workload)
