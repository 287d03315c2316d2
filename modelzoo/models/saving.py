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
from modelzoo.checkpoint.tokenizer import load_tokenizer
from modelzoo.checkpoint.writing import write_checkpoint
from modelzoo.layers.rope_schemes import RopeScheme
from modelzoo.models.gathering import built_class, gather_on_first, group_that_holds
from modelzoo.models.matching import layout_of, without_storage
from modelzoo.models.parts import is_within
from modelzoo.platforms.ranks import run_on_first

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
    #: The folders of its checkpoint and of the adapter that was merged into it.
    folder: Path | None = None
    adapter: Path | None = None

    def tokenizer(self) -> Any:
        """The adapter's, which may have more tokens or another chat template, or else the checkpoint's."""
        found = (load_tokenizer(folder, self.config) for folder in (self.adapter, self.folder) if folder is not None)
        return next((tokenizer for tokenizer in found if tokenizer is not None), None)


def save_model(model: CausalLM, folder: str | os.PathLike[str], max_shard_size: int | str) -> None:
    if model.origin is None:
        raise ValueError("Only a model from from_pretrained or from_config has a config.json to save.")
    stock = without_storage(built_class(model), model.config)
    split_stock = stock
    if model.sharding is not None:
        model.sharding.check(model)
        model.sharding.repeat_on(split_stock := without_storage(built_class(model), model.config))
    custom = _custom_modules(model, split_stock, model.origin.replaced)
    tensors, aliases = distinct_tensors(model)
    if any(tensor.is_meta for tensor in tensors.values()):
        raise ValueError("The model is on the meta device and has no weights to save.")

    # Only the tie between head and embedding is in the config; any other shared tensor is saved under each name.
    tied = "lm_head.weight" in aliases
    tensors |= {alias: tensors[first].clone() for alias, first in aliases.items() if alias != "lm_head.weight"}
    _check_fits_config(model, split_stock, custom)

    fields: dict[str, Any] = json.loads(model.origin.config.to_json_string())
    fields |= {
        "model_type": model.config.model_type,
        "architectures": [built_class(model).__name__],
        "tie_word_embeddings": tied,
    }
    fields["dtype"] = str(model.dtype).removeprefix("torch.")
    layout = layout_of(model, tensors, stock)
    documents = {CONFIG: mark_custom(fields, custom) if custom else fields, GENERATION_CONFIG: model.generation_config}
    if (group := group_that_holds(model)) is not None:
        tensors = gather_on_first(model, tensors, group)

    def write() -> None:
        path = Path(folder).expanduser()
        if (path / CONFIG).is_file() and "text_config" in read_json(path / CONFIG):
            raise ValueError(f"{path} holds a multimodal checkpoint, whose other half would be lost. Save elsewhere.")
        pieces = {name: piece.of(tensors[piece.name]) for name, piece in layout.items()}
        write_checkpoint(path, pieces, documents, max_shard_size)

    write() if group is None else run_on_first(group, "saving", write)


def _custom_modules(model: nn.Module, stock: nn.Module, replaced: list[str]) -> dict[str, str]:
    """The class of each module that `parts=` or an assignment has replaced, by the module's name."""
    stock_types = {name: type(module) for name, module in stock.named_modules()}
    custom: dict[str, str] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        cls = built_class(module)
        assigned = stock_types.get(name, cls) is not cls and not is_within(name, custom)
        if name in replaced or assigned:
            custom[name] = f"{cls.__module__}.{cls.__qualname__}"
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
