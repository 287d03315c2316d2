"""`save_pretrained`."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import PreTrainedConfig

from modelzoo.checkpoint.config import mark_custom
from modelzoo.checkpoint.layout import distinct_tensors
from modelzoo.checkpoint.reading import listing
from modelzoo.checkpoint.source import CONFIG, GENERATION_CONFIG, read_json
from modelzoo.checkpoint.writing import write_checkpoint
from modelzoo.layers.rope_schemes import RopeScheme
from modelzoo.models.matching import layout_of, without_storage
from modelzoo.models.parts import is_within

if TYPE_CHECKING:
    from modelzoo.models.causal_lm import CausalLM

_NOT_ARITHMETIC = {"training", "dropout", "jitter", "gradient_checkpointing", "layer_index", "padding_idx"}


@dataclass(frozen=True)
class Origin:
    """What a model was built from."""

    #: Its `config.json`, with any overrides.
    config: PreTrainedConfig
    #: The names of the modules that `parts=` replaced.
    replaced: list[str]
    #: The checkpoint's folder, where a tokenizer may be too.
    folder: Path | None


def save_model(model: CausalLM, folder: str | os.PathLike[str], max_shard_size: int | str) -> None:
    if model.origin is None:
        raise ValueError("Only a model from from_pretrained or from_config has a config.json to save.")
    folder = Path(folder).expanduser()
    if (folder / CONFIG).is_file() and "text_config" in read_json(folder / CONFIG):
        raise ValueError(f"{folder} holds a multimodal checkpoint, whose other half would be lost. Save elsewhere.")
    stock = without_storage(type(model), model.config)
    custom = _custom_modules(model, stock, model.origin.replaced)
    tensors, aliases = distinct_tensors(model)
    if any(tensor.is_meta for tensor in tensors.values()):
        raise ValueError("The model is on the meta device and has no weights to save.")

    # Only the tie between head and embedding is in the config; any other shared tensor is saved under each name.
    tied = "lm_head.weight" in aliases
    tensors |= {alias: tensors[first].clone() for alias, first in aliases.items() if alias != "lm_head.weight"}
    _check_fits_config(model, stock, custom)

    fields: dict[str, Any] = json.loads(model.origin.config.to_json_string())
    fields |= {
        "model_type": model.config.model_type,
        "architectures": [type(model).__name__],
        "tie_word_embeddings": tied,
    }
    fields["dtype"] = str(model.dtype).removeprefix("torch.")
    layout = layout_of(model, tensors, stock)
    write_checkpoint(
        folder,
        {name: piece.of(tensors[piece.name]) for name, piece in layout.items()},
        {CONFIG: mark_custom(fields, custom) if custom else fields, GENERATION_CONFIG: model.generation_config},
        max_shard_size,
    )


def _custom_modules(model: nn.Module, stock: nn.Module, replaced: list[str]) -> dict[str, str]:
    """The class of each module that `parts=` or an assignment has replaced, by the module's name."""
    stock_types = {name: type(module) for name, module in stock.named_modules()}
    custom: dict[str, str] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        assigned = stock_types.get(name, type(module)) is not type(module) and not is_within(name, custom)
        if name in replaced or assigned:
            custom[name] = f"{type(module).__module__}.{type(module).__qualname__}"
    return custom


def _check_fits_config(model: nn.Module, stock: nn.Module, custom: dict[str, str]) -> None:
    actual, expected = _structure(model), _structure(stock)
    names = [*expected, *(name for name in model.state_dict() if name not in expected)]
    if differing := [name for name in names if actual.get(name) != expected.get(name) and not is_within(name, custom)]:
        raise ValueError(
            f"The model no longer fits its config, so it would not load as it is now: {listing(differing)}. "
            "Build it with overrides= instead of changing these, and copy the weights over with load_weights."
        )


def _structure(model: nn.Module) -> dict[str, Any]:
    """By name: each tensor's shape, and each plain setting that changes what the model computes in eval mode."""
    structure: dict[str, Any] = {name: tensor.shape for name, tensor in model.state_dict().items()}
    for owner, module in model.named_modules(remove_duplicate=False):
        for name, value in vars(module).items():
            is_plain = value is None or isinstance(value, int | float | str | RopeScheme)
            if owner and is_plain and not name.startswith("_") and name not in _NOT_ARITHMETIC:
                structure[f"{owner}.{name}"] = value
    return structure
