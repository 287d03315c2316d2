"""`explain`: which implementation each layer runs, and why a faster one does not."""

import inspect
import re
from collections import Counter
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import nn

from modelzoo.layers import Attention, MultiPlatformOp
from modelzoo.layers.dispatch.op import NATIVE
from modelzoo.layers.dispatch.stock import is_built_in
from modelzoo.models import CausalLM
from modelzoo.platforms import platform_for, resolve_device, strict
from modelzoo.platforms.switches import switches
from modelzoo.runtime.graphs.steps import obstacle_to_graphs
from modelzoo.runtime.inspection.model_info import ModelInfo
from modelzoo.runtime.inspection.purity import impure_by_sight
from modelzoo.runtime.inspection.seam_report import SeamReport, seams_of
from modelzoo.runtime.protocol import dummy_steps


@dataclass(frozen=True)
class LayerChoice:
    name: str
    layer: str
    method: str
    #: Why nothing faster runs; empty if the platform's own method does.
    reason: str
    #: Whether the layer has a kernel for this platform and does not run it.
    is_fallback: bool


@dataclass(frozen=True, repr=False)
class Explanation:
    """Print it for a table, in which like layers share a row."""

    platform: str
    device: torch.device
    layers: list[LayerChoice]
    #: Why a decode step would not be one graph; None if it would, or if this is not a language model.
    graph_obstacle: str | None
    is_language_model: bool
    #: By the name of each projection, attention layer and so on: what its launch takes on in a decode step.
    seams: dict[str, SeamReport]
    #: In a model that is split between ranks: why each of these modules is whole on all of them.
    kept_whole: dict[str, str]
    #: Whether graphs would still replay what lies around the `graph_obstacle`.
    has_graph_pieces: bool = False

    @property
    def fallbacks(self) -> list[LayerChoice]:
        return [choice for choice in self.layers if choice.is_fallback]

    @property
    def fusion_obstacles(self) -> dict[str, str | None]:
        """For each seam: why the engine would not fuse all of it, or None if it would."""
        return {name: seam.obstacle for name, seam in self.seams.items()}

    def __repr__(self) -> str:
        names: dict[tuple[str, ...], list[str]] = {}
        for choice in self.layers:
            note = f"fallback: {choice.reason}" if choice.is_fallback else choice.reason
            names.setdefault((_pattern(choice.name), choice.layer, choice.method, note), []).append(choice.name)
        rows = [("Module", "Class", "Runs", "Why")]
        for (pattern, layer, method, note), members in names.items():
            rows.append((members[0] if len(members) == 1 else f"{pattern} ({len(members)})", layer, method, note))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [f"Platform: {self.platform}, on {self.device}"]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines.append(f"Fallbacks: {len(self.fallbacks) or 'none'}")
        if self.is_language_model:
            state = f"{'in pieces' if self.has_graph_pieces else 'off'}, because {self.graph_obstacle}"
            lines.append(f"Decode graphs: {state if self.graph_obstacle else 'on'}")
        lines += [f"Whole on every rank: {name}, because {reason}" for name, reason in self.kept_whole.items()]
        return "\n".join([*lines, *self._fusion_lines()])

    def _fusion_lines(self) -> list[str]:
        groups: dict[tuple[str, str], list[str]] = {}
        for name, seam in self.seams.items():
            groups.setdefault((_pattern(name), _pattern(str(seam))), []).append(name)
        return [
            f"In the engine, {names[0]}: {self.seams[names[0]]}"
            if len(names) == 1
            else f"In the engine, {pattern} ({len(names)}): {verdict}"
            for (pattern, verdict), names in groups.items()
        ]


def explain(model: nn.Module, *args: Any, **kwargs: Any) -> Explanation:
    """Report what each of the model's layers runs.

    A layer's choice can depend on its input, so the model is run. Given arguments, that is `model(*args, **kwargs)` in
    the caller's gradient mode. Otherwise a language model runs a few tokens without gradients, with and without a
    cache, and one beyond each sliding window. Layers that do not run show the method that they picked for their
    device. To report its seams, a model that an `Engine` can serve also runs one decode step.
    """
    layers = {name or "(self)": module for name, module in model.named_modules() if isinstance(module, MultiPlatformOp)}
    example = next(chain(model.parameters(), (arg for arg in args if isinstance(arg, torch.Tensor))), None)
    device = resolve_device(None) if example is None else example.device
    seen: dict[nn.Module, Counter[tuple[str, str | None]]] = {layer: Counter() for layer in layers.values()}

    # A wrapper, such as peft's, has one inside.
    language_model = next((module for module in model.modules() if isinstance(module, CausalLM)), None)
    served = language_model or (model if _follows_protocol(model) else None)

    def observe(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not _overrides_forward(layer):
            seen[layer][layer.choose(*args, **{key: value for key, value in kwargs.items() if key != "out"})] += 1

    hooks = [layer.register_forward_pre_hook(observe, with_kwargs=True) for layer in layers.values()]
    try:
        with strict(False):
            if args or kwargs:
                model(*args, **kwargs)
            elif language_model is not None and device.type != "meta":
                _run_a_few_tokens(language_model)
    finally:
        for hook in hooks:
            hook.remove()

    choices = []
    for name, layer in layers.items():
        picked = NATIVE if switches.native else layer.method_for(device)
        for method, fallback in seen[layer] or [(picked, None)]:
            if _overrides_forward(layer):
                method = "forward"
            reason = fallback or _why_no_kernel(layer, method, device)
            choices.append(LayerChoice(name, type(layer).__name__, method, reason, fallback is not None))
    info = None if served is None else ModelInfo(model)
    obstacle, has_pieces = (info and obstacle_to_graphs(info, impure_by_sight(info, info.python_state()))) or (
        None,
        False,
    )
    seams = {} if served is None else seams_of(model, served, device)
    whole = language_model.sharding.kept_whole if language_model and language_model.sharding else {}
    return Explanation(
        platform_for(device).name, device, choices, obstacle, served is not None, seams, whole, has_pieces
    )


def _follows_protocol(model: nn.Module) -> bool:
    """Whether it takes token ids and a batch, as opposed to being a part of a model that does."""
    has_layers = all(any(isinstance(m, kind) for m in model.modules()) for kind in (Attention, nn.Embedding))
    return has_layers and "batch" in inspect.signature(model.forward).parameters


def _pattern(text: str) -> str:
    return re.sub(r"\.\d+\b", ".*", text)


@torch.no_grad()
def _run_a_few_tokens(model: CausalLM) -> None:
    ids = torch.zeros(1, 2, dtype=torch.long, device=model.device)
    model(ids, labels=ids)
    windows = {module.sliding_window for module in model.modules() if isinstance(module, Attention)}
    beyond = sorted(window for window in windows if window is not None and window < model.config.context_length)
    for batch in dummy_steps(model, [(0, 2), *((length, 1) for length in (2, *beyond))]):
        model(batch.token_ids, batch=batch)


def _overrides_forward(layer: MultiPlatformOp) -> bool:
    return "forward" in vars(layer) or not is_built_in(type(layer).forward)


def _why_no_kernel(layer: MultiPlatformOp, method: str, device: torch.device) -> str:
    if method == "forward":
        return "forward is overridden, and runs as written"
    if method != NATIVE:
        return ""
    if switches.native:
        return "the reference path is forced"
    if layer.delegates:
        return "it calls the layers inside it, which choose for themselves"
    platform = platform_for(device)
    if any(hasattr(layer, name) for name in platform.methods) or isinstance(layer, tuple(platform.layer_kernels)):
        return "its own forward_native overrides the inherited kernel"
    return f"PyTorch's operators; there is no other kernel for {platform.name}"
