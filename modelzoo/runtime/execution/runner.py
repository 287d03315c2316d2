"""Running the model on a scheduled step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from modelzoo.layers import RaggedBatch
from modelzoo.layers.fusion.compiled import Compiler
from modelzoo.layers.fusion.step import Fusion
from modelzoo.layers.state.shape import StepShape
from modelzoo.models import CausalLM
from modelzoo.platforms import platform_for
from modelzoo.platforms.switches import switches
from modelzoo.runtime import protocol
from modelzoo.runtime.execution.advance import Advance, read_report, report_of
from modelzoo.runtime.execution.sampler import Sampler
from modelzoo.runtime.graphs.pieces import Pieces
from modelzoo.runtime.graphs.steps import StepGraphs, allows_pieces
from modelzoo.runtime.hooks.watch import HookWatch
from modelzoo.runtime.inspection.model_info import ModelInfo, why_intercepted
from modelzoo.runtime.rank_group import RankGroup
from modelzoo.runtime.requests.options import SamplingParams
from modelzoo.runtime.requests.request import Request
from modelzoo.runtime.scheduling.block_pool import BlockPool, Limits
from modelzoo.runtime.scheduling.scheduler import Chunk

#: Block tables are this long at least, so that ordinary calls share one batch and its graphs.
_MIN_TABLE_TOKENS = 4096
#: A shrinking batch keeps its larger graph until it has stayed at one size this long: a new graph costs several steps.
_STEPS_BEFORE_SHRINKING = 8

NOT_FINITE = "The model's logits are not finite. Check its weights or, in float16, try bfloat16."


class Download:
    """Copies a step's results to the host, without holding up the steps that are queued after it."""

    def __init__(self, tensors: Sequence[Tensor], ranks: RankGroup) -> None:
        platform = platform_for(device := tensors[0].device)
        self._tensors = [tensor.to("cpu", non_blocking=platform.asynchronous, copy=True) for tensor in tensors]
        self._copied, self._ranks = platform.record_event(device), ranks

    def wait(self) -> list[Tensor]:
        if self._copied is not None:
            self._ranks.wait_for(self._copied)
        return self._tensors


class _Padding(NamedTuple):
    """A graphed step's shape, the fewest rows that would have done, and for how many steps that number has held."""

    shape: StepShape
    needed: int
    age: int


@dataclass(eq=False)
class Step:
    """A queued step that chooses a token for each of `requests`, in the order of its rows."""

    requests: list[Any]
    #: On the device, and only until the next step.
    report: Tensor
    download: Download
    #: Whether it leaves the batch on the device set for each of its rows' next token.
    advances: bool
    padding: _Padding | None


class Runner:
    """Owns the batch, and the sampler and graphs that read it."""

    def __init__(self, model: nn.Module, pool: BlockPool, limits: Limits, ranks: RankGroup) -> None:
        self.model = model
        self.pool = pool
        self.graphs, self._pieces = StepGraphs(ranks), Pieces()
        self._ranks = ranks
        self._advance = Advance()
        self._fusion: Fusion | None = None
        self._info: ModelInfo
        self._impure: Mapping[str, str] = {}
        self._last_step: Step | None
        self._limits = (limits.max_batch_tokens, min(limits.max_batch_sequences, limits.max_batch_tokens))
        self.reset(_MIN_TABLE_TOKENS)

    def start_call(self, info: ModelInfo, impure: Mapping[str, str], max_length: int) -> None:
        if max_length > self.batch.max_length:
            self.reset(1 << (max_length - 1).bit_length())
        self.follow(info, impure)

    def is_set_for(self, info: ModelInfo) -> bool:
        """Whether the next step would follow the model and the modes as they are now."""
        return info is self._info and info.switches() == self._switches and not self.graphs.are_stale()

    def follow(self, info: ModelInfo, impure: Mapping[str, str]) -> None:
        """`impure` names the modules whose Python must run at every step."""
        self.graphs.follow(info, impure)
        self._pieces.follow(info, impure)
        platform = platform_for(info.device)
        if self._fusion is None or (self._info, self._impure, self._fusion.platform) != (info, impure, platform):
            pure = (each for each in info.user_modules if info.names[each] not in impure and not why_intercepted(each))
            compiler = Compiler(pure) if platform.compiles_user_code else None
            self._fusion = Fusion(self.model, info.device, compiler)
            self.hooks = HookWatch(self.model, info, self._pieces.heed)
        self.hooks.start_call()
        self._info, self._impure, self._switches, self._last_step = info, impure, info.switches(), None

    def reset(self, max_length: int | None = None) -> None:
        """Start again with a new batch over the pool's cache, and no graphs."""
        self.graphs.drop()
        self._pieces.drop()
        self.batch: RaggedBatch = RaggedBatch(self.pool.cache, *self._limits, max_length or self.batch.max_length)
        self._sampler = Sampler(self.pool.cache.device, self.batch.max_sequences)
        self._last_step = None

    def can_follow(self, step: Step) -> bool:
        """Whether the next step may start before the host knows this one's tokens. Only a hook can be made to wait."""
        has_only_hooks = self.graphs.waits_for_hooks and not self._impure and not self._info.has_opted_out
        is_quiet = self.graphs.obstacle is None or has_only_hooks
        return is_quiet and step is self._last_step and platform_for(self.pool.cache.device).queues_replays

    def results(self, step: Step) -> Iterator[tuple[Any, int, float]]:
        """Wait for the step, and give each request with its token and that token's log-probability."""
        return zip(step.requests, *read_report(*step.download.wait()), strict=False)

    def upload(self, values: Sequence[int], dtype: torch.dtype = torch.int64) -> Tensor:
        device = self.pool.cache.device
        return platform_for(device).upload(values, dtype, device)

    def choose_tokens(
        self, chunks: Sequence[Chunk], params: SamplingParams, before_hooks: Callable[[], None] | None = None
    ) -> Step:
        """Queue a step. Tokens that the host does not know yet are those that the last step chose."""
        last, self._last_step = self._last_step, None
        requests = [chunk.request for chunk in chunks if chunk.is_last]
        self._sampler.assign(requests, params)
        padding, advances = self._padding(chunks, last), False
        if padding is not None and self.graphs.takes(padding.shape):
            report = self._graphed(chunks, padding.shape, params, last)
            advances = padding.shape.is_decode and len(requests) == len(chunks)
        else:
            padding = padding if self._is_in_pieces else None
            self._feed(chunks, padding and padding.shape, last)
            with self._forward(padding and padding.shape, before_hooks) as (output, batch):
                report = report_of(*self._choose(output, batch, len(requests), params))
        self._last_step = Step(requests, report, Download([report], self._ranks), advances, padding)
        return self._last_step

    def token_logprobs(self, chunks: Sequence[Chunk], rows: Sequence[int], targets: Sequence[int]) -> Download:
        """Queue a step, for the log-probabilities that these rows give to `targets`, and whether those are greedy.

        The head's rows differ from step to step, so only the blocks are replayed.
        """
        padding = self._padding(chunks, None) if self.graphs.obstacle is None or self._is_in_pieces else None
        shape = padding.shape if padding and allows_pieces(self._info) else None
        self._fill(chunks, shape, all_logits=True)
        with self._forward(shape) as (output, batch):
            scored = protocol.token_logprobs(output, batch, self.upload(rows), self.upload(targets))
        return Download(scored, self._ranks)

    @property
    def _is_in_pieces(self) -> bool:
        return self.graphs.obstacle is not None and self.graphs.obstacle.allows_pieces

    def _padding(self, chunks: Sequence[Chunk], last: Step | None) -> _Padding | None:
        """None for a step that is no graph. It depends on this call alone, as sizes decide how results are rounded."""
        platform, batch = platform_for(self.pool.cache.device), self.batch
        if any(chunk.stop - chunk.start > 1 for chunk in chunks):
            if self._ranks.group is not None or switches.batch_invariant:
                return None
            spans = [(chunk.start, chunk.stop - chunk.start) for chunk in chunks]
            shape = StepShape.of_prompts(spans, platform.graph_tokens, batch.max_tokens, batch.max_sequences)
            return shape and _Padding(shape, 0, 0)
        if (needed := platform.graph_rows(len(chunks))) is None:
            return None
        rows = needed = min(needed, batch.max_sequences)
        age, before = 0, last and last.padding
        if (
            platform.queues_replays
            and last
            and before
            and before.shape.is_decode
            and chunks[0].request in last.requests
        ):
            age = before.age + 1 if needed == before.needed else 0
            rows = max(needed, before.shape.tokens if age < _STEPS_BEFORE_SHRINKING else 0)
        return _Padding(StepShape.of_decode(rows), needed, age)

    def _graphed(self, chunks: Sequence[Chunk], shape: StepShape, params: SamplingParams, last: Step | None) -> Tensor:
        replay = self.graphs.find(shape, params, self.pool.version)
        # Where the batch's fields lie depends on its size.
        is_laid_out = last and last.advances and self.batch.shape == shape
        if replay and last and is_laid_out and [chunk.request for chunk in chunks] == last.requests:
            self._add_new_blocks(chunks)
        else:
            self._feed(chunks, shape, last)
        if replay is not None:
            return replay()

        def step() -> Tensor:
            with self._forward() as (output, batch):
                tokens, logprobs = self._choose(output, batch, shape.sequences, params)
            return self._advance(logprobs, tokens, batch) if shape.is_decode else report_of(tokens, logprobs)

        return self.graphs.run_new(shape, params, step, self.batch)

    def _add_new_blocks(self, chunks: Sequence[Chunk]) -> None:
        """All that the device lacks when the last step's requests go on."""
        size, batch = self.pool.cache.block_size, self.batch
        entering = [(row, chunk.start // size) for row, chunk in enumerate(chunks) if chunk.start % size == 0]
        if entering:
            blocks = [chunks[row].request.blocks[g][i] for g in range(len(batch.slots)) for row, i in entering]
            values = [*chain.from_iterable(zip(*entering, strict=True)), *blocks, *(block * size for block in blocks)]
            uploaded = self.upload(values, torch.int32).view(-1, len(entering))
            (rows, columns), (tables, slots) = uploaded[:2].long(), uploaded[2:].chunk(2)
            batch.block_tables[:, rows, columns], batch.slots[:, rows] = tables, slots

    def _feed(self, chunks: Sequence[Chunk], pad_to: StepShape | None, last: Step | None) -> None:
        unknown = self._fill(chunks, pad_to)
        if unknown:
            assert last is not None
            row_of = {request: row for row, request in enumerate(last.requests)}
            rows, sources, newest = list(unknown.values()), [row_of[request] for request in unknown], last.report[0]
            if rows == sources == list(range(len(rows))):
                self.batch.token_ids[: len(rows)] = newest[: len(rows)]
            else:
                self.batch.token_ids[self.upload(rows)] = newest[self.upload(sources)]

    def _fill(
        self, chunks: Sequence[Chunk], pad_to: StepShape | None, *, all_logits: bool = False
    ) -> dict[Request, int]:
        """Returns the rows that hold a placeholder for a request's token that is still on the device."""
        batch = self.batch
        batch.clear(all_logits=all_logits)
        unknown, rows = {}, 0
        for request, start, stop, _ in chunks:
            tokens = request.tokens[start:stop]
            rows += stop - start
            if len(tokens) < stop - start:
                tokens.append(0)
                unknown[request] = rows - 1
            batch.insert_sequence(tokens, request.blocks, cached_length=start, prompt_length=request.prompt_length)
        batch.finalize(pad_to)
        return unknown

    def _choose(self, output: Any, batch: RaggedBatch, rows: int, params: SamplingParams) -> tuple[Tensor, Tensor]:
        logits = protocol.next_token_logits(output, batch)[:rows]
        positions = batch.last_tokens(batch.positions) if params.temperature else batch.positions
        return self._sampler.choose(logits, positions[:rows], params)

    @contextmanager
    def _forward(
        self, in_pieces: StepShape | None = None, before_hooks: Callable[[], None] | None = None
    ) -> Iterator[tuple[Any, RaggedBatch]]:
        """The model's output, whose head may still have to run, and the batch that it was given."""
        batch, pieces = self.batch, None
        assert self._fusion is not None
        if in_pieces is not None:
            batch, pieces = self._pieces.start_step(batch, in_pieces, self.pool.version), self._pieces
        self.pool.cache.start_pass()
        with self.hooks.during(batch, before_hooks):
            yield self._fusion.run(batch, returns_only_logits=isinstance(self.model, CausalLM), pieces=pieces), batch
