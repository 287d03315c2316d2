"""Cheap eager calls: a call just like an earlier one skips the layer's Python and repeats that call's launch."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch.autograd import forward_ad

from modelzoo.layers.dispatch.gradients import is_tracked
from modelzoo.layers.dispatch.op import KernelOp
from modelzoo.layers.dispatch.stock import is_built_in
from modelzoo.platforms.launching.repeats import noted_launches, repeat_of
from modelzoo.platforms.launching.tracing import is_traced
from modelzoo.platforms.overrides import override
from modelzoo.platforms.switches import switches

#: Lengths vary without end, so this is emptied when it is full.
_MAX_KINDS = 1024
#: For each kind of call: a repeat for each of a few layouts of its tensors, or None where a call could not be repeated.
_repeats: dict[Hashable, list[Callable[..., Any] | None]] = {}
_MAX_LAYOUTS = 4


class RepeatingOp(KernelOp):
    """A layer whose `forward_cuda` and `forward_cpu` depend only on their tensors and `_launch_inputs`."""

    forward_cuda: Callable[..., Any]
    forward_cpu: Callable[..., Any]

    def _launch_inputs(self) -> tuple[Hashable, tuple[Tensor, ...]]:
        """Every setting that those methods and their `decline` methods read, and the layer's own tensors."""
        return None, ()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_special = switches.native or switches.batch_invariant or forward_ad._current_level >= 0
        if kwargs or is_traced() or self._never_repeats or is_special or override():
            return super().forward(*args, **kwargs)
        cls, first = type(self), args[0] if args else None
        if type(first) is not Tensor:
            return super().forward(*args)
        method, decline = (cls.forward_cuda, cls.decline_cuda) if first.is_cuda else (cls.forward_cpu, cls.decline_cpu)
        settings, own = self._launch_inputs()
        tensors = args + own
        kind: Any = (
            cls, method, decline, cls.forward_native, switches.platform, is_grad_enabled(), settings, first.shape,
            len(args), len(own),
        )  # fmt: skip
        for repeat in _repeats.get(kind, ()):
            if repeat is not None and (results := repeat(tensors)) is not None:
                return results[0] if len(results) == 1 else tuple(results)

        is_own_kernel = (
            getattr(cls, self.method_for(first.device), None) is method and is_built_in(method) and is_built_in(decline)
        )
        if not is_own_kernel or len(_repeats.get(kind, ())) >= _MAX_LAYOUTS or not _are_plain(tensors):
            return super().forward(*args)
        with noted_launches() as launches:
            result = super().forward(*args)
        if len(_repeats) >= _MAX_KINDS:
            _repeats.clear()
        outputs = result if isinstance(result, tuple) else (result,)
        _repeats.setdefault(kind, []).append(repeat_of(launches[0], tensors, outputs) if len(launches) == 1 else None)
        return result

    def _pick_methods(self) -> None:
        super()._pick_methods()
        is_native = all(name == "forward_native" for name in self._methods.values())
        self._never_repeats = is_native or any(name.startswith(("forward_", "decline_")) for name in vars(self))


def _are_plain(tensors: tuple[Any, ...]) -> bool:
    return all(type(tensor) in (Tensor, nn.Parameter) for tensor in tensors) and not is_tracked(*tensors)
