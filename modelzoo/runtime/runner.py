"""Running the model on a scheduled step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from modelzoo.layers import RaggedBatch
from modelzoo.platforms import platform_for
from modelzoo.runtime import protocol
from modelzoo.runtime.advance import Advance, read_report, report_of
from modelzoo.runtime.block_pool import BlockPool, Limits
from modelzoo.runtime.fusion import plans_for
from modelzoo.runtime.graphs import DecodeGraphs
from modelzoo.runtime.holdings import Request
from modelzoo.runtime.options import Rules
from modelzoo.runtime.peers import Peers
from modelzoo.runtime.sampler import Sampler
from modelzoo.runtime.scheduler import Chunk
from modelzoo.runtime.survey import Survey

#: Block tables are this long at least, so that ordinary calls share one batch and its graphs.
_MIN_TABLE_TOKENS = 4096
#: A shrinking batch keeps its larger graph until it has stayed at one size this long: a new graph costs several steps.
_STEPS_BEFORE_SHRINKING = 8

NOT_FINITE = "The model's logits are not finite. Check its weights or, in float16, try bfloat16."


class Download:
    """Copies a step's results to the host, without holding up the steps that are queued after it."""

    def __init__(self, tensors: Sequence[Tensor], peers: Peers) -> None:
        platform = platform_for(device := tensors[0].device)
        self._tensors = [tensor.to("cpu", non_blocking=platform.asynchronous) for tensor in tensors]
        self._copied, self._peers = platform.record_event(device), peers

    def wait(self) -> list[Tensor]:
        if self._copied is not None:
            self._peers.wait_for(self._copied)
        return self._tensors


class _Padding(NamedTuple):
    """A graphed step's rows, the fewest that would have done, and for how many steps that number has held."""

    rows: int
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
    """Owns the batch, and the sampler, plans and graphs that read it."""

    def __init__(self, model: nn.Module, pool: BlockPool, limits: Limits, peers: Peers) -> None:
        self.model = model
        self.pool = pool
        self.graphs = DecodeGraphs(peers)
        self._peers = peers
        self._advance = Advance()
        self._plans: dict[nn.Module, Any] = {}
        self._planned_for: object = None
        self._last_step: Step | None
        self._limits = (limits.max_batch_tokens, min(limits.max_batch_sequences, limits.max_batch_tokens))
        self.reset(_MIN_TABLE_TOKENS)

    def start_call(self, survey: Survey, max_length: int) -> None:
        if max_length > self.batch.max_length:
            self.reset(1 << (max_length - 1).bit_length())
        self.graphs.start_call(survey)
        self._survey, self._switches, self._last_step = survey, survey.switches(), None

    def is_set_for(self, survey: Survey) -> bool:
        """Whether the next step would follow the model and the modes as they are now."""
        return survey is self._survey and survey.switches() == self._switches and not self.graphs.are_stale()

    def start_again(self, survey: Survey) -> None:
        self.graphs.start_again(survey)
        self._survey, self._switches, self._last_step = survey, survey.switches(), None

    def reset(self, max_length: int | None = None) -> None:
        """Start again with a new batch over the pool's cache, and no graphs."""
        self.graphs.drop()
        self.batch: RaggedBatch = RaggedBatch(self.pool.cache, *self._limits, max_length or self.batch.max_length)
        self._sampler = Sampler(self.pool.cache.device, self.batch.max_sequences)
        self._last_step = None

    def can_follow(self, step: Step) -> bool:
        """Whether the next step may start before the host knows this one's tokens. A hook would notice a spare step."""
        runs_behind = platform_for(self.pool.cache.device).queues_replays
        return runs_behind and step is self._last_step and self.graphs.obstacle is None

    def results(self, step: Step) -> Iterator[tuple[Any, int, float]]:
        """Wait for the step, and give each request with its token and that token's log-probability."""
        return zip(step.requests, *read_report(*step.download.wait()), strict=False)

    def upload(self, values: Sequence[int], dtype: torch.dtype = torch.int64) -> Tensor:
        device = self.pool.cache.device
        return platform_for(device).upload(values, dtype, device)

    def choose_tokens(self, chunks: Sequence[Chunk], rules: Rules) -> Step:
        """Queue a step. Tokens that the host does not know yet are those that the last step chose."""
        last, self._last_step = self._last_step, None
        requests = [chunk.request for chunk in chunks if chunk.is_last]
        self._sampler.assign(requests, rules)
        if padding := self._padding(chunks, last):
            report = self._graphed(chunks, padding.rows, rules, last)
            advances = len(requests) == len(chunks)
        else:
            self._feed(chunks, None, last)
            report, advances = report_of(*self._choose(len(requests), rules)), False
        self._last_step = Step(requests, report, Download([report], self._peers), advances, padding)
        return self._last_step

    def token_logprobs(self, chunks: Sequence[Chunk], rows: Sequence[int], targets: Sequence[int]) -> Download:
        """Queue a step, for the log-probabilities that these rows give to `targets`, and whether those are greedy."""
        self._fill(chunks, None, all_logits=True)
        scored = protocol.token_logprobs(self._forward(), self.batch, self.upload(rows), self.upload(targets))
        return Download(scored, self._peers)

    def _padding(self, chunks: Sequence[Chunk], last: Step | None) -> _Padding | None:
        """None for a step that is no graph. It depends on this call alone, as sizes decide how results are rounded."""
        platform = platform_for(self.pool.cache.device)
        if self.graphs.obstacle is not None or any(chunk.stop - chunk.start > 1 for chunk in chunks):
            return None
        if (needed := platform.graph_rows(len(chunks))) is None:
            return None
        needed = min(needed, self.batch.max_sequences)
        if platform.queues_replays and last and last.padding and chunks[0].request in last.requests:
            age = last.padding.age + 1 if needed == last.padding.needed else 0
            return _Padding(max(needed, last.padding.rows if age < _STEPS_BEFORE_SHRINKING else 0), needed, age)
        return _Padding(needed, needed, 0)

    def _graphed(self, chunks: Sequence[Chunk], size: int, rules: Rules, last: Step | None) -> Tensor:
        replay = self.graphs.find(size, rules, self.pool.version)
        # Where the batch's fields lie depends on its size.
        is_laid_out = last and last.advances and len(self.batch.token_ids) == size
        if replay and last and is_laid_out and [chunk.request for chunk in chunks] == last.requests:
            self._add_new_blocks(chunks)
        else:
            self._feed(chunks, size, last)
        if replay is not None:
            return replay()

        def step() -> Tensor:
            tokens, logprobs = self._choose(size, rules)
            return self._advance(logprobs, tokens, self.batch)

        return self.graphs.run_new(size, rules, step, self.batch)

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

    def _feed(self, chunks: Sequence[Chunk], pad_to: int | None, last: Step | None) -> None:
        unknown = self._fill(chunks, pad_to)
        if unknown:
            assert last is not None
            row_of = {request: row for row, request in enumerate(last.requests)}
            rows, sources, newest = list(unknown.values()), [row_of[request] for request in unknown], last.report[0]
            if rows == sources == list(range(len(rows))):
                self.batch.token_ids[: len(rows)] = newest[: len(rows)]
            else:
                self.batch.token_ids[self.upload(rows)] = newest[self.upload(sources)]

    def _fill(self, chunks: Sequence[Chunk], pad_to: int | None, *, all_logits: bool = False) -> dict[Request, int]:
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

    def _choose(self, rows: int, rules: Rules) -> tuple[Tensor, Tensor]:
        batch = self.batch
        logits = protocol.next_token_logits(self._forward(), batch)[:rows]
        positions = batch.last_tokens(batch.positions) if rules.temperature else batch.positions
        return self._sampler.choose(logits, positions[:rows], rules)

    def _forward(self) -> Any:
        platform = platform_for(self.pool.cache.device)
        unwatched = not self._survey.user_modules and self._survey.why_python_must_run() is None
        if self._planned_for != (self._survey, platform, unwatched):
            self._plans = plans_for(self.model, platform, unwatched=unwatched)
            self._planned_for = (self._survey, platform, unwatched)
        self.batch.plans = self._plans
        self.pool.cache.start_pass()
        return self.model(self.batch.token_ids, batch=self.batch)
