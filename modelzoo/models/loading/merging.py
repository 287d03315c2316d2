"""Merging a LoRA adapter into a model's own weights, however those are packed or split."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from modelzoo.checkpoint import CheckpointError
from modelzoo.checkpoint.adapter import Adapter, Update
from modelzoo.checkpoint.layout import Naming, Piece
from modelzoo.checkpoint.reading import StoredWeights, listing
from modelzoo.models.base import ModelBase
from modelzoo.models.config import DecoderConfig
from modelzoo.models.loading import matching
from modelzoo.models.loading.matching import VOCABULARY_WEIGHTS, known_names, without_storage
from modelzoo.models.parallel.sharding import splits_of
from modelzoo.platforms.collectives import sum_into

logger = logging.getLogger(__name__)

#: So many weights are in fp32 at a time.
_SLICE = 1 << 24


class Merge:
    """An adapter's tensors, matched to a model before its weights are read and merged afterwards."""

    def __init__(self, adapter: Adapter, naming: Naming, known: Collection[str], config: DecoderConfig) -> None:
        self._adapter = adapter
        experts_width = getattr(config, "moe_intermediate_size", config.intermediate_size)
        self._updates, self._wholes = adapter.read(naming, known, (config.hidden_size, experts_width))
        self._pieces: dict[str, Piece] = {}
        self._own: set[str] = set()
        #: The saved name of the head and of the embedding, under each name that an adapter may use.
        self._vocabulary = {
            name: naming.saved_name(own) for own in VOCABULARY_WEIGHTS for name in (own, naming.saved_name(own))
        }

    def edit_vocabulary(self, stored: StoredWeights, is_tied: bool) -> dict[str, Any]:
        """Put the adapter's own head and embedding in the checkpoint's place. Returns the config fields that change."""
        changes: dict[str, Any] = {}
        both = list(dict.fromkeys(self._vocabulary.values()))
        held = {name: self._wholes.pop(name) for name in self._vocabulary if name in self._wholes}
        if is_tied and (self._vocabulary.keys() & self._updates or any(map(self._adapter.copies, held))):
            changes["tie_word_embeddings"] = False
        if is_tied and (changes or held):
            stored.share(both)
        for name in sorted(held, key=self._adapter.copies):
            for target in both if is_tied and not self._adapter.copies(name) else [self._vocabulary[name]]:
                stored.put(target, held[name])
            changes["vocab_size"] = len(held[name])  # Fine-tunes often add tokens.
        return changes

    def match(self, model: ModelBase, published: ModelBase | None) -> None:
        """`published` is the model as it would be without overrides, if any."""
        shapes = dict.fromkeys(self._updates) | {name: tuple(whole.shape) for name, whole in self._wholes.items()}
        names, stock = set(shapes), without_storage(type(model), model.config)
        self._own, doubtful = matching.own_names(shapes, model, stock)
        self._pieces = matching.layout_of(model, model.state_dict(), stock, self._own)
        # An update is [outputs, inputs] however its weight is stored.
        if doubtful := [name for name in doubtful if name in self._wholes or self._pieces[name][:2] != (name, ())]:
            raise CheckpointError(
                f"The adapter's names mean one thing in the model and another in its checkpoints: {listing(doubtful)}. "
                "Load the checkpoint that peft's merge_and_unload() saves."
            )
        if lost := sorted(names - self._pieces.keys()):
            if published is None or set(lost) - known_names(published, published):
                raise CheckpointError(f"The adapter is for another model. This one has no {listing(lost)}.")
            logger.warning("Not merged, since overrides or parts leave no place for them: %s.", listing(lost))
        for name in lost:
            self._updates.pop(name, None)
            self._wholes.pop(name, None)
        for name, update in self._updates.items():
            piece, shape = self._pieces[name], (*update.left.shape[:-1], update.right.shape[-1])
            shape = shape[::-1] if piece.transposed or update.is_embedding else shape
            if shape != piece.shape:
                raise CheckpointError(
                    f"The adapter is for another model. Its {name} is {list(shape)}, not {list(piece.shape)}."
                )

    @torch.no_grad()
    def apply(self, model: ModelBase) -> None:
        if self._wholes:
            matching.replace_weights(model, self._wholes, partial=True, own=self._own)
        tensors, splits = model.state_dict(), splits_of(model)
        group = None if model.sharding is None else model.sharding.group
        for piece, update in self._matrices():
            tensor, split = tensors[piece.name], splits.get(piece.name)
            parts = list(piece.within(tensor, split, 0 if group is None else group.rank()))
            if piece.transposed or update.is_embedding:
                parts = [(index[::-1], view.T) for index, view in parts]
            scales = None
            if update.magnitudes is not None:
                totals = _squares_and_counts(update, parts, tensor.device)
                squares, counts = totals if split is None or group is None else sum_into(totals, group)
                # A range of which several ranks hold copies has been counted that many times.
                scales = update.magnitudes.to(squares) * (squares * update.right.shape[1] / counts).rsqrt()
            for rows, view, merged in _merged(update, parts):
                view.copy_(merged if scales is None else merged * scales[rows, None])

    def _matrices(self) -> Iterator[tuple[Piece, Update]]:
        for name, update in self._updates.items():
            piece = self._pieces[name]
            if update.left.ndim == 2:
                yield piece, update
                continue
            for expert, (left, right) in enumerate(zip(update.left, update.right, strict=True)):
                yield Piece(piece.name, (expert,), piece.shape[1:]), replace(update, left=left, right=right)


_Parts = list[tuple[tuple[slice, ...], Tensor]]


def _merged(update: Update, parts: _Parts) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Slices of outputs, each with its view of the model's weights and their new values, not yet rounded."""
    for (rows, columns), whole in parts:
        dtype, start = torch.promote_types(whole.dtype, torch.float32), rows.start or 0
        right = update.right[:, columns].to(whole.device, dtype)
        for view in whole.split(max(_SLICE // whole.shape[1], 1)):
            own, start = slice(start, start + len(view)), start + len(view)
            left = update.left[own].to(right)
            yield own, view, torch.addmm(view.to(dtype), left, right, alpha=update.scale)


def _squares_and_counts(update: Update, parts: _Parts, device: torch.device) -> Tensor:
    """For each output: the sum of the squares of its merged weights on this rank, and how many those are."""
    totals = torch.zeros(2, len(update.left), device=device, dtype=torch.float32)
    for rows, _, merged in _merged(update, parts):
        totals[0, rows] += merged.square().sum(1)
        totals[1, rows] += merged.shape[1]
    return totals
