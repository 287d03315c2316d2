"""Giving kernels a backward pass, and trading memory for recomputation."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from modelzoo.platforms.overrides import function_modes, only_modes
from modelzoo.platforms.switches import same_switches


def is_transformed() -> bool:
    """Whether forward-mode autograd or a `torch.func` transform is active. They see only PyTorch's own operators."""
    if forward_ad._current_level >= 0:
        return True
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def needs_gradient(layer: nn.Module, *inputs: Any) -> bool:
    """Whether autograd is following any of `inputs` or the layer's own tensors."""
    if not torch.is_grad_enabled():
        return False
    if any(parameter.requires_grad for parameter in layer.parameters()):
        return True
    # Plain attributes count too: pruning and hypernetworks put computed tensors there.
    attributes = () if torch.compiler.is_compiling() else vars(layer).values()
    return is_tracked(*tree_leaves(inputs), *layer.buffers(), *attributes, getattr(layer, "weight", None))


def is_tracked(*values: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in values)


def differentiable(
    forward: Callable[..., tuple[Tensor, ...]],
    backward: Callable[..., Sequence[Tensor | None]],
    reference: Callable[..., Any],
    *inputs: Tensor | None,
    keeps_outputs: bool = False,
) -> tuple[Tensor, ...]:
    """`forward(*inputs)`, with gradients from `backward(output_gradients, *inputs)`.

    With `keeps_outputs`, `backward` gets the outputs after the inputs. For a gradient of a gradient, autograd goes
    through `reference(*inputs)` instead, which gives the first outputs in plain PyTorch.
    """
    if not is_tracked(*inputs):
        return forward(*inputs)
    return _Kernels.apply(forward, backward, reference, keeps_outputs, *inputs)


class _Kernels(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, reference: Any, keeps_outputs: bool, *inputs: Any) -> Any:
        outputs = forward(*inputs)
        ctx.kernel, ctx.reference, ctx.num_inputs = backward, reference, len(inputs)
        ctx.save_for_backward(*inputs, *(outputs if keeps_outputs else ()))
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return None, None, None, None, *ctx.kernel(grads, *ctx.saved_tensors)
        # Views, so that a tensor passed twice gets each share of its gradient once.
        inputs = [None if x is None else x.view_as(x) for x in ctx.saved_tensors[: ctx.num_inputs]]
        pairs = [pair for pair in zip(tree_leaves(ctx.reference(*inputs)), grads, strict=False) if is_tracked(pair[0])]
        tracked = [x for x in inputs if x is not None and x.requires_grad]
        outputs, incoming = zip(*pairs, strict=True)
        found = iter(torch.autograd.grad(outputs, tracked, incoming, create_graph=True, allow_unused=True))
        return None, None, None, None, *(next(found) if is_tracked(x) else None for x in inputs)


def with_gradient_of(approximate: Tensor, exact: Tensor) -> Tensor:
    """The values of `exact`, whose gradient goes where that of `approximate` would."""
    return _Grafted.apply(approximate, exact) if approximate.requires_grad else exact


class _Grafted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, approximate: Tensor, exact: Tensor) -> Tensor:
        return exact.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


class WithTensors:
    """Stands in for a layer whose named tensors are the ones given, as a `reference` needs."""

    def __init__(self, layer: nn.Module, **tensors: Tensor | None) -> None:
        self._layer = layer
        for name, tensor in tensors.items():
            setattr(self, name, tensor)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def recomputed(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, run again in the backward pass instead of keeping its activations."""
    if is_transformed():
        return function(*args)
    if torch.compiler.is_compiling():
        return checkpoint(function, *args, use_reentrant=False)
    # The backward pass may run on another thread, and must choose the same methods, under the same modes.
    modes = function_modes()

    def run(*args: Any) -> Any:
        with only_modes(modes):
            return function(*args)

    return checkpoint(run, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), same_switches()))
