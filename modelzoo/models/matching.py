"""Matching a checkpoint's tensors to a model's, strictly: every difference is explained or is an error."""

import logging
from dataclasses import replace

from modelzoo.checkpoint import CheckpointError
from modelzoo.checkpoint.layout import Piece, checkpoint_layout, distinct_tensors, packings_of
from modelzoo.checkpoint.reading import StoredWeights, listing
from modelzoo.models.causal_lm import CausalLM
from modelzoo.models.config import DecoderConfig
from modelzoo.models.parts import is_within

logger = logging.getLogger(__name__)

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def untied_if_stored_apart(config: DecoderConfig, stored: StoredWeights) -> DecoderConfig:
    """Some fine-tunes train the head alone and leave the config's tie on. Like transformers, trust the weights."""
    stores_both = _HEAD in stored.names and _EMBEDDING in stored.names
    if not config.tie_word_embeddings or not stores_both or stored.are_equal(_HEAD, _EMBEDDING):
        return config
    logger.warning("The config ties the head to the embedding, but the checkpoint's two differ: loading both.")
    return replace(config, tie_word_embeddings=False)


def match_weights(stored: StoredWeights, model: CausalLM, stock: CausalLM, published: CausalLM) -> dict[str, Piece]:
    """Where in `model` each stored tensor goes.

    `stock` is the model without its parts, and `published` is that without the config's overrides too.
    """
    tensors, aliases = distinct_tensors(model)
    layout = checkpoint_layout(tensors, packings_of(stock) | packings_of(model))
    for alias, first in aliases.items():
        if first not in stored.names and alias in stored.names and first in layout:
            layout[alias] = layout.pop(first)
    stock_names, published_names = _stored_names(stock), _stored_names(published)

    absent = [name for name in layout if name not in stored.names]
    unused = [name for name in stored.names if name not in layout]
    if missing := [name for name in absent if name in stock_names]:
        raise CheckpointError(f"The checkpoint is missing {len(missing)} of the model's tensors: {listing(missing)}.")
    if extra := [name for name in unused if name not in published_names and name not in aliases]:
        raise CheckpointError(f"The checkpoint has extra tensors that the model has no place for: {listing(extra)}.")
    dropped = [name for name in unused if name not in aliases or stock.config != published.config]
    for part in model.origin.replaced if model.origin else ():
        lost, fresh = ([name for name in names if is_within(name, [part])] for names in (dropped, absent))
        if lost and fresh:
            raise CheckpointError(
                f"The part at {part} has no place for {listing(lost)}, while its own {listing(fresh)} would stay "
                "unloaded. Give it the checkpoint's names or, to start it afresh, assign it after loading."
            )

    layout = {name: piece for name, piece in layout.items() if name in stored.names}
    stored.check(layout, tensors)
    if absent:
        logger.warning("Added by parts, and kept as constructed: %s.", listing(absent))
    if dropped:
        logger.warning("Not loaded, since overrides or parts leave no place for them: %s.", listing(dropped))
    return layout


def _stored_names(model: CausalLM) -> set[str]:
    return set(checkpoint_layout(model.state_dict(), packings_of(model)))
