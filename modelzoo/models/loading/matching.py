"""Matching a checkpoint's tensors to a model's, strictly: every difference is explained or is an error."""

import logging
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from modelzoo.checkpoint import CheckpointError
from modelzoo.checkpoint.layout import Naming, Piece, checkpoint_layout, distinct_tensors, packings_of, unwrapped
from modelzoo.checkpoint.reading import StoredWeights, listing
from modelzoo.checkpoint.spelling import respelled
from modelzoo.models.base import ModelBase
from modelzoo.models.config import DecoderConfig
from modelzoo.models.loading.parts import is_within
from modelzoo.models.parallel.gathering import built_class
from modelzoo.models.parallel.sharding import splits_of

logger = logging.getLogger(__name__)

VOCABULARY_WEIGHTS = ("lm_head.weight", "model.embed_tokens.weight")
#: As trainers for reinforcement learning save it beside a policy. A classifier's `score` is not one.
_VALUE_HEAD = re.compile(r"(\w+\.)?(v_head|value_head)\.")
_INDEX = re.compile(r"(?<=\.)\d+\.")

Model = TypeVar("Model", bound=ModelBase)


def without_storage(family: type[Model], config: DecoderConfig) -> Model:
    """The family's own modules for `config`, to compare another model with."""
    with torch.device("meta"):
        return family(config)


def untied_if_stored_apart(config: DecoderConfig, stored: StoredWeights, naming: Naming) -> DecoderConfig:
    """Some fine-tunes train the head alone and leave the config's tie on. Like transformers, trust the weights."""
    head, embedding = map(naming.saved_name, VOCABULARY_WEIGHTS)
    stores_both = head in stored.names and embedding in stored.names
    if not config.tie_word_embeddings or not stores_both or stored.are_equal(head, embedding):
        return config
    logger.warning("The config ties the head to the embedding, but the checkpoint's two differ: loading both.")
    return replace(config, tie_word_embeddings=False)


def known_names(model: ModelBase, stock: ModelBase) -> set[str]:
    """Every name that one of the model's tensors may be stored under."""
    tensors = model.state_dict()
    return {*map(unwrapped, tensors), *layout_of(model, tensors, stock)}


def match_weights(stored: StoredWeights, model: ModelBase, published: ModelBase | None) -> dict[str, Piece]:
    """Where in `model` each stored tensor goes. `published` is the model as it would be without overrides, if any."""
    stock = without_storage(type(model), model.config)
    own, _ = own_names(stored.shapes, model, stock)  # Where nothing tells, a folder is as `save_pretrained` writes it.
    published_layout = stock_layout = layout_of(stock, stock.state_dict(), stock, own)
    if published is not None:
        published_layout = layout_of(published, published.state_dict(), published, own)
    layout, copies = _locate(stored, model, stock, own)

    absent = [name for name in layout if name not in stored.names]
    unused = _unused(stored, model, {*layout, *copies})
    if missing := [name for name in absent if name in stock_layout]:
        raise CheckpointError(f"The checkpoint is missing {len(missing)} of the model's tensors: {listing(missing)}.")
    if extra := [name for name in unused if name not in published_layout]:
        raise CheckpointError(f"The checkpoint has extra tensors that the model has no place for: {listing(extra)}.")
    for part in model.origin.replaced if model.origin and absent and unused else ():
        lost = [name for name in unused if is_within(published_layout[name].name, [part])]
        fresh = [name for name in absent if is_within(layout[name].name, [part])]
        if lost and fresh:
            raise CheckpointError(
                f"The part at {part} has no place for {listing(lost)}, while its own {listing(fresh)} would stay "
                "unloaded. Give it the checkpoint's names or, to start it afresh, assign it after loading."
            )

    layout = {name: piece for name, piece in layout.items() if name in stored.names}
    stored.check(layout, model.state_dict())
    if absent:
        logger.warning("Added by parts, and kept as constructed: %s.", listing(absent))
    if dropped := unused + [name for name, original in copies.items() if not stored.are_equal(name, original)]:
        logger.warning("Not loaded, since overrides or parts leave no place for them: %s.", listing(dropped))
    return layout


def replace_weights(
    model: ModelBase,
    weights: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]],
    *,
    partial: bool,
    own: Collection[str] | None = None,
) -> None:
    """`own` is what `own_names` gives, if that is known."""
    stock, tensors = without_storage(built_class(model), model.config), dict(weights)
    # A state dict lists the modules that it came from.
    modules = {*map(unwrapped, getattr(weights, "_metadata", ()))}
    if modules == {unwrapped(name) for name, _ in model.named_modules(remove_duplicate=False)}:
        own = {*map(unwrapped, model.state_dict())}
    known = known_names(model, stock)
    stored = StoredWeights(tensors, lambda keys: respelled(keys, known, model.naming, is_whole=not partial))
    if own is None:
        own, doubtful = own_names(stored.shapes, model, stock)
        if doubtful:
            raise CheckpointError(
                f"These names mean one thing in the model and another in its checkpoints: {listing(doubtful)}. Pass "
                "the model's own tensors to load_state_dict, or a checkpoint to from_pretrained."
            )
    layout, copies = _locate(stored, model, stock, own)
    if extra := _unused(stored, model, {*layout, *copies}):
        raise CheckpointError(f"The model has no place for these tensors: {listing(extra)}.")
    if not partial and (missing := [name for name in layout if name not in stored.names]):
        raise CheckpointError(f"These tensors are missing: {listing(missing)}. To leave some out, pass partial=True.")
    if differing := [f"{name} and {first}" for name, first in copies.items() if not stored.are_equal(name, first)]:
        raise CheckpointError(f"The model has one tensor for each of these pairs, which differ: {listing(differing)}.")
    layout = {name: piece for name, piece in layout.items() if name in stored.names}
    stored.check(layout, model.state_dict())
    load_into(model, stored, layout)


def load_into(model: ModelBase, stored: StoredWeights, layout: Mapping[str, Piece]) -> None:
    rank = 0 if model.sharding is None else model.sharding.group.rank()
    stored.load(layout, model.state_dict(), splits_of(model), rank)


def _unused(stored: StoredWeights, model: ModelBase, placed: Collection[str]) -> list[str]:
    unplaced = [name for name in stored.names if name not in placed and not model.naming.ignores(name)]
    if value_head := list(filter(_VALUE_HEAD.match, unplaced)):
        logger.warning("Not loaded, since a language model has no value head: %s.", listing(value_head))
    return [name for name in unplaced if name not in value_head]


def own_names(
    shapes: Mapping[str, tuple[int, ...] | None], model: ModelBase, stock: ModelBase
) -> tuple[set[str], list[str]]:
    """The names to read as the model's own and not as its checkpoints', and those for which nothing tells.

    A `Naming` may give one of the model's names to another tensor, or to its transpose. Then the other names and the
    shapes show which of the two is meant.
    """
    tensors = model.state_dict()
    saved, own = layout_of(model, tensors, stock), layout_of(model, tensors, stock, {*map(unwrapped, tensors)})
    contested = [name for name in shapes if name in saved and name in own and saved[name] != own[name]]
    fit_saved, fit_own = (
        {name for name, shape in shapes.items() if name in layout and shape in (None, layout[name].shape)}
        for layout in (saved, own)
    )
    if contested and fit_own > fit_saved:
        return {*own, *shapes}, []
    # A layer that an override has dropped is stored as the others are.
    kinds = {_INDEX.sub("", name) for name in contested}
    uncontested = {name for name in shapes if name not in saved and not (kinds and _INDEX.sub("", name) in kinds)}
    return uncontested, contested if fit_own == fit_saved else []


def layout_of(
    model: ModelBase, tensors: Mapping[str, Tensor], stock: ModelBase, own: Collection[str] = ()
) -> dict[str, Piece]:
    """The checkpoint layout of `model`'s `tensors`, as if whole. A part need not repeat the packings of `stock`."""
    if model.sharding is None:
        return checkpoint_layout(tensors, packings_of(stock) | packings_of(model), model.naming, own)
    wholes = {
        name: torch.empty(split.resized(tensors[name], split.length), device="meta")
        for name, split in splits_of(model).items()
        if name in tensors
    }
    return checkpoint_layout({**tensors, **wholes}, packings_of(stock) | model.sharding.packings, model.naming, own)


def _locate(
    stored: StoredWeights, model: ModelBase, stock: ModelBase, own: Collection[str]
) -> tuple[dict[str, Piece], dict[str, str]]:
    """The model's layout, and for each stored tensor that only repeats a shared one, the name that is loaded."""
    tensors, aliases = distinct_tensors(model)
    layout = layout_of(model, tensors, stock, own)
    copies = {}
    for alias, first in aliases.items():
        originals, repeats = (layout_of(model, {name: tensors[first]}, stock, own) for name in (first, alias))
        for original, (repeat, piece) in zip(originals, repeats.items(), strict=False):
            if repeat in stored.names and original in stored.names:
                copies[repeat] = original
            elif repeat in stored.names and original in layout:
                del layout[original]
                layout[repeat] = piece
    return layout, copies
