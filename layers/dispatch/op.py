"""`MultiPlatformOp`: a layer that chooses between a platform's method and `forward_native`."""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from modelzoo.layers.dispatch.gradients import is_tracked, is_transformed, needs_gradient, with_gradient_of
from modelzoo.layers.dispatch.stock import is_built_in, is_replaced
from modelzoo.layers.dispatch.swappable import Swappable
from modelzoo.platforms import LayerKernel, Platform, ascend, cpu, current_platform, platform_for, triton
from modelzoo.platforms.invariance import batch_invariant, invariant_kernels
from modelzoo.platforms.overrides import override
from modelzoo.platforms.selection import available_platforms, known_platforms
from modelzoo.platforms.switches import switches

NATIVE = "forward_native"
#: Where a method's name would stand, for a kernel from the platform's `layer_kernels`.
SUPPLIED = "the platform's kernel"

Method = TypeVar("Method", bound=Callable[..., Any])


class FallbackError(RuntimeError):
    """In strict or batch-invariant mode: a layer has a kernel for this platform and could not run it."""


def kernel(*, backward: bool = False, out: bool = False) -> Callable[[Method], Method]:
    """Declare what a platform method can do. An override does not inherit the declaration.

    With `backward`, it also runs when a gradient is needed. With `out`, it is handed the caller's `out=`.
    """

    def declare(method: Method) -> Method:
        vars(method).update(has_backward=backward, takes_out=out)
        return method

    return declare


class MultiPlatformOp(Swappable):
    """A layer with one method per platform. `forward_native`, in plain PyTorch, is the specification.

    Define `forward_cuda`, `forward_hip`, `forward_npu`, `forward_xpu` or `forward_cpu` to run something faster there.
    A matching `decline_cuda` (and so on) takes the same arguments and returns the reason why this call must run
    native, or None.
    """

    #: Set by a layer that only wires other layers together, and so has no use for a kernel of its own.
    delegates = False
    _methods: dict[tuple[str, ...], str]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._pick_methods()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if isinstance(native := vars(cls).get(NATIVE), FunctionType):
            vars(native)["as_written"] = native  # Itself, since functools.wraps copies attributes.
        for name in ("forward_hip", "forward_xpu"):  # The library's Triton kernels are written for every GPU.
            if name not in vars(cls) and is_built_in(portable := vars(cls).get("forward_cuda")):
                setattr(cls, name, portable)

    def forward_native(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define forward_native.")

    def forward(self, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Any:
        _, method, fallback = self._resolve(args, kwargs)
        if fallback is not None and switches.strict:
            raise FallbackError(f"{type(self).__name__} fell back to {NATIVE}: {fallback}.")
        if switches.batch_invariant:
            invariant_kernels(_device_of(args, kwargs))
            if fallback is not None and is_built_in(method):
                return into(out, self._kernel_values_with_native_gradient(args, kwargs))
        if out is None:
            return method(*args, **kwargs)
        # A kernel writes behind autograd's back, which is only safe when nothing is being recorded.
        if getattr(method, "takes_out", False) and not is_tracked(out):
            return method(*args, out=out, **kwargs)
        return into(out, method(*args, **kwargs))

    def choose(self, *args: Any, **kwargs: Any) -> tuple[str, str | None]:
        """The name of the method that this call runs and, if that is a fallback from a kernel, the reason."""
        name, _, fallback = self._resolve(args, kwargs)
        return name, fallback

    def method_for(self, device: torch.device) -> str:
        """The name of the method picked for tensors on `device`, before any look at a call's arguments."""
        platform = platform_for(device)
        if self._supplied_by(platform) is not None:
            return SUPPLIED
        return self._methods.get(platform.methods) or self._pick(platform.methods)

    def _kernel_values_with_native_gradient(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch.no_grad():
            _, method, fallback = self._resolve(args, kwargs)
            if fallback is not None:
                raise FallbackError(f"{type(self).__name__} cannot be batch-invariant: {fallback}.")
            values = method(*args, **kwargs)
        with batch_invariant(False):
            native = self.forward_native(*args, **kwargs)
        return tree_map(lambda ours, exact: exact if ours is None else with_gradient_of(ours, exact), native, values)

    def _resolve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, Callable[..., Any], str | None]:
        if switches.native:
            return NATIVE, self.forward_native, None
        platform, reason = platform_for(_device_of(args, kwargs)), None
        if platform.layer_kernels and (supplied := self._supplied_by(platform)) is not None:
            decline = None if supplied.decline is None else partial(supplied.decline, self)
            if (reason := self._obstacle(SUPPLIED, supplied.forward, decline, args, kwargs)) is None:
                return SUPPLIED, partial(supplied.forward, self), None
        name = self._methods.get(platform.methods) or self._pick(platform.methods)
        if name != NATIVE:
            method, decline = getattr(self, name), getattr(self, name.replace("forward_", "decline_", 1), None)
            if (reason := self._obstacle(name, method, decline, args, kwargs)) is None:
                return name, method, None
        return NATIVE, self.forward_native, reason

    def _obstacle(self, name: str, method: Any, decline: Any, args: Any, kwargs: Any) -> str | None:
        if is_replaced(type(self).forward_native) and (name == SUPPLIED or is_built_in(method)):
            return "the class's forward_native has been replaced"
        if (name == SUPPLIED or is_built_in(method)) and (reason := override()):
            return reason
        if is_transformed():
            return "a torch.func transform or forward-mode gradient is active"
        if not getattr(method, "has_backward", False) and needs_gradient(self, args, kwargs):
            return f"a gradient is needed and {name} declares no backward"
        return None if decline is None else decline(*args, **kwargs)

    def _supplied_by(self, platform: Platform) -> LayerKernel | None:
        """It counts as a method of the class that it is listed for, so a subclass's own method comes first."""
        for owner in (self, *type(self).__mro__) if platform.layer_kernels else ():
            if isinstance(owner, type) and owner in platform.layer_kernels:
                return platform.layer_kernels[owner]
            if any(name in vars(owner) for name in (*platform.methods, NATIVE)):
                break
        return None

    def _pick(self, candidates: tuple[str, ...]) -> str:
        # The most derived definition wins, so an inherited kernel never stands in for a subclass's arithmetic.
        for namespace in (vars(self), *map(vars, type(self).__mro__)):
            for name in (*candidates, NATIVE):
                if name in namespace:
                    return name
        return NATIVE

    def _pick_methods(self) -> None:
        available_platforms()  # Detect now: torch.compile cannot trace the detection.
        kinds = [(), *(platform.methods for platform in known_platforms().values())]
        self._methods = {candidates: self._pick(candidates) for candidates in kinds}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "__class__" or name.startswith(("forward_", "decline_")):
            self._pick_methods()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name.startswith(("forward_", "decline_")):
            self._pick_methods()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._pick_methods()  # The class may have changed since the pickle was made.


class KernelOp(MultiPlatformOp):
    """A layer that runs the library's kernels: Triton's on every GPU, Numba's on the CPU, and Ascend's operators."""

    #: How many of its first arguments the kernels read as floats; None for all.
    _float_inputs: int | None = None

    def decline_cuda(self, *args: Any, **kwargs: Any) -> str | None:
        return triton.why_unusable(*args[: self._float_inputs], *kwargs.values())

    def decline_hip(self, *args: Any, **kwargs: Any) -> str | None:
        return self.decline_cuda(*args, **kwargs)

    def decline_xpu(self, *args: Any, **kwargs: Any) -> str | None:
        return triton.why_not_for_intel() or self.decline_cuda(*args, **kwargs)

    def decline_npu(self, *args: Any, **kwargs: Any) -> str | None:
        return ascend.why_unusable(*args, *kwargs.values())

    def decline_cpu(self, *args: Any, **kwargs: Any) -> str | None:
        return cpu.why_unusable(*args[: self._float_inputs], *kwargs.values())


def into(out: Tensor | None, result: Any) -> Any:
    """Deliver `result`, or the first of several results, in `out` if the caller passed one."""
    if out is None:
        return result
    if isinstance(result, tuple):
        return (into(out, result[0]), *result[1:])
    if result is out:
        return out
    if out.shape != result.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but the result has shape {tuple(result.shape)}.")
    return out.copy_(result)


def widen(x: Tensor) -> Tensor:
    """`x` in fp32, or in fp64 if it already is. It may be `x` itself, so never change it in place."""
    return x if x.dtype == torch.float64 else x.float()


def _device_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device:
    if args and isinstance(args[0], Tensor):
        return args[0].device
    for value in tree_leaves((args, kwargs)):
        if isinstance(value, Tensor):
            return value.device
    return torch.device(current_platform().device_type)
