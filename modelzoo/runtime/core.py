"""The cache, batch and graphs that an engine's calls share, and the turns that they take with them."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import nn

from modelzoo.layers.fusion.step import running
from modelzoo.platforms import batch_invariant, platform_for
from modelzoo.runtime.execution.runner import Runner
from modelzoo.runtime.inspection.model_info import ModelInfo, evaluating
from modelzoo.runtime.protocol import empty_cache_for
from modelzoo.runtime.rank_group import RankGroup
from modelzoo.runtime.requests.request import R
from modelzoo.runtime.scheduling.block_manager import BlockManager
from modelzoo.runtime.scheduling.block_pool import BlockPool, Limits
from modelzoo.runtime.scheduling.prefix_cache import CacheValidator, ModelState
from modelzoo.runtime.scheduling.scheduler import Scheduler

T = TypeVar("T")


@dataclass
class _Call:
    #: The model and the switches that its blocks are being computed with.
    terms: tuple[ModelInfo, object]
    #: Only until its caller has run, who may edit a weight and put it back unseen.
    shares_with_others: bool
    #: If its own requests share blocks from either side of a callback: the model that filled those.
    state: ModelState | None


class EngineCore:
    """One call runs at a time. A stream gives up its turn between tokens, and its blocks if another call needs them."""

    def __init__(self, model: nn.Module, limits: Limits, keeps_prefixes: bool, is_invariant: bool) -> None:
        self._model = model
        self._is_invariant = is_invariant
        self._limits = limits
        self._lock = threading.Lock()
        self._running_thread: int | None = None
        #: The calls that may hold blocks, and which of them have ended.
        self._calls: dict[Scheduler, _Call] = {}
        self._ended: deque[Scheduler] = deque()
        #: Set while blocks or graphs are being changed. An error or Ctrl-C may then have stopped that anywhere.
        self._is_midway = False
        with torch.inference_mode(False), evaluating(model.modules()):
            self._info = ModelInfo(model)
            self.ranks = RankGroup(self._info.group)
            self._validator = CacheValidator(model, keeps_prefixes, self.ranks)
            self.pool = BlockPool(empty_cache_for(model, limits.block_size), limits, self.ranks)
            self.runner = Runner(model, self.pool, limits, self.ranks)

    def in_turn(self, work: Callable[[], T]) -> T:
        """Give `work` sole use of the model, as it is now, in eval mode.

        This is no context manager, since Ctrl-C at the edge of one would leave the lock taken.
        """
        if self._running_thread == threading.get_ident():
            raise RuntimeError("The engine was called from inside its own step. Use a second Engine for that.")
        outer_step = running.fusion
        # Not inference mode, even if the caller's: buffers outlive the call, and hooks may keep what they see.
        with self._lock, torch.inference_mode(False), torch.no_grad(), ExitStack() as modes:
            try:
                self._running_thread = threading.get_ident()
                modes.enter_context(evaluating(self._info.modules))
                self._reclaim_blocks()
                self._modes = modes
                self.follow_model()
                if self._is_invariant:
                    modes.enter_context(batch_invariant())
                self._is_midway = False
                result = work()
                self._is_midway = False
                self._reclaim_blocks()
                return result
            except BaseException:
                running.fusion = outer_step  # Ctrl-C may have kept the step from ending.
                if self._is_midway:  # At once, since it may be memory that ran out.
                    with suppress(Exception):
                        self.clear()
                        self._is_midway = False
                raise
            finally:
                self._running_thread = None

    def follow_model(self) -> None:
        """Within a turn, after the caller's code has run."""
        if not self._info.is_current():
            self._modes.enter_context(evaluating(self._model.modules()))
            info = ModelInfo(self._model)
            if info.cache_layout != self._info.cache_layout:
                self.clear()
            self._info = info

    def agree_on(self, call: object) -> None:
        """With a split model: check that every rank has been asked the same, and would run it in the same steps."""
        if self.ranks.group is not None:
            self.ranks.agree("the prompts or the options", call)
            self._agree_on_code()

    def fit(self, tokens: int) -> int:
        """The smaller of `tokens` and the longest sequence that a call starting now could serve."""
        return self.pool.fit(tokens, slides=self._validator.allows_sliding(self._info))

    def start(
        self,
        requests: list[R],
        *,
        is_stream: bool = False,
        has_callback: bool = False,
        merged: Callable[[list[R]], list[R]] = list,
    ) -> Scheduler[R]:
        """Start a call, during a turn. It ends with that turn, unless it is a stream.

        Where requests may share work, only those that `merged` gives are run.
        """
        policy, is_new = self._validator.for_call(self._info)
        self._is_midway = True
        longest = max((request.max_length for request in requests), default=1)
        self.runner.start_call(self._info, self._validator.impure, longest)
        # One rank alone may have been interrupted.
        blocks = [(group.size, group.num_free, len(group.cached)) for group in self.pool.groups]
        if not self.ranks.are_alike("starting a call", (is_new, blocks, self.runner.graphs.state())):
            self.clear()
            policy, is_new = self._validator.for_call(self._info)
            self.runner.start_call(self._info, self._validator.impure, longest)
        requests = requests if policy.salt is None else merged(requests)
        for group in self.pool.groups if is_new else ():
            group.forget_idle()
        core = weakref.proxy(self)  # With a cycle, deleting the engine would not free the cache at once.
        block_manager = BlockManager(self.pool, policy, lambda asking: core._evict_others(asking))
        scheduler = Scheduler(requests, block_manager, self.runner.batch.max_tokens, self.runner.batch.max_sequences)
        if not is_stream:
            self.end(scheduler)
        shares = has_callback and len(requests) > 1 and any(request.hashes is not None for request in requests)
        state = ModelState(self._info) if shares else None
        self._calls[scheduler] = _Call((self._info, self._info.switches()), policy.keeps, state)
        return scheduler

    def resume(self, scheduler: Scheduler) -> None:
        """Go on with a call, after its caller has had the chance to change the model, the modes or any weight."""
        info, call = self._info, self._calls[scheduler]
        terms = info, info.switches()
        self.runner.hooks.after_caller()
        changes = not self.runner.is_set_for(info), terms != call.terms or call.shares_with_others
        is_unset, has_changed = map(any, zip(*self.ranks.every("resuming a call", changes), strict=True))
        if is_unset or has_changed:
            self._agree_on_code()
            policy = self._validator.for_rest_of_call(info, scheduler.block_manager.policy)
            self._is_midway = True
            scheduler.change_policy(policy)
            call.terms, call.shares_with_others = terms, False
        self._is_midway = True
        if is_unset:
            self.runner.follow(info, self._validator.impure)
        if call.state is not None:  # Reading every weight costs too much for each step, but little beside a prompt.
            scheduler.block_manager.before_sharing = partial(EngineCore._look_for_edits, weakref.proxy(self), call)

    def end(self, scheduler: Scheduler) -> None:
        """This needs no turn, since a stream may be closed at any moment. The next one takes its blocks back."""
        self._ended.append(scheduler)

    def clear(self) -> None:
        """Free the cache and the graphs, whatever state they are in. Open streams compute their tokens again."""
        self._is_midway = True
        for scheduler in self._calls:
            scheduler.restart()
        device = self.pool.cache.device
        self.pool.replace(empty_cache_for(self._model, self._limits.block_size))
        self._validator.forget()
        self.runner.reset()
        platform_for(device).release_memory()

    def _look_for_edits(self, call: _Call, block_manager: BlockManager) -> None:
        if self.ranks.any("looking for changes", call.state is None or not call.state.describes(self._info)):
            block_manager.policy = self._validator.for_rest_of_call(self._info, block_manager.policy)
            call.state = ModelState(self._info)

    def _agree_on_code(self) -> None:
        info, limits = self._info, (self._limits, self._validator.keeps)
        code = info.why_python_must_run() is None, len(info.unknown_modules), info.switches()[1:]
        self.ranks.agree("the engine's settings, or the model's hooks or code", (limits, code))

    def _reclaim_blocks(self) -> None:
        if self._is_midway:
            self.clear()
        while self._ended:
            self._is_midway = True
            self.pool.forget_free_memory()
            if self._ended[0] in self._calls:
                self._ended[0].evict()
                del self._calls[self._ended[0]]
            self._ended.popleft()
        self._is_midway = False

    def _evict_others(self, asking: BlockManager) -> None:
        for scheduler in self._calls:
            if scheduler.block_manager is not asking:
                scheduler.evict()
