"""Rotary position embedding."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from modelzoo.layers.dispatch.gradients import differentiable, is_tracked
from modelzoo.layers.dispatch.op import kernel, widen
from modelzoo.layers.dispatch.repeating import RepeatingOp
from modelzoo.layers.dispatch.stock import is_patched
from modelzoo.layers.distributed.reductions import on_share, shared
from modelzoo.layers.rope.schemes import RopeScheme, read_scheme
from modelzoo.platforms import ascend, cpu, triton


class RotaryEmbedding(RepeatingOp):
    """Rotates queries and keys by their positions: `q, k = rope(q, k, *rope.cos_sin(positions))`.

    Args:
        rotary_dim: rotate only so many leading features of each head.
        interleaved: pair neighbouring features (GPT-J) instead of the two halves (Llama).
        scaling: a scheme, or its `rope_scaling` block from `config.json`.
    """

    slot = "rope"
    #: A fused launch takes the angles as these gave them.
    _beside_seams = ("cos_sin", "frequencies_on", "scheme")

    def __init__(
        self,
        head_dim: int,
        base: float = 10000.0,
        *,
        rotary_dim: int | None = None,
        interleaved: bool = False,
        scaling: RopeScheme | Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.rotary_dim = head_dim if rotary_dim is None else rotary_dim
        if self.rotary_dim % 2 or not 0 < self.rotary_dim <= head_dim:
            raise ValueError(f"rotary_dim must be even and from 2 to head_dim ({head_dim}), not {self.rotary_dim}.")
        self.interleaved = interleaved
        self.base = base
        self.scheme = scaling if isinstance(scaling, RopeScheme) else read_scheme(scaling or {})
        # Not a buffer, which `.to(dtype)` would round and meta construction would leave empty.
        device = torch.get_default_device()
        self.inv_freq = self.scheme.frequencies(base, self.rotary_dim).to("cpu" if device.type == "meta" else device)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("base", "scheme", "rotary_dim") and "inv_freq" in vars(self):
            self.inv_freq = self.scheme.frequencies(self.base, self.rotary_dim)

    def frequencies_on(self, device: torch.device) -> Tensor:
        """`inv_freq`, which from now on stays on `device`."""
        frequencies = self.inv_freq
        if frequencies.device != device:
            frequencies = frequencies.to(device)
            if not (torch.compiler.is_compiling() or frequencies.is_meta or isinstance(self.inv_freq, nn.Parameter)):
                self.inv_freq = frequencies
        return frequencies

    def cos_sin(self, positions: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Cos and sin in fp32, `[*positions.shape, rotary_dim // 2]`.

        The dynamic and longrope schemes pick frequencies by `lengths`, one per position. Without it, every position
        takes the length of the longest sequence, as in transformers.
        """
        frequencies = self.frequencies_on(positions.device)
        if self.scheme.depends_on_length:
            if lengths is None:
                lengths = positions.max() + 1 if positions.numel() else positions
            frequencies = self.scheme.at_length(frequencies, lengths[..., None], self.base)
        angles = positions[..., None] * frequencies
        amplitude = self.scheme.amplitude
        return (angles.cos(), angles.sin()) if amplitude == 1 else (angles.cos() * amplitude, angles.sin() * amplitude)

    def forward_native(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """`q` and `k` are `[..., heads, head_dim]`; `cos` and `sin` broadcast over their leading dimensions."""
        _check_shapes(self, q, k, cos, sin)
        return _rotate(q, cos, sin, self.interleaved), _rotate(k, cos, sin, self.interleaved)

    def decline_cuda(self, q: Tensor, k: Tensor, *args: Any, **kwargs: Any) -> str | None:
        if is_tracked(*args, *kwargs.values()):
            return "the kernel has no gradient for the angles"
        return super().decline_cuda(q, k, *args, **kwargs)

    @kernel(backward=True)
    def forward_cuda(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        _check_shapes(self, q, k, cos, sin)
        rotate, interleaved = triton.rope.rotate, self.interleaved
        q, k = differentiable(
            lambda q, k, cos, sin: rotate(q, k, cos, sin, interleaved),
            lambda grads, q, k, cos, sin: (*rotate(grads[0], grads[1], cos, -sin, interleaved), None, None),
            lambda q, k, cos, sin: (_rotate(q, cos, sin, interleaved), _rotate(k, cos, sin, interleaved)),
            *(q, k, cos, sin),
        )
        return q, k

    def decline_npu(self, q: Tensor, k: Tensor, *args: Any, **kwargs: Any) -> str | None:
        reason = super().decline_npu(q, k, *args, **kwargs)
        return reason or ascend.rope.why_not_rotate(q, k, self.head_dim, self.rotary_dim)

    def forward_npu(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        _check_shapes(self, q, k, cos, sin)
        return ascend.rope.rotate(q, k, cos, sin, self.interleaved)

    def forward_cpu(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        _check_shapes(self, q, k, cos, sin)
        return cpu.kernels.rotate(q, k, cos, sin, self.interleaved)

    def _why_not_fused(self, kernels: Any) -> str | None:
        return "is applied by the patched class Rotation" if is_patched(Rotation) else None

    def _launch_inputs(self) -> tuple[Hashable, tuple[Tensor, ...]]:
        return (self.head_dim, self.rotary_dim, self.interleaved), ()

    def extra_repr(self) -> str:
        return f"{self.head_dim}, base={self.base}, scheme={type(self.scheme).__name__}"


class Rotation:
    """A rotary embedding at one step's positions. Every layer calls it, and they share one cos and sin."""

    def __init__(self, rope: RotaryEmbedding, positions: Tensor, lengths: Tensor | None = None) -> None:
        self.rope = rope
        self.positions = positions
        self.cos, self.sin = rope.cos_sin(positions, lengths)

    def __call__(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return self.rope(q, k, self.cos, self.sin)

    def on_share(self, group: "dist.ProcessGroup | None") -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """For one rank's heads. Learned angles get the gradient of every rank's."""
        if group is None or not is_tracked(self.cos, self.sin, *self.rope.parameters()):
            return self
        return lambda q, k: on_share(self.rope, group)(q, k, shared(self.cos, group), shared(self.sin, group))


def _check_shapes(rope: RotaryEmbedding, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
    if q.ndim < 2 or q.shape[:-2] != k.shape[:-2] or not q.shape[-1] == k.shape[-1] == rope.head_dim:
        raise ValueError(f"q and k must be [..., heads, {rope.head_dim}], not {tuple(q.shape)} and {tuple(k.shape)}.")
    if cos.shape != sin.shape or cos.shape[-1] != rope.rotary_dim // 2:
        raise ValueError(
            f"cos and sin must be [..., {rope.rotary_dim // 2}], not {tuple(cos.shape)} and {tuple(sin.shape)}."
        )


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    rotary_dim = 2 * cos.shape[-1]
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    pair_axis = -1 if interleaved else -2
    pairs = widen(x[..., :rotary_dim]).unflatten(-1, (-1, 2) if interleaved else (2, -1))
    first, second = pairs.unbind(pair_axis)
    rotated = torch.stack((first * cos - second * sin, second * cos + first * sin), pair_axis).flatten(-2).to(x.dtype)
    return rotated if rotary_dim == x.shape[-1] else torch.cat((rotated, x[..., rotary_dim:]), -1)
