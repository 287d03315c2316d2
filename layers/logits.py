"""From hidden states to logits, and to the log-probabilities of given tokens."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from modelzoo.layers.activation import soft_capped
from modelzoo.layers.dispatch.gradients import WithTensors, differentiable, is_transformed, recomputed
from modelzoo.layers.dispatch.op import KernelOp, MultiPlatformOp, kernel, widen
from modelzoo.layers.dispatch.stock import why_changed
from modelzoo.layers.distributed.reductions import gathered
from modelzoo.layers.fusion.seams import project
from modelzoo.layers.linear import Linear
from modelzoo.layers.state.batch import RaggedBatch
from modelzoo.platforms import cpu, triton
from modelzoo.platforms.overrides import override

Head = Callable[[Tensor], Tensor]

#: Scoring holds this many logits at a time: 256 MiB in fp32.
_LOGITS_PER_SLICE = 1 << 26
#: Training takes larger slices, since each one adds a whole matrix to the head's gradient.
_TRAINING_FACTOR = 4


class TokenLogprobs(NamedTuple):
    logprobs: Tensor
    #: Whether the token was the likeliest one.
    is_greedy: Tensor


class PromptScores(NamedTuple):
    #: For each prompt, the log-probability of every token but the first.
    logprobs: list[Tensor]
    #: Their mean per prompt; 0 for a prompt of one token.
    means: Tensor


class Logprobs(KernelOp):
    """The exact log-softmax, in fp32, of `logits` `[rows, vocabulary]` at one target per row.

    Returns it and each row's likeliest token, which is also the default target.
    """

    def forward_native(self, logits: Tensor, targets: Tensor | None = None) -> tuple[Tensor, Tensor]:
        _check_targets(logits, targets)
        likeliest = logits.argmax(-1)
        chosen = likeliest if targets is None else targets.long()
        return widen(logits).log_softmax(-1).gather(-1, chosen[:, None])[:, 0], likeliest

    def score(self, logits: Tensor, targets: Tensor) -> TokenLogprobs:
        logprobs, likeliest = self(logits, targets)
        return TokenLogprobs(logprobs, likeliest == targets)

    def decline_cuda(self, logits: Tensor, *args: Any, **kwargs: Any) -> str | None:
        return super().decline_cuda(logits)

    @kernel(backward=True)
    def forward_cuda(self, logits: Tensor, targets: Tensor | None = None) -> tuple[Tensor, Tensor]:
        def backward(grads: Any, logits: Tensor, logprobs: Tensor, likeliest: Tensor) -> tuple[Tensor]:
            out, chosen = logits.new_empty(logits.shape), likeliest if targets is None else targets
            triton.logprobs.token_logprobs_backward(grads[0], logits, chosen, logprobs, out)
            return (out,)

        _check_targets(logits, targets)
        logprobs, likeliest = differentiable(
            lambda logits: triton.logprobs.token_logprobs(logits, targets),
            backward,
            lambda logits: Logprobs.forward_native(self, logits, targets),
            logits,
            keeps_outputs=True,
        )
        return logprobs, likeliest

    def decline_cpu(self, logits: Tensor, targets: Tensor | None = None, *args: Any, **kwargs: Any) -> str | None:
        if reason := cpu.why_unusable(logits):
            return reason
        return None if targets is None or cpu.is_plain(targets) else "the targets are not in the host's memory"

    def forward_cpu(self, logits: Tensor, targets: Tensor | None = None) -> tuple[Tensor, Tensor]:
        _check_targets(logits, targets)
        return cpu.kernels.token_logprobs(logits, targets)


class LogitsProcessor(MultiPlatformOp):
    """Projects hidden states through the model's head: `processor(hidden, head, batch)`.

    With a `RaggedBatch`, only each sequence's last token is projected. The head may have more rows than `vocab_size`,
    and with a `group` each rank's head holds one equal shard of them. `scale` applies before `soft_cap`.
    """

    #: A `vocab_size` for which the head was built with no padding, so that a wider head can only mean more tokens.
    unpadded_size: int | None = None

    def __init__(
        self,
        vocab_size: int,
        *,
        scale: float = 1.0,
        soft_cap: float | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__()
        self.vocab_size = vocab_size
        self.scale = scale
        self.soft_cap = soft_cap
        self.group = group
        self.logprobs = Logprobs()

    @property
    def kept_columns(self) -> int | None:
        """How many of the head's outputs are logits; None for all."""
        return None if self.group is None and self.vocab_size == self.unpadded_size else self.vocab_size

    def forward_native(self, hidden: Tensor, head: Head, batch: RaggedBatch | None = None) -> Tensor:
        if batch is not None and not batch.all_logits:
            hidden = batch.last_tokens(hidden)
        logits = project(head, hidden, soft_cap=self.soft_cap if self.scale == 1 else None)
        if self.group is not None:
            logits = gathered(logits, self.group)
        if logits.shape[-1] > (self.kept_columns or logits.shape[-1]):
            logits = logits[..., : self.kept_columns]
        return logits if self.scale == 1 else soft_capped(logits * self.scale, self.soft_cap)

    def token_logprobs(self, hidden: Tensor, head: Head, targets: Tensor) -> TokenLogprobs:
        """The log-probability that each row of `hidden` gives its target. Logits exist a slice of rows at a time."""
        rows = self.rows_per_slice()
        *earlier, last = zip(hidden.split(rows), targets.split(rows), strict=True)

        def score(head: Head, hidden: Tensor, targets: Tensor) -> TokenLogprobs:
            return self.logprobs.score(self(hidden, head), targets)

        repeatable = _bound(head) if torch.is_grad_enabled() and earlier and is_repeatable(self, head) else None
        slices = [
            score(head, *pair) if repeatable is None else recomputed(score, repeatable, *pair) for pair in earlier
        ]
        slices.append(score(head, *last))  # The backward pass starts here, so this one may as well keep its logits.
        return TokenLogprobs(*map(torch.cat, zip(*slices, strict=True)))

    def rows_per_slice(self) -> int:
        return max(1, _LOGITS_PER_SLICE * (_TRAINING_FACTOR if torch.is_grad_enabled() else 1) // self.vocab_size)

    def score_prompts(self, hidden: Tensor, head: Head, batch: RaggedBatch) -> PromptScores:
        """Score the whole prompts that `batch` holds."""
        if any(sequence.cached_length for sequence in batch.sequences):
            raise ValueError("score_prompts needs whole prompts; use token_logprobs for those with a cached prefix.")
        logprobs = self.token_logprobs(hidden, head, batch.token_ids.roll(-1)).logprobs
        per_prompt = [logprobs[sequence.rows][:-1] for sequence in batch.sequences]
        means = [values.sum() / max(len(values), 1) for values in per_prompt]
        return PromptScores(per_prompt, torch.stack(means) if means else logprobs[:0])


def is_repeatable(processor: LogitsProcessor, head: Any) -> bool:
    """Whether projecting again later, with the same weights, is sure to give the same logits.

    By then a hook may have been removed, or user code switched to another mode, so those keep their logits instead.
    """
    if not isinstance(head, nn.Linear) or getattr(head, "summing_group", None) or override() or is_transformed():
        return False
    if not isinstance(processor, LogitsProcessor):
        return False
    return all(why_changed(module) is None for module in (head, processor, processor.logprobs))


def _bound(head: Any) -> Head:
    """`head` with its present weights."""
    forward: Any = getattr(type(head), "forward_native", Linear.forward_native)
    return partial(forward, WithTensors(head, weight=head.weight, bias=head.bias))


def _check_targets(logits: Tensor, targets: Tensor | None) -> None:
    if logits.ndim != 2 or not logits.shape[1] or (targets is not None and targets.shape != logits.shape[:1]):
        raise ValueError(f"Logits must be [rows, vocabulary] with one target per row, not {list(logits.shape)}.")
