"""What the engine needs to know about a model, worked out again only when the model has changed."""

import math
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from modelzoo.layers import Attention, CacheWrite, RotaryEmbedding, Rotation
from modelzoo.layers.dispatch import stock
from modelzoo.layers.dispatch.snapshot import Snapshot
from modelzoo.layers.fusion import compiled
from modelzoo.models import CausalLM
from modelzoo.platforms import platform_for
from modelzoo.platforms.switches import switches
from modelzoo.runtime.inspection.python_state import PythonState
from modelzoo.runtime.rank_group import group_of

_BACKENDS: Any = torch.backends
_TOKENWISE = (nn.Module, nn.ModuleList, nn.ModuleDict, nn.Sequential, nn.Identity, nn.Linear, nn.Embedding, nn.Dropout)


class ModelInfo:
    """Take it, and check it, in eval mode."""

    def __init__(self, model: nn.Module) -> None:
        self.names = {module: name for name, module in model.named_modules()}
        self.modules = list(self.names)
        weight = next(model.parameters())
        self.device, self.dtype = weight.device, weight.dtype
        #: The ranks that the model is split between.
        self.group = group_of(self.modules)
        for module in self.modules:
            if isinstance(module, CausalLM) and module.sharding is not None:
                module.sharding.check(module)
        attention = [module for module in self.modules if isinstance(module, Attention)]
        #: Changes when the model needs a different cache.
        self.cache_layout: Hashable = (
            weight.device,
            weight.dtype,
            *((layer, layer.num_kv_heads, layer.head_dim, layer.sliding_window) for layer in attention),
        )
        self.user_modules = list(filter(stock.own_code_of, self.modules))
        #: Those that may let tokens meet. Some of PyTorch's own do, such as a convolution.
        self.unknown_modules = [*self.user_modules, *filter(_may_mix_tokens, self.modules)]
        self.has_own_attention = any(isinstance(module, Attention | CacheWrite) for module in self.user_modules)
        ropes: list[Any] = [module for module in self.modules if hasattr(type(module), "cos_sin")]
        #: Prompts longer than this may rotate their keys differently, each by its own length.
        self.same_angles_up_to: float = min(
            (0 if rope in self.user_modules else rope.scheme.fixed_up_to for rope in ropes), default=math.inf
        )
        for rope in ropes:
            if isinstance(rope, RotaryEmbedding):  # Its first use would move its table, which would look like a change.
                rope.frequencies_on(self.device)
        reasons = ((name, why_intercepted(module)) for module, name in self.names.items())
        self._interception = next((f"{name or 'the model'} {reason}" for name, reason in reasons if reason), None)
        #: Whether a module's Python must run for another reason than a hook.
        self.has_opted_out = any(why_intercepted(module, with_hooks=False) for module in self.modules)
        holders = {*self.user_modules, *filter(stock.holds_user_objects, self.modules)}
        self._stock = [module for module in self.modules if module not in holders]
        if platform_for(self.device).compiles_user_code and any(map(compiled.is_candidate, self.user_modules)):
            compiled.load()
        self._snapshot = Snapshot(self.modules, Rotation, torch.Tensor, others=[vars(nn.functional)])
        self.tensors = [tensor for tensor in self._snapshot.tensors if not tensor.is_meta]

    def is_current(self) -> bool:
        return self._snapshot.is_current()

    def python_state(self, modules: list[nn.Module] | None = None) -> PythonState:
        """That of the user's code in these modules, or in all."""
        return PythonState(self.modules if modules is None else modules, self._stock)

    def why_python_must_run(self) -> str | None:
        """Why the model's Python must see every token of every step, if it must."""
        return stock.why_all_changed(self.device) or self._interception

    def switches(self) -> tuple[Hashable, ...]:
        """What, outside the model, decides its arithmetic."""
        ours = switches.native, switches.strict, bool(switches.batch_invariant)
        products = [_BACKENDS.cuda.matmul.fp32_precision, _BACKENDS.mkldnn.matmul.fp32_precision]
        return platform_for(self.device), *ours, *products, stock.why_all_changed(self.device)


@contextmanager
def evaluating(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Eval mode, after which each module gets its own mode back."""
    training = [vars(module) for module in modules if module.training]
    try:
        for attributes in training:
            attributes["training"] = False
        yield
    finally:
        for attributes in training:
            attributes["training"] = True


def _may_mix_tokens(module: nn.Module) -> bool:
    return any(cls.__module__.startswith("torch.nn.modules.") and cls not in _TOKENWISE for cls in type(module).__mro__)


def why_intercepted(module: nn.Module, with_hooks: bool = True) -> str | None:
    attributes = vars(module)
    if with_hooks and (hook := stock.hook_on(module)):
        return hook
    if "forward" in attributes:
        return "has a patched forward"
    return (
        None if attributes.get("capturable", getattr(type(module), "capturable", True)) else "sets capturable = False"
    )
