"""Cheap eager calls: a call just like an earlier one skips the layer's Python and repeats that call's launch."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from modelzoo.layers.gradients import is_tracked
from modelzoo.layers.op import TritonOp
from modelzoo.platforms.selection import switches
from modelzoo.platforms.triton.direct import recorded_launches, repeat_of

#: Lengths vary without end, so this is emptied when it is full.
_MAX_KINDS = 1024
#: For each kind of call: a repeat for each of a few layouts of its tensors, or None where a call could not be repeated.
_repeats: dict[Hashable, list[Callable[..., Any] | None]] = {}
_MAX_LAYOUTS = 4


class RepeatingOp(TritonOp):
    """A layer whose `forward_cuda` is one launch that depends only on its tensors and `_launch_inputs`."""

    forward_cuda: Callable[..., Any]

    def _launch_inputs(self) -> tuple[Hashable, tuple[Tensor, ...]]:
        """Every setting that `forward_cuda` and `decline_cuda` read, and the layer's own tensors."""
        return None, ()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        on_gpu = not kwargs and not is_compiling() and args and getattr(args[0], "is_cuda", False)
        if not on_gpu or not self._inherits_kernel or switches.native or forward_ad._current_level >= 0:
            return super().forward(*args, **kwargs)
        settings, own = self._launch_inputs()
        cls, tensors = type(self), args + own
        kind = (
            cls.forward_cuda, cls.decline_cuda, switches.platform, is_grad_enabled(), settings, args[0].shape,
            len(args), len(own),
        )  # fmt: skip
        for repeat in _repeats.get(kind, ()):
            if repeat is not None and (results := repeat(tensors)) is not None:
                return results[0] if len(results) == 1 else tuple(results)
        if len(_repeats.get(kind, ())) >= _MAX_LAYOUTS or not _is_repeatable(cls, tensors):
            return super().forward(*args)
        with recorded_launches() as launches:
            result = super().forward(*args)
        if len(_repeats) >= _MAX_KINDS:
            _repeats.clear()
        outputs = result if isinstance(result, tuple) else (result,)
        _repeats.setdefault(kind, []).append(repeat_of(launches[0], tensors, outputs) if len(launches) == 1 else None)
        return result

    def _pick_methods(self) -> None:
        super()._pick_methods()
        is_patched = any(name.startswith(("forward_", "decline_")) for name in vars(self))
        self._inherits_kernel = self._pick(("forward_cuda",)) == "forward_cuda" and not is_patched


def _is_repeatable(cls: Any, tensors: tuple[Any, ...]) -> bool:
    # A function's globals, unlike its __module__, are not disguised by functools.wraps.
    origins = (
        getattr(method, "__globals__", {}).get("__name__", "") for method in (cls.forward_cuda, cls.decline_cuda)
    )
    is_plain = all(type(tensor) in (Tensor, nn.Parameter) for tensor in tensors)
    return is_plain and not is_tracked(*tensors) and all(origin.startswith("modelzoo.layers.") for origin in origins)
