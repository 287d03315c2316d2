"""Reading `config.json` through transformers' config classes, which know every spelling and default."""

import copy
import dataclasses
import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig

from modelzoo.checkpoint.source import CONFIG, CheckpointError, read_json

ConfigLike = str | os.PathLike[str] | Mapping[str, Any] | PreTrainedConfig

#: A model saved with custom parts has this before its `model_type`, which transformers then refuses to load.
_CUSTOM_PREFIX = "modelzoo_"
_PARTS_FIELD = "modelzoo_parts"
_ROPE_FIELDS = {"rope_parameters", "rope_scaling", "rope_theta", "rope_local_base_freq"}
#: `layer_types` is derived from these, unless the file lists it.
_WINDOW_PATTERN_FIELDS = {"use_sliding_window", "max_window_layers", "sliding_window_pattern"}
#: Each is several times that of any published model.
_LARGEST = {
    "num_hidden_layers": 1 << 10,
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "head_dim"), 1 << 12),
    **dict.fromkeys(("num_experts", "num_local_experts"), 1 << 13),
    "hidden_size": 1 << 17,
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 1 << 20),
    "vocab_size": 1 << 23,
    "max_position_embeddings": (1 << 31) - 1,
}


def read_fields(config: ConfigLike) -> tuple[dict[str, Any], dict[str, str]]:
    """A config's fields, and the custom parts that it was saved with: class names by module name."""
    if isinstance(config, PreTrainedConfig):
        fields = config.to_dict()
    elif isinstance(config, Mapping):
        fields = copy.deepcopy(dict(config))
    else:
        path = Path(config).expanduser()
        fields = read_json(path / CONFIG if path.is_dir() else path)
    if not isinstance(fields.get("model_type"), str):
        raise CheckpointError("The config has no model_type.")
    if quantization := fields.get("quantization_config"):
        method = quantization.get("quant_method", "unnamed") if isinstance(quantization, dict) else quantization
        raise CheckpointError(f"Quantized checkpoints are not supported, and this one is quantized ({method}).")
    parts = fields.pop(_PARTS_FIELD, {})
    if parts:
        fields["model_type"] = fields["model_type"].removeprefix(_CUSTOM_PREFIX)
    return fields, parts


def mark_custom(fields: Mapping[str, Any], parts: Mapping[str, str]) -> dict[str, Any]:
    """`fields` as they are saved for a model with custom `parts`."""
    kept = {name: value for name, value in fields.items() if name != "architectures"}
    return {**kept, "model_type": _CUSTOM_PREFIX + fields["model_type"], _PARTS_FIELD: dict(parts)}


def parse_config(
    config_class: type[PreTrainedConfig], fields: Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> PreTrainedConfig:
    """Build `config_class`. Overrides apply to the file's own fields, so that derived values follow them."""
    if overrides:
        fields = _overridden(config_class, fields, overrides)
    _check_sizes(config_class, fields)
    try:
        return config_class(**copy.deepcopy(dict(fields)))
    except (StrictDataclassError, ArithmeticError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"The config is not a valid {config_class.__name__}: {error}") from error


def _check_sizes(config_class: type[PreTrainedConfig], fields: Mapping[str, Any]) -> None:
    """Before transformers reads them, since it makes lists as long as the model is deep."""
    for name, limit in _LARGEST.items():
        for spelling in (name, config_class.attribute_map.get(name, name)):
            if isinstance(size := fields.get(spelling), int | float) and size > limit:
                raise CheckpointError(f"The config's {spelling} is {size:,}, and the limit is {limit:,}.")


def _overridden(
    config_class: type[PreTrainedConfig], fields: Mapping[str, Any], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """`fields` with `overrides`, less whatever in them would win over an override."""
    current, aliases = parse_config(config_class, fields), config_class.attribute_map
    _check_names(config_class, current, overrides)
    changed = {aliases.get(name, name) for name in overrides}
    merged = {name: value for name, value in fields.items() if aliases.get(name, name) not in changed}
    merged |= {name: value for name, value in overrides.items() if value or name != "auto_map"}  # It cannot be null.

    if merged.get("layer_types") and "layer_types" not in overrides:
        depth = overrides.get("num_hidden_layers", 0)
        if changed & _WINDOW_PATTERN_FIELDS or depth > len(merged["layer_types"]):
            del merged["layer_types"]
        elif depth:
            merged["layer_types"] = merged["layer_types"][:depth]
    if changed & _ROPE_FIELDS:
        merged = {name: value for name, value in merged.items() if name not in _ROPE_FIELDS}
        merged["rope_parameters"] = _overridden_rope(current.rope_parameters, overrides)
    return merged


def _check_names(config_class: type[PreTrainedConfig], current: PreTrainedConfig, overrides: Mapping[str, Any]) -> None:
    known = {*vars(config_class()), *config_class.attribute_map, *(f.name for f in dataclasses.fields(config_class))}
    known.add("auto_map")
    if rope := getattr(current, "rope_parameters", None):
        known |= {"head_dim", "rope_scaling", "rope_theta"}
        known |= {"rope_local_base_freq", "sliding_window_pattern"} if "sliding_attention" in rope else set()
    for name in overrides:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f" Did you mean '{close[0]}'?" if close else ""
            raise ValueError(f"Cannot override '{name}': {config_class.__name__} has no such field.{hint}")


def _overridden_rope(current: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """RoPE has an old and a new spelling, so fold both the file and the overrides into the new one."""
    if "sliding_attention" in current:  # A block for each kind of layer; the old spelling scales the full ones only.
        blocks = {**current, **(overrides.get("rope_parameters") or {})}
        full = {name: overrides[name] for name in ("rope_scaling", "rope_theta") if name in overrides}
        local = {"rope_theta": overrides["rope_local_base_freq"]} if "rope_local_base_freq" in overrides else {}
        if unknown := blocks.keys() - current.keys():
            raise ValueError(f"rope_parameters is keyed by {' and '.join(current)} here, not by '{min(unknown)}'.")
        changes = {"full_attention": full, "sliding_attention": local}
        return {
            kind: _overridden_rope(current[kind], {"rope_parameters": blocks[kind], **changes[kind]})
            for kind in changes
        }
    scheme = overrides.get("rope_scaling", overrides.get("rope_parameters", current)) or {}
    return {**scheme, "rope_theta": overrides.get("rope_theta", scheme.get("rope_theta", current["rope_theta"]))}
