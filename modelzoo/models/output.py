"""What a language model returns."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from modelzoo.layers import LogitsProcessor
from modelzoo.layers.logits import TokenLogprobs, is_repeatable
from modelzoo.models.checksum import checksum
from modelzoo.platforms.switches import same_switches


class DeferredLogits:
    """The logits of a pass that did not keep them. They are computed as in that pass, or not at all."""

    def __init__(self, hidden: Tensor, processor: LogitsProcessor, head: Any) -> None:
        self._hidden, self._processor, self._head = hidden, processor, head
        self._tensors, self._settings = (head.weight, head.bias), self._present_settings()
        self._checksum = self._present_checksum()
        kind = hidden.device.type
        self._autocast = (
            None if hidden.is_meta else (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        )
        self._has_gradient = torch.is_grad_enabled()
        self._switches = None if torch.compiler.is_compiling() else same_switches()

    def compute(self) -> Tensor:
        if not self._is_unchanged():
            raise RuntimeError(
                "These logits were too large to keep beside the loss, and the model's head has changed since the "
                "forward pass. Read out.logits before the optimizer's step, or whatever else changes it."
            )
        with (
            torch.inference_mode(self._hidden.is_inference()),
            torch.set_grad_enabled(self._has_gradient),
            torch.autocast(*self._autocast) if self._autocast else nullcontext(),
            self._switches or nullcontext(),
        ):
            return self._processor(self._hidden, self._head)

    def _is_unchanged(self) -> bool:
        head, (weight, bias) = self._head, self._tensors
        if not is_repeatable(self._processor, head) or head.weight is not weight or head.bias is not bias:
            return False
        return self._present_settings() == self._settings and (
            self._hidden.is_meta or torch.equal(self._present_checksum(), self._checksum)
        )

    def _present_settings(self) -> tuple[object, ...]:
        processor = self._processor
        return processor.kept_columns, processor.scale, processor.soft_cap

    def _present_checksum(self) -> Tensor:
        return checksum([each for each in (self._hidden, *self._tensors) if each is not None], self._hidden.device)


@dataclass
class CausalLMOutput:
    """`logits` is `[batch, tokens, vocab]`. Where a loss or scores did without them, reading them computes them."""

    last_hidden_state: Tensor
    processor: LogitsProcessor = field(repr=False)
    head: Callable[[Tensor], Tensor] = field(repr=False)
    hidden_states: tuple[Tensor, ...] | None = None
    loss: Tensor | None = None
    #: `[batch * tokens, experts]` for each MoE layer.
    router_logits: tuple[Tensor, ...] | None = None
    #: The balancing loss, which `loss` includes, times `router_aux_loss_coef`.
    aux_loss: Tensor | None = None
    _logits: Tensor | DeferredLogits | None = None

    @property
    def logits(self) -> Tensor:
        if self._logits is None:  # Within the engine's step.
            self._logits = self.processor(self.last_hidden_state, self.head)
        elif isinstance(self._logits, DeferredLogits):
            self._logits = self._logits.compute()
        return self._logits

    @logits.setter
    def logits(self, logits: Tensor) -> None:
        self._logits = logits

    def defer_logits(self) -> None:
        self._logits = DeferredLogits(self.last_hidden_state, self.processor, self.head)

    def token_logprobs(self, rows: Tensor, targets: Tensor) -> TokenLogprobs:
        """The log-probabilities that these rows of the flattened output give `targets`."""
        if self._logits is not None:  # A hook or a subclass may have edited them.
            return self.processor.logprobs.score(self.logits.flatten(0, -2)[rows], targets)
        return self.processor.token_logprobs(self.last_hidden_state.flatten(0, -2)[rows], self.head, targets)
