"""Which modules may be split between ranks: those in which no code that we do not know would see a mere share."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from modelzoo.layers import MLP, Attention, Embedding, Experts, GatedMLP, Linear, LogitsProcessor
from modelzoo.layers.dispatch.stock import names_in, why_changed
from modelzoo.models.blocks import SelfAttention

#: Stands for the embedding and the head together.
VOCABULARY = "lm_head"

_LINEARS = (Linear, nn.Linear)
#: For each kind of module: the attributes that hold shares once it is split, with the classes that we can split there.
_INSIDES: dict[type, dict[str, tuple[type, ...]]] = {
    SelfAttention: {"qkv_proj": _LINEARS, "o_proj": _LINEARS, "attn": ()},
    GatedMLP: {"gate_up_proj": _LINEARS, "down_proj": _LINEARS},
    MLP: {"up_proj": _LINEARS, "down_proj": _LINEARS},
    Experts: {"gate_up_proj": (), "down_proj": ()},
}


def candidates(model: Any) -> Iterator[tuple[str, str | None]]:
    """Each module of a kind that can be split, and why this one must not be."""
    modules = dict(model.named_modules())
    ropes = {name: module for name, module in modules.items() if hasattr(type(module), "cos_sin")}
    for name, module in modules.items():
        kind = next((kind for kind in _INSIDES if isinstance(module, kind)), None)
        if kind is None:
            holds_one = (isinstance(each, tuple(_INSIDES)) for each in module.modules())
            if name.endswith((".self_attn", ".mlp")) and not any(holds_one):
                yield name, f"it is a {type(module).__name__}"
            continue
        inside = dict(module.named_modules(prefix=name)) | (ropes if kind is SelfAttention else {})
        exact = {f"{name}.{child}": classes for child, classes in _INSIDES[kind].items() if classes}
        if kind is Experts:
            exact[name] = (Experts,)
        if kind is SelfAttention and not isinstance(module.attn, Attention):
            exact[f"{name}.attn"] = (Attention,)
        yield name, _obstacle(modules, name, exact, inside, set(_INSIDES[kind]))

    exact = {"model.embed_tokens": (Embedding,), "lm_head": _LINEARS, "logits_processor": (LogitsProcessor,)}
    yield VOCABULARY, _obstacle(modules, "model.embed_tokens", exact, {}, {"embed_tokens", "lm_head"})


def _obstacle(
    modules: dict[str, nn.Module],
    name: str,
    exact: dict[str, tuple[type, ...]],
    inside: dict[str, nn.Module],
    private: set[str],
) -> str | None:
    for member, classes in exact.items():
        module = modules.get(member)
        if module is None or type(module) not in classes or why_changed(module):
            return f"{member} is not a plain {classes[0].__name__}"
    for member, module in inside.items():
        is_ours = any(cls.__module__.startswith("modelzoo.") for cls in type(module).__mro__) or member in exact
        if not _opts_in(module) and (not is_ours or why_changed(module, apart_from=("scheme",))):
            return f"{member} runs code of its own"
    for owner, module in modules.items():
        if (not owner or f"{name}.".startswith(f"{owner}.")) and not _opts_in(module):
            used = {each for method in _own_methods(module) for each in names_in(method)}
            if reached := used & private:
                return f"{type(module).__name__} reaches for {min(reached)}"
    return None


def _opts_in(module: nn.Module) -> bool:
    return bool(getattr(module, "shardable", False))


def _own_methods(module: nn.Module) -> list[Any]:
    """Those of a user's classes, apart from their constructors."""
    classes = (cls for cls in type(module).__mro__[:-1] if not cls.__module__.startswith(("modelzoo.", "torch.")))
    return [member for cls in classes for name, member in vars(cls).items() if name != "__init__"]
