"""The cache, batch and graphs that an engine's calls share, and the turns that they take with them."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from modelzoo.platforms import platform_for
from modelzoo.runtime.block_pool import BlockPool
from modelzoo.runtime.runner import Runner, cache_layout, empty_cache_for
from modelzoo.runtime.scheduler import R, Scheduler


@dataclass(frozen=True)
class Limits:
    block_size: int
    max_batch_tokens: int
    max_batch_sequences: int
    kv_cache_tokens: int | None
    memory_share: float


class Workspace:
    """One call runs at a time. A stream gives up its turn between tokens, and its blocks if another call needs them."""

    def __init__(self, model: nn.Module, limits: Limits) -> None:
        self._model = model
        self._limits = limits
        self._lock = threading.Lock()
        self._running_thread: int | None = None
        self._schedulers: set[Scheduler] = set()
        self._blocks_to_reclaim = False
        self._modules: list[nn.Module] = []
        self._layout = cache_layout(model)
        with torch.inference_mode(False):
            self.pool = BlockPool(
                empty_cache_for(model, limits.block_size), limits.kv_cache_tokens, limits.memory_share
            )
            self.runner = Runner(model, self.pool, limits.max_batch_tokens, limits.max_batch_sequences)

    @contextmanager
    def turn(self, *, resumes: bool = False) -> Iterator[None]:
        """Sole use of the model, in eval mode. Unless a stream `resumes`, first follow any change to the model."""
        if self._running_thread == threading.get_ident():
            raise RuntimeError("The engine was called from inside its own step. Use a second Engine for that.")
        # Not inference mode, even if the caller's: buffers outlive the call, and hooks may keep what they see.
        with self._lock, torch.inference_mode(False), torch.no_grad():
            if not resumes:
                self._modules = list(self._model.modules())
            try:
                self._running_thread = threading.get_ident()
                with evaluating(self._modules):
                    if not resumes and cache_layout(self._model) != self._layout:
                        self.clear()
                    self._reclaim_blocks()
                    yield
            finally:
                self._running_thread = None

    @contextmanager
    def scheduled(self, requests: list[R]) -> Iterator[Scheduler[R]]:
        """Start a call. Enter during a turn; leaving needs none, since a stream may be closed at any moment."""
        self.runner.start_call(max((request.max_length for request in requests), default=1))
        limits = (self.runner.batch.max_tokens, self.runner.batch.max_sequences)
        scheduler = Scheduler(requests, self.pool, *limits, self._evict_others)
        self._schedulers.add(scheduler)
        try:
            yield scheduler
        finally:
            self._schedulers.discard(scheduler)
            self._blocks_to_reclaim = True

    def clear(self) -> None:
        """Free the cache and the graphs."""
        for scheduler in list(self._schedulers):
            scheduler.evict()
        device = self.pool.cache.device
        self._layout = cache_layout(self._model)
        self.pool.cache = empty_cache_for(self._model, self._limits.block_size)
        self.pool.reset()
        self.runner.reset()
        platform_for(device).release_memory()

    def _reclaim_blocks(self) -> None:
        if self._blocks_to_reclaim:
            self._blocks_to_reclaim = False
            # Counting from what open calls hold is right however the others ended.
            self.pool.reset(held={block for scheduler in list(self._schedulers) for block in scheduler.blocks})

    def _evict_others(self, asking: Scheduler) -> None:
        for scheduler in list(self._schedulers):
            if scheduler is not asking:
                scheduler.evict()
        self._reclaim_blocks()  # A stream may have been closed during this call.


@contextmanager
def evaluating(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Eval mode, after which each module gets its own mode back."""
    training = [vars(module) for module in modules if module.training]
    try:
        for attributes in training:
            attributes["training"] = False
        yield
    finally:
        for attributes in training:
            attributes["training"] = True
