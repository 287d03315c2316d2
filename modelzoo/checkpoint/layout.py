"""How a model's tensors correspond to a checkpoint's."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from modelzoo.checkpoint.source import CheckpointError
from modelzoo.layers import Packing, Split

#: What `torch.compile`, FSDP and activation checkpointing put into the names of the modules that they wrap.
_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


@dataclass(frozen=True)
class Naming:
    """How a family's checkpoints depart from Llama's names. Patterns are regular expressions."""

    #: Substitutions, in order, that turn our name for a tensor into the one that is saved.
    renames: tuple[tuple[str, str], ...] = ()
    #: Substitutions that turn other spellings found in checkpoints into the saved one.
    spellings: tuple[tuple[str, str], ...] = ()
    #: Matches stored tensors to skip if the model has no place for them, such as values that follow from the config.
    ignored: str = r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$"
    #: Matches the saved names of matrices that are stored as [inputs, outputs].
    transposed: str = r"$^"
    #: Whether the projections of a packed layer are stored apart.
    splits_packed: bool = True

    def saved_name(self, name: str) -> str:
        return _substituted(self.renames, name)

    def read_name(self, stored_name: str) -> str:
        """The saved spelling of a name in a checkpoint."""
        return _substituted(self.spellings, stored_name)

    def ignores(self, name: str) -> bool:
        return re.search(self.ignored, name) is not None


class Piece(NamedTuple):
    """Where one checkpoint tensor lives: at `place` in the model's tensor `name`."""

    name: str
    place: tuple[int | slice, ...]
    shape: tuple[int, ...]
    transposed: bool = False

    def of(self, tensor: Tensor) -> Tensor:
        """A view with the stored tensor's shape."""
        view = tensor.detach()[self.place] if self.place else tensor.detach()
        return view.permute(tuple(reversed(range(view.ndim)))) if self.transposed else view

    def within(self, shard: Tensor, split: Split | None, rank: int) -> Iterator[tuple[tuple[slice, ...], Tensor]]:
        """The slices of the stored tensor that a rank holds, each with a view of where it goes in `shard`."""
        if split is None:
            yield (slice(None),) * len(self.shape), self.of(shard)
            return
        whole = split.resized(shard, split.length)
        place = [*self.place, *(slice(0, size) for size in whole[len(self.place) :])]
        along = place[split.dim]
        first, stop = (along, along + 1) if isinstance(along, int) else (along.start, along.stop)
        for start, offset, length in split.spans(rank):
            low, high = max(first, start), min(stop, start + length)
            if low >= high:
                continue
            source, target = [slice(None)] * len(place), place.copy()
            source[split.dim], local = slice(low - first, high - first), low - start + offset
            target[split.dim] = local if isinstance(along, int) else slice(local, local + high - low)
            kept = tuple(part for part, index in zip(source, place, strict=True) if isinstance(index, slice))
            yield kept[::-1] if self.transposed else kept, self._replace(place=tuple(target)).of(shard)


def unwrapped(name: str) -> str:
    """The name that a module or tensor had before PyTorch's wrappers were put around it."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def packings_of(model: nn.Module) -> dict[str, Packing]:
    """The packed layers and stacks of experts that the model's modules declare, by name."""
    return {
        unwrapped(f"{owner_name}.{child}").lstrip("."): packing
        for owner_name, owner in model.named_modules(remove_duplicate=False)
        for child, packing in vars(owner).get("packings", {}).items()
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


def checkpoint_layout(
    tensors: Mapping[str, Tensor], packings: Mapping[str, Packing], naming: Naming, own: Collection[str] = ()
) -> dict[str, Piece]:
    """Each tensor that a checkpoint of `tensors` holds, by its name there.

    A tensor whose name is among `own` keeps that name and is taken whole, as stacked experts and state dicts are.
    """
    layout: dict[str, Piece] = {}
    for name, tensor in tensors.items():
        whole = Piece(name, (), tuple(tensor.shape))
        for key, piece in [(unwrapped(name), whole)] if unwrapped(name) in own else _saved(whole, packings, naming):
            if layout.setdefault(key, piece) is not piece:
                raise CheckpointError(
                    f"A checkpoint would hold both {layout[key].name} and {name} as {key}. Rename one of the modules, "
                    "or change the family's naming."
                )
    return layout


def _saved(whole: Piece, packings: Mapping[str, Packing], naming: Naming) -> Iterator[tuple[str, Piece]]:
    for name, piece in _pieces(whole, packings if naming.splits_packed else {}):
        saved_name = naming.saved_name(name)
        if re.search(naming.transposed, saved_name) and len(piece.shape) > 1:
            piece = piece._replace(shape=piece.shape[::-1], transposed=True)
        yield saved_name, piece


def _pieces(whole: Piece, packings: Mapping[str, Packing]) -> Iterator[tuple[str, Piece]]:
    name = unwrapped(whole.name)
    owner, _, kind = name.rpartition(".")
    if name in packings and whole.shape[1:2] == (packings[name].width,):
        for expert in range(whole.shape[0]):
            for projection, rows in packings[name].rows.items():
                shape = (rows.stop - rows.start, *whole.shape[2:])
                yield f"{owner}.{expert}.{projection}.weight", Piece(whole.name, (expert, rows), shape)
    elif kind in ("weight", "bias") and owner in packings and whole.shape[:1] == (packings[owner].width,):
        for projection, rows in packings[owner].rows.items():
            shape = (rows.stop - rows.start, *whole.shape[1:])
            yield f"{owner.rpartition('.')[0]}.{projection}.{kind}".lstrip("."), Piece(whole.name, (rows,), shape)
    else:
        yield name, whole


def _substituted(substitutions: tuple[tuple[str, str], ...], name: str) -> str:
    for pattern, replacement in substitutions:
        name = re.sub(pattern, replacement, name)
    return name
