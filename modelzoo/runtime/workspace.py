"""The cache, batch and graphs that an engine's calls share, and the turns that they take with them."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TypeVar

import torch
from torch import nn

from modelzoo.platforms import batch_invariant, platform_for
from modelzoo.runtime.block_pool import BlockPool, Limits
from modelzoo.runtime.holdings import Holdings
from modelzoo.runtime.peers import Peers
from modelzoo.runtime.reuse import ReusePolicy
from modelzoo.runtime.runner import Runner, empty_cache_for
from modelzoo.runtime.scheduler import R, Scheduler
from modelzoo.runtime.survey import Survey, evaluating

T = TypeVar("T")


class Workspace:
    """One call runs at a time. A stream gives up its turn between tokens, and its blocks if another call needs them."""

    def __init__(self, model: nn.Module, limits: Limits, keeps_prefixes: bool, is_invariant: bool) -> None:
        self._model = model
        self._is_invariant = is_invariant
        self._limits = limits
        self._policy = ReusePolicy(keeps_prefixes)
        self._lock = threading.Lock()
        self._running_thread: int | None = None
        #: Those of the calls that may hold blocks, and which of these calls have ended.
        self._schedulers: list[Scheduler] = []
        self._ended: deque[Scheduler] = deque()
        #: Set while blocks or graphs are being changed. An error or Ctrl-C may then have stopped that anywhere.
        self._is_midway = False
        with torch.inference_mode(False), evaluating(model.modules()):
            self._survey = Survey(model)
            self.peers = Peers(self._survey.group)
            self.pool = BlockPool(empty_cache_for(model, limits.block_size), limits, self.peers)
            self.runner = Runner(model, self.pool, limits, self.peers)

    def in_turn(self, work: Callable[[], T], *, resumes: bool = False) -> T:
        """Give `work` sole use of the model, in eval mode. Unless it `resumes` a stream, first follow any change.

        This is no context manager, since Ctrl-C at the edge of one would leave the lock taken.
        """
        if self._running_thread == threading.get_ident():
            raise RuntimeError("The engine was called from inside its own step. Use a second Engine for that.")
        # Not inference mode, even if the caller's: buffers outlive the call, and hooks may keep what they see.
        with self._lock, torch.inference_mode(False), torch.no_grad(), ExitStack() as modes:
            try:
                self._running_thread = threading.get_ident()
                modes.enter_context(evaluating(self._survey.modules))
                self._reclaim_blocks()
                if not resumes and not self._survey.is_current():
                    modes.enter_context(evaluating(self._model.modules()))
                    survey = Survey(self._model)
                    if survey.cache_layout != self._survey.cache_layout:
                        self.clear()
                    self._survey = survey
                if self._is_invariant:
                    modes.enter_context(batch_invariant())
                self._is_midway = resumes
                result = work()
                self._is_midway = False
                self._reclaim_blocks()
                return result
            except BaseException:
                if self._is_midway:  # At once, since it may be memory that ran out.
                    with suppress(Exception):
                        self.clear()
                        self._is_midway = False
                raise
            finally:
                self._running_thread = None

    def agree_on(self, call: object) -> None:
        """With a split model: check that every rank has been asked the same, and would run it in the same steps."""
        if self.peers.group is not None:
            self.peers.agree("the prompts or the options", call)
            survey, limits = self._survey, (self._limits, self._policy.keeps)
            code = survey.why_python_must_run() is None, len(survey.user_modules), survey.switches()[1:]
            self.peers.agree("the engine's settings, or the model's hooks or code", (limits, code))

    @property
    def shares_prefixes(self) -> bool:
        return self._policy.allows_reuse(self._survey)

    def fit(self, tokens: int) -> int:
        """The smaller of `tokens` and the longest sequence that a call starting now could serve."""
        return self.pool.fit(tokens, slides=self.shares_prefixes)

    def start(self, requests: list[R], *, is_stream: bool = False) -> Scheduler[R]:
        """Start a call, during a turn. It ends with that turn, unless it is a stream."""
        self._is_midway = True
        longest = max((request.max_length for request in requests), default=1)
        self.runner.start_call(self._survey, longest)
        reuse, is_new = self._policy.for_call(self._survey)
        # One rank alone may have seen its share of the weights change, or have been interrupted.
        blocks = [(group.size, group.num_free, len(group.named)) for group in self.pool.groups]
        if not self.peers.are_alike("starting a call", (is_new, blocks, self.runner.graphs.state())):
            self.clear()
            self.runner.start_call(self._survey, longest)
            reuse, is_new = self._policy.for_call(self._survey)
        for group in self.pool.groups if is_new else ():
            group.forget_idle()
        workspace = weakref.proxy(self)  # With a cycle, deleting the engine would not free the cache at once.
        holdings = Holdings(self.pool, reuse, lambda asking: workspace._evict_others(asking))
        scheduler = Scheduler(requests, holdings, self.runner.batch.max_tokens, self.runner.batch.max_sequences)
        if not is_stream:
            self.end(scheduler)
        self._schedulers.append(scheduler)
        return scheduler

    def end(self, scheduler: Scheduler) -> None:
        """This needs no turn, since a stream may be closed at any moment. The next one takes its blocks back."""
        self._ended.append(scheduler)

    def clear(self) -> None:
        """Free the cache and the graphs, whatever state they are in. Open streams compute their tokens again."""
        self._is_midway = True
        for scheduler in self._schedulers:
            scheduler.restart()
        device = self.pool.cache.device
        self.pool.replace(empty_cache_for(self._model, self._limits.block_size))
        self._policy.forget()
        self.runner.reset()
        platform_for(device).release_memory()

    def _reclaim_blocks(self) -> None:
        if self._is_midway:
            self.clear()
        while self._ended:
            self._is_midway = True
            self.pool.forget_free_memory()
            if self._ended[0] in self._schedulers:
                self._ended[0].evict()
                self._schedulers.remove(self._ended[0])
            self._ended.popleft()
        self._is_midway = False

    def _evict_others(self, asking: Holdings) -> None:
        for scheduler in self._schedulers:
            if scheduler.holdings is not asking:
                scheduler.evict()
