"""What a language model returns."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from modelzoo.layers import LogitsProcessor
from modelzoo.layers.logits import TokenLogprobs


@dataclass
class CausalLMOutput:
    """`logits` is `[batch, tokens, vocab]`. Where only a loss or scores were asked for, reading it computes it."""

    last_hidden_state: Tensor
    processor: LogitsProcessor = field(repr=False)
    head: Callable[[Tensor], Tensor] = field(repr=False)
    hidden_states: tuple[Tensor, ...] | None = None
    loss: Tensor | None = None
    #: `[batch * tokens, experts]` for each MoE layer.
    router_logits: tuple[Tensor, ...] | None = None
    #: The balancing loss, which `loss` includes, times `router_aux_loss_coef`.
    aux_loss: Tensor | None = None
    _logits: Tensor | None = None

    @property
    def logits(self) -> Tensor:
        if self._logits is None:
            self._logits = self.processor(self.last_hidden_state, self.head)
        return self._logits

    @logits.setter
    def logits(self, logits: Tensor) -> None:
        self._logits = logits

    def token_logprobs(self, rows: Tensor, targets: Tensor) -> TokenLogprobs:
        """The log-probabilities that these rows of the flattened output give `targets`."""
        if self._logits is not None:  # A hook or a subclass may have edited them.
            return self.processor.logprobs.score(self._logits.flatten(0, -2)[rows], targets)
        return self.processor.token_logprobs(self.last_hidden_state.flatten(0, -2)[rows], self.head, targets)
