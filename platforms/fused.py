"""What a platform supplies so that layers can fuse in an engine's step, and the records that kernels take."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Norm(NamedTuple):
    """An RMS norm, or with `center` a layer norm, that scales by `weight + weight_offset`."""

    weight: Tensor
    eps: float
    weight_offset: float = 0.0
    center: bool = False
    bias: Tensor | None = None

    def check(self, x: Tensor, residual: Tensor | None = None) -> None:
        for tensor in (self.weight, self.bias):
            if tensor is not None and tensor.shape != x.shape[-1:]:
                raise ValueError(f"The norm has width {len(tensor)}, but its input has shape {tuple(x.shape)}.")
        if residual is not None and residual.shape != x.shape:
            raise ValueError(f"The residual has shape {tuple(residual.shape)}, but the input has {tuple(x.shape)}.")


class NormSpec(NamedTuple):
    """All that a norm layer does, apart from its weights."""

    width: int
    eps: float
    #: Take the variance over only so many leading features.
    variance_width: int | None = None
    center: bool = False
    weight_offset: float = 0.0
    #: Round to the output's dtype before the weight is applied.
    round_first: bool = False
    #: None for the input's, and for the output's.
    out_dtype: torch.dtype | None = None
    sum_dtype: torch.dtype | None = None


class AttentionSpec(NamedTuple):
    """A score is `soft_cap * tanh(scale * q . k / soft_cap)`, for the last `window` keys."""

    scale: float
    soft_cap: float | None = None
    window: int | None = None


class Epilogue(NamedTuple):
    """What follows a matmul's `y`: `residual + sigmoid(gate) * soft_cap(activation(y))`, without what is None."""

    activation: str | None = None
    #: The activation takes the first half of the outputs, and multiplies the second.
    gated: bool = False
    soft_cap: float | None = None
    gate: Tensor | None = None
    residual: Tensor | None = None
    #: These two only permit: to write the result over `residual`, and to return it in fp32.
    consumes_residual: bool = False
    unrounded: bool = False

    @property
    def only_adds(self) -> bool:
        return self.activation is self.soft_cap is self.gate is None

    @property
    def is_empty(self) -> bool:
        return self.only_adds and self.residual is None


NO_EPILOGUE = Epilogue()


class LowRank(NamedTuple):
    """Adds `scale * x @ down.T @ up.T` to a matmul of `x`, before its epilogue. Its dtype may be wider than `x`'s."""

    down: Tensor
    up: Tensor
    scale: float

    def fits(self, weight: Tensor) -> bool:
        shapes = (self.down.shape, self.up.shape)
        return shapes == ((len(self.down), weight.shape[1]), (len(weight), len(self.down))) and len(self.down) > 0


class Rotary(NamedTuple):
    """The angles of each row, `[rows, pairs]`, and which features form a pair."""

    cos: Tensor
    sin: Tensor
    interleaved: bool


class Pages(NamedTuple):
    """A layer's cache as single queries see it: row `i` is at `positions[i]` of sequence `sequences[i]`, or of none."""

    keys: Tensor
    values: Tensor
    block_tables: Tensor
    sequences: Tensor
    positions: Tensor
    #: `RaggedBatch.counters`.
    counters: Tensor
    block_size: int


class NewToken(NamedTuple):
    """Keys and values that are not cached yet, and what is still to be done to them and to the queries."""

    k: Tensor
    v: Tensor
    slots: Tensor
    q_norm: Norm | None
    k_norm: Norm | None
    rotary: Rotary | None


class Routing(NamedTuple):
    """Makes `weight` a stack of matrices, from which each pair of a token and a choice takes the one that it names.

    With no `shares`, `x` has a row per token and the result one per pair. With them, it is the other way round: a
    token's pairs are summed, each times its share. That launch must directly follow one of the first kind.
    """

    chosen: Tensor
    shares: Tensor | None = None


def matmul_shape(
    x: Tensor, weight: Tensor, bias: Tensor | None, norm: Norm | None, epilogue: Epilogue, routing: Routing | None
) -> tuple[int, int]:
    """The shape of what `FusedKernels.matmul` returns. Operands that do not fit are refused: kernels would overrun."""
    (rows, inputs), lines, gated = x.shape, weight.shape[-2], epilogue.gated
    if routing is not None:
        rows = routing.chosen.numel() if routing.shares is None else len(routing.chosen)
    if gated and lines % 2:
        raise ValueError(f"A gated activation needs an even number of outputs, not {lines}.")
    if norm is not None:
        norm.check(x)
    shape = (rows, lines // 2 if gated else lines)
    for tensor, wanted in (
        (weight, (*weight.shape[:-1], inputs)),
        (bias, (lines,)),
        (epilogue.gate, (rows, 1)),
        (epilogue.residual, shape),
    ):
        if tensor is not None and tensor.shape != wanted:
            raise ValueError(f"A matmul of {tuple(x.shape)} needs {wanted} where it was given {tuple(tensor.shape)}.")
    return shape


class FusedKernels(Protocol):
    """Operations on `[rows, features]`, with no gradients. Weights are dense, and no queued work is changing them.

    There may also be `adapted_matmul`, which takes `matmul`'s arguments and then a `LowRank`.
    """

    MAX_HEAD_DIM: int
    DTYPES: tuple[torch.dtype, ...]

    def matmul(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, norm: Norm | None = None,
        epilogue: Epilogue = NO_EPILOGUE,
    ) -> Tensor:  # fmt: skip
        """`epilogue(norm(x) @ weight.T + bias)`.

        Under `batch_invariant` it is given only a bias, and its weights may still be changing.
        """

    def fence(self) -> None:
        """Queued work may be changing a weight or the cache, so the next launch must read nothing ahead of it."""

    def norm_for_matmuls(self, x: Tensor, norm: Norm) -> tuple[Tensor, Norm | None]:
        """For several products of one input: that input, and the norm that each still has to apply."""

    def add_normed(self, residual: Tensor, x: Tensor, norm: Norm) -> Tensor:
        """`residual + norm(x)`."""

    def attend(self, q: Tensor, new: NewToken | None, pages: Pages, spec: AttentionSpec) -> Tensor:
        """In a decode step: normalise and rotate `q` and `new.k`, cache the new token, and attend.

        Without `new`, only attending is left to do.
        """

    def run_experts(
        self,
        x: Tensor,
        weights: Tensor,
        chosen: Tensor,
        gate_up: Tensor,
        down: Tensor,
        activation: str,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """What `Experts` returns for `norm(x)`, plus `residual`. The norm is one that `norm_for_matmuls` left."""
