"""peft's live LoRA layers, which a projection's launch takes on with no merge. peft itself is never imported here."""

from typing import Any

from torch import nn

from modelzoo.layers.dispatch import stock
from modelzoo.platforms.fused import LowRank

_CLASS = ("peft.tuners.lora.layer", "Linear")


def is_lora(module: Any) -> bool:
    return (type(module).__module__, type(module).__qualname__) == _CLASS


def why_not_plain(layer: Any) -> str | None:
    """What a `Snapshot` would notice. Its children answer for themselves."""
    is_patched = stock.package_of(type(layer).forward) != "peft" or any(map(callable, vars(layer).values()))
    return stock.why_hooked(layer) or ("is a patched LoRA layer" if is_patched else None)


def low_ranks(layer: Any) -> list[LowRank] | None:
    """What it adds to its base layer at this moment, or None unless that is a sum of plain low-rank products."""
    if layer.merged or layer.disable_adapters:
        return None if layer.merged and layer.disable_adapters else []  # With both, a call unmerges.
    found = []
    for name in layer.active_adapters:
        if name in layer.lora_A:
            down, up, dropout, scale = (
                layer.lora_A[name],
                layer.lora_B[name],
                layer.lora_dropout[name],
                layer.scaling[name],
            )
            is_plain = (
                type(down) is type(up) is nn.Linear and down.bias is up.bias is None and isinstance(scale, float | int)
            )
            drops = type(dropout) is not nn.Identity and (type(dropout) is not nn.Dropout or dropout.training)
            if not is_plain or drops or name in layer.lora_variant:
                return None
            found.append(LowRank(down.weight, up.weight, float(scale)))
    return found
