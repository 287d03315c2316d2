"""`save_pretrained`."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from modelzoo.checkpoint.config import mark_custom
from modelzoo.checkpoint.generation import without_stale_settings
from modelzoo.checkpoint.layout import distinct_tensors, unwrapped
from modelzoo.checkpoint.reading import listing
from modelzoo.checkpoint.source import CONFIG, GENERATION_CONFIG, read_json
from modelzoo.checkpoint.tokenizer import load_tokenizer
from modelzoo.checkpoint.writing import write_checkpoint
from modelzoo.models.base import ModelBase
from modelzoo.models.loading.matching import VOCABULARY_WEIGHTS, layout_of, without_storage
from modelzoo.models.parallel.gathering import built_class, gather_on_first, group_that_holds
from modelzoo.models.saving.changes import Record, custom_modules
from modelzoo.models.saving.hooks import refuse_editing_hooks
from modelzoo.platforms.ranks import run_on_first


@dataclass(frozen=True)
class Origin:
    """What a model was built from."""

    #: Its `config.json`, with any overrides.
    config: PreTrainedConfig
    #: The names of the modules that `parts=` replaced.
    replaced: list[str]
    #: Its modules as they were then.
    built: dict[str, Record] = field(repr=False)
    #: The folders of its checkpoint and of the adapter that was merged into it.
    folder: Path | None = None
    adapter: Path | None = None

    def tokenizer(self) -> Any:
        """The adapter's, which may have more tokens or another chat template, or else the checkpoint's."""
        found = (load_tokenizer(folder, self.config) for folder in (self.adapter, self.folder) if folder is not None)
        return next((tokenizer for tokenizer in found if tokenizer is not None), None)


def save_model(model: ModelBase, folder: str | os.PathLike[str], max_shard_size: int | str) -> None:
    if model.origin is None:
        raise ValueError("Only a model from from_pretrained or from_config has a config.json to save.")
    group = group_that_holds(model)
    if model.sharding is not None:
        model.sharding.check(model)
    custom = custom_modules(model, model.origin.built, model.origin.replaced)
    tensors, aliases = distinct_tensors(model)
    if any(tensor.is_meta for tensor in tensors.values()):
        raise ValueError("The model is on the meta device and has no weights to save.")
    if narrow := [
        name for name, tensor in model.named_parameters() if tensor.is_floating_point() and tensor.itemsize == 1
    ]:
        raise ValueError(f"Weights of 8 bits would not load: {listing(narrow)}. Cast the model to 16 bits or more.")
    refuse_editing_hooks(model, model.origin.built, can_run=group is None)

    # Only the tie between head and embedding is in the config; any other shared tensor is saved under each name.
    ties = {alias for alias, first in aliases.items() if (unwrapped(alias), unwrapped(first)) == VOCABULARY_WEIGHTS}
    tensors |= {alias: tensors[first] for alias, first in aliases.items() if alias not in ties}

    fields: dict[str, Any] = json.loads(model.origin.config.to_json_string())
    fields = without_stale_settings(model.origin.config, fields, model.generation_config)
    fields |= {
        "model_type": model.config.model_type,
        "architectures": [built_class(model).__name__],
        "tie_word_embeddings": bool(ties),
    }
    fields["dtype"] = str(model.dtype).removeprefix("torch.")
    layout = layout_of(model, tensors, without_storage(built_class(model), model.config))
    documents = {CONFIG: mark_custom(fields, custom) if custom else fields, GENERATION_CONFIG: model.generation_config}
    if group is not None:
        tensors = gather_on_first(model, tensors, group)

    def write() -> None:
        path = Path(folder).expanduser()
        if (path / CONFIG).is_file() and "text_config" in read_json(path / CONFIG):
            raise ValueError(f"{path} holds a multimodal checkpoint, whose other half would be lost. Save elsewhere.")
        pieces = {name: piece.of(tensors[piece.name]) for name, piece in layout.items()}
        write_checkpoint(path, pieces, documents, max_shard_size)

    write() if group is None else run_on_first(group, "saving", write)
