"""Which modules a step may fuse, and which shortcuts nobody could notice.

A subtree is *sealed* while it runs if all of it is stock. No other code can then edit a weight or keep a tensor, so
kernels may read weights before the work ahead of them has ended, and write over their own earlier results.
"""

import threading
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from modelzoo.layers.dispatch import stock
from modelzoo.layers.dispatch.gradients import is_transformed
from modelzoo.layers.dispatch.op import Method
from modelzoo.layers.dispatch.snapshot import Snapshot
from modelzoo.layers.dispatch.swappable import Swappable
from modelzoo.layers.fusion import lora
from modelzoo.layers.fusion.compiled import Compiler
from modelzoo.layers.rope.rotary import Rotation
from modelzoo.layers.state.batch import RaggedBatch
from modelzoo.platforms import platform_for
from modelzoo.platforms.fused import FusedKernels
from modelzoo.platforms.switches import switches


class Branch(Swappable):
    """A module whose `forward` also takes `norm=`, to apply first, and `residual=`, to add last."""

    #: Members that a seam calls as they are written, so that an override leaves the other seams fused.
    _beside_seams: ClassVar[tuple[str, ...]] = ()


class Seam(NamedTuple):
    """A launch that was to stand in for `guest` too, which is a module or the name of an operation."""

    host: Any
    guest: Any
    #: Why it did not, as a clause about `guest`.
    obstacle: str | None


class Pieces(Protocol):
    """Replays parts of a step, between which Python runs."""

    def runs_of(self, blocks: tuple[nn.Module, ...]) -> list[tuple[slice, bool]]:
        """The stack in runs, and whether each is free of code that must run as Python."""

    def replay(self, root: Any, function: Callable[..., Tensor], args: Any, kwargs: Mapping[str, Any]) -> Tensor | None:
        """`function(root, ...)`, or None if it must be called. `root` is a run, or a module whose hooks run outside."""


class _Subtree(NamedTuple):
    snapshot: Snapshot
    obstacles: dict[nn.Module, str | None]
    is_stock: bool
    #: In a split model: for each module, the next norm that can sum over the ranks.
    next_norms: dict[nn.Module, Any]


class _Running(threading.local):
    fusion: "Fusion | None" = None


running = _Running()


class Fusion:
    """Runs a model's steps with its seams fused. Its modules may change at any time: it looks again when they have."""

    def __init__(self, model: nn.Module, device: torch.device, compiler: Compiler | None = None) -> None:
        self.compiler = compiler
        self._model, self._device, self._modules = model, device, set(model.modules())
        self.platform = platform_for(device)
        self.kernels: Any = self.platform.fused_kernels()
        #: While it is a list, each seam is added to it.
        self.log: list[Seam] | None = None
        self.pieces: Pieces | None = None
        self._subtrees: dict[nn.Module, _Subtree] = {}
        self.unseal()

    def run(self, batch: RaggedBatch, *, returns_only_logits: bool = False, pieces: Pieces | None = None) -> Any:
        """One step. With `returns_only_logits`, a stock model finishes only the rows that its head reads."""
        outer = running.fusion
        try:
            running.fusion, self.pieces = self, pieces
            self.unseal()
            if returns_only_logits and pieces is None and self.obstacle() is None:
                self._seal(self._model, batch.token_ids)
            return self._model(batch.token_ids, batch=batch)
        finally:
            running.fusion, self.pieces = outer, None
            self.unseal()

    def obstacle(self) -> str | None:
        """Why nothing is fused at present, whatever the model."""
        if switches.native:
            return "the reference path is forced"
        if self.kernels is None or platform_for(self._device) is not self.platform:
            return f"the {self.platform.name} platform has no fused kernels"
        if torch.is_grad_enabled() or is_transformed():
            return "a gradient is needed"
        return "batch invariance is on" if switches.batch_invariant else stock.why_all_changed(self._device)

    def unseal(self) -> None:
        self.sealed: _Subtree | None = None
        #: The residual stream, if only the sealed subtree has seen it.
        self.own_stream: Tensor | None = None
        #: A norm, the stream, and that norm's result, which came with a sum over the ranks.
        self.normed: tuple[Any, Any, Any] = (None, None, None)
        #: Whether this block's other rows are never read, and once they are dropped, the rows that are left.
        self.drops_rows = False
        self.rows: Tensor | None = None
        self._follows_seal = False

    def fenced(self) -> FusedKernels:
        """The kernels, for one launch."""
        if self.sealed is None:
            self.kernels.fence()
        return self.kernels

    def takes(self, x: Any) -> bool:
        """Whether the tensor's address and strides say all that kernels need to know."""
        is_plain = type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided and not x.is_neg()
        return is_plain and x.device == self._device and x.dtype in self.kernels.DTYPES and not x.is_nested

    def joins(self, host: Any, guest: Any, kind: Any, misfit: str | None = None) -> bool:
        """Whether the launch for `host` may do the work of `guest`, a stock `kind`. If not, the caller calls it."""
        if not isinstance(guest, nn.Module) or guest not in self._modules:
            obstacle: str | None = "is not one of the model's modules"
            self.unseal()
        elif self.sealed is not None and guest in self.sealed.obstacles:
            obstacle = None
        elif (obstacle := self._subtree(guest).obstacles[guest]) or not isinstance(guest, kind):
            self.unseal()
        obstacle = obstacle or (misfit if isinstance(guest, kind) else f"is of class {type(guest).__name__}")
        self.note(host, guest, obstacle)
        return obstacle is None

    def is_all_stock(self, module: nn.Module) -> bool:
        is_sealed = self.sealed is not None and module in self.sealed.obstacles
        return is_sealed or (module in self._modules and self._subtree(module).is_stock)

    def note(self, host: Any, guest: Any, obstacle: str | None = None) -> None:
        if self.log is not None:
            self.log.append(Seam(host, guest, obstacle))

    def call_sealed(self, module: nn.Module, call: Callable[[], Tensor], x: Any, follows: bool = False) -> Tensor:
        """`call()`, which runs `module` on `x`. With `follows`, nothing has run since the last such call."""
        is_quiet = follows and self._follows_seal
        try:
            if self._seal(module, x) and not is_quiet:
                self.kernels.fence()
            return call()
        finally:
            stayed_sealed = self.sealed is not None
            self.unseal()
            self._follows_seal = stayed_sealed

    def replayed(self, root: Any, function: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor | None:
        """See `Pieces.replay`. No piece starts within another."""
        if (pieces := self.pieces) is None:
            return None
        try:
            self.pieces = None
            self._follows_seal = False
            return pieces.replay(root, function, args, kwargs)
        finally:
            self.pieces = pieces
            self.unseal()

    def _seal(self, module: nn.Module, x: Any) -> bool:
        may_be_stock = type(x) is Tensor and module in self._modules and not stock.hook_on(module)
        if may_be_stock and (subtree := self._subtree(module)).is_stock:
            self.sealed = subtree
        return self.sealed is not None

    def _subtree(self, root: nn.Module) -> _Subtree:
        if (known := self._subtrees.get(root)) is None or not known.snapshot.is_current():
            modules, norm = list(root.modules()), None
            next_norms: dict[nn.Module, Any] = {}
            for module in reversed(modules):
                next_norms[module] = norm
                norm = module if hasattr(type(module), "forward_with_allreduce_fusion") and module.group else norm
            obstacles = {module: self._obstacle_in(module) for module in modules}
            overridable = (module for module in modules if hasattr(type(module), "_beside_seams"))
            is_stock = not any(obstacles.values()) and not any(map(stock.why_changed, overridable))
            known = self._subtrees[root] = _Subtree(Snapshot(modules, Rotation), obstacles, is_stock, next_norms)
        return known

    def _obstacle_in(self, module: Any) -> str | None:
        if lora.is_lora(module):
            return lora.why_not_plain(module)
        if change := stock.why_changed(module, getattr(type(module), "_beside_seams", ())):
            return change
        if isinstance(module, tuple(self.platform.layer_kernels)):
            return f"has a kernel of its own on {self.platform.name}"
        # A weight may have been turned into a buffer or a bare tensor.
        for name, tensor in (*module._parameters.items(), *module._buffers.items(), *vars(module).items()):
            is_weight = isinstance(tensor, Tensor) and name in ("weight", "bias", "gate_up_proj", "down_proj")
            if is_weight and not (self.takes(tensor) and tensor.is_contiguous()):
                return f"has a {name} that is not a dense tensor of 16 or 32 bits on {self._device}"
        return module._why_not_fused(self.kernels) if hasattr(type(module), "_why_not_fused") else None


def current() -> Fusion | None:
    """This thread's step, if it may fuse at this moment."""
    if torch.compiler.is_compiling() or (fusion := running.fusion) is None:
        return None
    if fusion.sealed is None and fusion.obstacle() is not None:
        fusion.unseal()
        return None
    return fusion


def as_written(layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`layer(x)`, for an operand that no launch could take on. Within a step it may be compiled."""
    if (fusion := current()) is None or fusion.compiler is None or not isinstance(layer, nn.Module):
        return layer(x)
    return fusion.compiler.call(layer, x)


def sealing(forward: Method) -> Method:
    """For a `forward` with several seams: seal its module, whoever calls it."""

    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        fusion = running.fusion
        assert fusion is not None
        return fusion.call_sealed(self, lambda: forward(self, *args, **kwargs), args[0])

    @wraps(forward)
    def sealed(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (fusion := current()) is None or fusion.sealed is not None or not args:
            return forward(self, *args, **kwargs)
        output = fusion.replayed(self, call, args, kwargs)
        return call(self, *args, **kwargs) if output is None else output

    return sealed  # type: ignore[return-value]
