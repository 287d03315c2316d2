"""How a model's tensors correspond to a checkpoint's."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from modelzoo.layers import Packing


class Piece(NamedTuple):
    """Where one checkpoint tensor lives: these `rows` of the model's tensor `name`, or all of it."""

    name: str
    rows: slice | None
    shape: tuple[int, ...]

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.detach() if self.rows is None else tensor.detach()[self.rows]


def packings_of(model: nn.Module) -> dict[str, Packing]:
    """The packed linear layers that the model's modules declare, by module name."""
    return {
        f"{owner_name}.{child}".lstrip("."): packing
        for owner_name, owner in model.named_modules()
        for child, packing in getattr(owner, "packings", {}).items()
    }


def distinct_tensors(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The state dict with a shared tensor under its first name only, and that name for each of its other names."""
    tensors: dict[str, Tensor] = {}
    aliases: dict[str, str] = {}
    first_names: dict[int, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first = first_names.setdefault(id(tensor), name)
        if first == name:
            tensors[name] = tensor
        else:
            aliases[name] = first
    return tensors, aliases


def checkpoint_layout(tensors: Mapping[str, Tensor], packings: Mapping[str, Packing]) -> dict[str, Piece]:
    """Each tensor that a checkpoint of `tensors` holds, by its name there. Packed projections are stored apart."""
    layout = {}
    for name, tensor in tensors.items():
        module, _, kind = name.rpartition(".")
        packing = packings.get(module) if kind in ("weight", "bias") else None
        if packing is None or tensor.shape[:1] != (packing.width,):
            layout[name] = Piece(name, None, tuple(tensor.shape))
            continue
        start = 0
        for projection, width in packing.widths.items():
            stored_name = f"{module.rpartition('.')[0]}.{projection}.{kind}".lstrip(".")
            layout[stored_name] = Piece(name, slice(start, start + width), (width, *tensor.shape[1:]))
            start += width
    return layout
