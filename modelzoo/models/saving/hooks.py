"""Telling the hooks that edit a model's activations from those that only watch, without running either kind."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from modelzoo.checkpoint.layout import unwrapped
from modelzoo.checkpoint.reading import listing
from modelzoo.models.saving.changes import Record, is_for_training
from modelzoo.platforms import use_platform

logger = logging.getLogger(__name__)

_KINDS = ("_forward_pre_hooks", "_forward_hooks")


class _Traced(Exception):
    """Ends a traced call after its tensor operations, and before it changes any Python object."""


def refuse_editing_hooks(model: Any, built: dict[str, Record], *, can_run: bool) -> None:
    """A hook that cannot be traced, or whose model cannot run on this rank alone, is reported instead."""
    own = {key for record in built.values() for key in record.hook_ids}
    places = {
        key: unwrapped(name) or "the model"
        for name, module in model.named_modules()
        for kind in _KINDS
        for key, hook in getattr(module, kind).items()
        if key not in own and not is_for_training(hook)
    }
    verdicts: dict[int, bool | None] = dict.fromkeys(places)
    if places and can_run:
        device = model.device
        ids = torch.arange(1, 5, device=device)[None] % model.config.vocab_size
        generators = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
        # A part may need inputs of its own, and that must not cost a checkpoint.
        with generators, torch.no_grad(), use_platform("native"), suppress(Exception):
            _stand_in(model, verdicts)(ids)
    if editing := dict.fromkeys(places[key] for key, verdict in verdicts.items() if verdict):
        raise ValueError(
            f"A checkpoint holds no code, and hooks change the activations of: {listing(editing)}. Remove them while "
            "you save, or put the change in a subclass and pass that in parts=."
        )
    if unknown := dict.fromkeys(places[key] for key, verdict in verdicts.items() if verdict is None):
        logger.warning(
            "Hooks are not saved. If these change activations, add them after loading: %s.", listing(unknown)
        )


def _stand_in(module: nn.Module, verdicts: dict[int, bool | None]) -> nn.Module:
    """The same tensors in eval mode, with no wrappers, and with a trial in the place of each hook in `verdicts`."""
    for name, child in module.named_children():
        if not unwrapped(name):
            return _stand_in(child, verdicts)
    copy = object.__new__(type(module))
    # A method that is set on the instance would call the original.
    state = {
        name: value for name, value in vars(module).items() if not (callable(value) and hasattr(type(module), name))
    }
    children = {name: None if child is None else _stand_in(child, verdicts) for name, child in module._modules.items()}
    vars(copy).update(state, training=False, _modules=children, _buffers=dict(module._buffers))
    for kind in _KINDS:
        vars(copy)[kind] = OrderedDict(
            (key, partial(_judge, verdicts, key, hook, module, kind == "_forward_hooks") if key in verdicts else hook)
            for key, hook in getattr(module, kind).items()
        )
    return copy


def _judge(
    verdicts: dict[int, bool | None], key: int, hook: Any, module: nn.Module, is_after: bool, _: nn.Module, *seen: Any
) -> None:
    """Dynamo turns the hook into a graph, which runs on copies of its tensors."""
    shown, expected = _tensors(seen), _tensors(seen[-1] if is_after else seen)
    replaced = torch.zeros((), dtype=torch.bool, device="cpu")

    def run(graph: Callable[..., Any], *inputs: Any) -> None:
        copies = [x.clone() if isinstance(x, Tensor) and x is not replaced else x for x in inputs]
        graph(*copies)
        written = (_differ(x, copy) for x, copy in zip(inputs, copies, strict=True) if any(x is y for y in shown))
        verdicts[key] = bool(verdicts[key] or replaced or any(written))
        raise _Traced

    trial = FunctionType(_trial.__code__.replace(), globals())  # PyTorch compiles one code object only a few times.
    traced = torch.compile(trial, backend=lambda graph, _: partial(run, graph), fullgraph=True, dynamic=False)
    with suppress(Exception):
        traced(hook, module, seen, seen[-1] if is_after else seen, expected, replaced)


def _trial(hook: Any, module: nn.Module, seen: Any, value: Any, expected: list[Tensor], replaced: Tensor) -> None:
    """Sets `replaced` if other tensors than the `expected` go on from the hook, in its result or else in `value`."""
    result = hook(module, *seen)
    actual = _tensors(value if result is None else result)
    replaced.fill_(len(actual) != len(expected))
    for old, new in zip(expected, actual, strict=False):
        if old is not new:
            replaced.logical_or_(_differ(old, new))


def _differ(old: Tensor, new: Tensor) -> Tensor:
    return ((old != new) & ~old.isnan()).any().cpu() if old.shape == new.shape else torch.tensor(True, device="cpu")


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, (dict, list, tuple)):
        return [tensor for item in (value.values() if isinstance(value, dict) else value) for tensor in _tensors(item)]
    value = getattr(value, "logits", value)
    return [value] if isinstance(value, Tensor) else []
