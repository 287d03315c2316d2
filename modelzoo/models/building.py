"""`from_pretrained` and `from_config`."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedConfig

from modelzoo.checkpoint import CheckpointError
from modelzoo.checkpoint.adapter import Adapter
from modelzoo.checkpoint.config import ConfigLike, parse_config, read_fields
from modelzoo.checkpoint.generation import read_generation_config
from modelzoo.checkpoint.locking import load_one_version
from modelzoo.checkpoint.reading import StoredWeights, listing
from modelzoo.checkpoint.source import Source
from modelzoo.checkpoint.spelling import respelled
from modelzoo.layers.parallel import ParallelLayer
from modelzoo.models.causal_lm import CausalLM
from modelzoo.models.config import DecoderConfig
from modelzoo.models.loading import matching
from modelzoo.models.loading.matching import without_storage
from modelzoo.models.loading.merging import Merge
from modelzoo.models.loading.parts import Parts, apply_parts
from modelzoo.models.loading.storage import MATRIX_MODULES, allocate, matrices_deferred, tensor_defaults
from modelzoo.models.parallel.placement import Placement
from modelzoo.models.parallel.sharding import Sharding
from modelzoo.models.registry import family_for
from modelzoo.models.saving.changes import record
from modelzoo.models.saving.save import Origin
from modelzoo.platforms import ranks

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def from_pretrained(
    source: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    parts: Parts | None = None,
    overrides: Mapping[str, Any] | None = None,
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    tensor_parallel: int = 1,
    expert_parallel: bool = False,
    mesh: "DeviceMesh | None" = None,
) -> CausalLM:
    """Load a Hugging Face checkpoint from a folder or the Hub, in eval mode.

    Args:
        device: the best one present by default. With "meta", no weights are read.
        dtype: the checkpoint's by default.
        parts: classes or factories that replace built-in modules, by slot or by name pattern.
        overrides: changes to the fields of `config.json`.
        adapter: the folder or Hub id of a LoRA adapter that peft saved. It is merged into the weights.
        tensor_parallel: split the model between so many processes, which `torchrun` has started.
        expert_parallel: give each of them whole experts, instead of a share of every expert's width.
        mesh: split it between the ranks of this mesh instead, or of its dimension named "tp".
    """
    placement, dtype = Placement.of(device, tensor_parallel, expert_parallel, mesh), _read_dtype(dtype)
    load = partial(_load, source, revision, placement, dtype, parts, overrides, adapter)
    if not (folder := Path(source).expanduser()).is_dir():
        return load()
    return load_one_version(folder, load, repeats=placement.group is None)  # One rank cannot start again alone.


def _load(
    source: str | os.PathLike[str],
    revision: str | None,
    placement: Placement,
    dtype: torch.dtype | None,
    parts: Parts | None,
    overrides: Mapping[str, Any] | None,
    adapter: str | os.PathLike[str] | None,
) -> CausalLM:
    device, checkpoint = placement.device, Source(source, revision)
    family, fields, source_config, saved_parts = _identify(checkpoint.folder, overrides, checkpoint.has_code)
    config = family.read_config(source_config)
    lora = None if adapter is None else Adapter(adapter)  # Before the checkpoint's weights are downloaded.
    known = matching.known_names(stock := without_storage(family, config), stock)
    stored = None
    if device.type != "meta":
        stored = StoredWeights(checkpoint.weight_files(), lambda keys: respelled(keys, known, family.naming))
    dtype = dtype or _read_dtype(source_config.dtype) or (stored and stored.dtype) or torch.get_default_dtype()
    # An override that ties the two is honoured, and drops the stored head.
    if stored and "tie_word_embeddings" not in (overrides or {}):
        config = matching.untied_if_stored_apart(config, stored, family.naming)
    merge = None if lora is None else Merge(lora, family.naming, known, config)
    if merge and stored:
        changes = merge.edit_vocabulary(stored, config.tie_word_embeddings)
        config = replace(config, **changes)
        source_config.update(changes)

    model = _assemble(family, config, source_config, placement, dtype, parts, saved_parts)
    model.origin = replace(model.origin, folder=checkpoint.folder, adapter=lora.folder if lora else None)
    folders = [checkpoint.folder, lora.folder] if lora else [checkpoint.folder]
    model.generation_config = read_generation_config(source_config, fields, overrides, folders)
    if stored:
        _fill(model, stored, merge, _as_published(family, fields) if overrides else None, device)
    return model.eval()


def from_config(
    config: ConfigLike,
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    parts: Parts | None = None,
    overrides: Mapping[str, Any] | None = None,
    tensor_parallel: int = 1,
    expert_parallel: bool = False,
    mesh: "DeviceMesh | None" = None,
) -> CausalLM:
    """Build a model with random weights, in eval mode. The other arguments are `from_pretrained`'s.

    Args:
        config: a `config.json`, its folder, a dict of its fields, or a transformers config.
    """
    placement = Placement.of(device, tensor_parallel, expert_parallel, mesh)
    family, fields, source_config, saved_parts = _identify(config, overrides)
    dtype = _read_dtype(dtype) or _read_dtype(source_config.dtype) or torch.get_default_dtype()
    model = _assemble(family, family.read_config(source_config), source_config, placement, dtype, parts, saved_parts)
    folders = [Path(config).expanduser()] if isinstance(config, str | os.PathLike) else []
    model.generation_config = read_generation_config(source_config, fields, overrides, folders)
    if placement.device.type != "meta":
        allocate(model, placement.device)
        _initialize(model)
    return model.eval()


def _identify(
    config: ConfigLike, overrides: Mapping[str, Any] | None, has_code: Callable[[str], bool] | None = None
) -> tuple[type[CausalLM], dict[str, Any], PreTrainedConfig, dict[str, str]]:
    """The config's family, its fields as written and as read, and the parts that it was saved with."""
    fields, saved_parts = read_fields(config)
    vouched = {name: value for name, value in (overrides or {}).items() if name in ("architectures", "auto_map")}
    family = family_for(fields | vouched, has_code)
    return family, fields, parse_config(family.source_config_class, family.text_fields(fields), overrides), saved_parts


def _read_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype is None or dtype == "auto":
        return None
    names = {str(known).removeprefix("torch."): known for known in _DTYPES}
    found = names.get(str(dtype).removeprefix("torch."))
    if found is None:
        raise ValueError(f"Unsupported dtype '{dtype}'. Choose from: {', '.join(names)}.")
    return found


def _assemble(
    family: type[CausalLM],
    config: DecoderConfig,
    source_config: PreTrainedConfig,
    placement: Placement,
    dtype: torch.dtype,
    parts: Parts | None,
    saved_parts: Mapping[str, str],
) -> CausalLM:
    """The model with its parts. The family's own matrices have no storage yet."""
    device, group, by_expert = placement
    if group is not None:
        ranks.share_random_state(group, device)  # A part may draw its parameters.
    with tensor_defaults(device, dtype):
        with matrices_deferred():
            model = family(config)  # type: ignore[call-arg]
        replaced = apply_parts(model, parts or {}, defers_matrices=group is not None)
    model.tie_weights()
    if group is not None:
        model.sharding = Sharding(model, group, by_expert)
        shapes = [(name, piece.shape) for name, piece in matching.layout_of(model, model.state_dict(), model).items()]
        ranks.agree(group, "the model's tensors, dtype or parts", (shapes, dtype, by_expert, model.sharding.kept_whole))
    if absent := [f"{name} was a {part}" for name, part in saved_parts.items() if name not in replaced]:
        raise CheckpointError(f"This model was saved with custom parts; pass them again as parts=. {listing(absent)}.")
    model.origin = Origin(source_config, replaced, record(model))
    return model


def _as_published(family: type[CausalLM], fields: dict[str, Any]) -> CausalLM | None:
    try:
        source_config = parse_config(family.source_config_class, family.text_fields(fields))
        return without_storage(family, family.read_config(source_config))
    except ValueError:  # The overrides may be what makes the config acceptable.
        return None


def _fill(
    model: CausalLM, stored: StoredWeights, merge: Merge | None, published: CausalLM | None, device: torch.device
) -> None:
    layout = matching.match_weights(stored, model, published)
    if merge:
        merge.match(model, published)
    allocate(model, device)
    matching.load_into(model, stored, layout)
    if merge:
        merge.apply(model)


@torch.no_grad()
def _initialize(model: CausalLM) -> None:
    """Draw the family's matrices, inside parts too. What a part adds stays as it is."""
    stock_names = dict(without_storage(type(model), model.config).named_modules())
    # In reverse, so that a tied embedding comes after the head and its padding row stays zero.
    for name, module in reversed(list(model.named_modules())):
        if name in stock_names and isinstance(module, MATRIX_MODULES):
            if isinstance(module, ParallelLayer):
                _initialize_share(model, name, module, stock_names[name])
            else:
                model.initialize(name, module)


def _initialize_share(model: CausalLM, name: str, layer: ParallelLayer, whole: Any) -> None:
    """Every rank draws the whole layer, so that a seed gives the same model however it is split."""
    for key, shard in layer.named_parameters():
        shape = shard.shape if (split := layer.splits.get(key)) is None else split.resized(shard, split.length)
        setattr(whole, key, torch.nn.Parameter(shard.new_empty(shape)))
    model.initialize(name, whole)
    for key, shard in layer.named_parameters():
        values, split = getattr(whole, key), layer.splits.get(key)
        shard.copy_(values if split is None else split.cut(values, layer.group.rank()))
    whole.to_empty(device="meta")
