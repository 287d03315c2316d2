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
_ROPE_FIELDS = ("rope_parameters", "rope_scaling", "rope_theta")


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
    try:
        return config_class(**copy.deepcopy(dict(fields)))
    except (StrictDataclassError, ArithmeticError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"The config is not a valid {config_class.__name__}: {error}") from error


def _overridden(
    config_class: type[PreTrainedConfig], fields: Mapping[str, Any], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    known = {field.name for field in dataclasses.fields(config_class)}
    if "rope_parameters" in known:
        known.update(_ROPE_FIELDS)
    for name in overrides:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f" Did you mean '{close[0]}'?" if close else ""
            raise ValueError(f"Cannot override '{name}': {config_class.__name__} has no such field.{hint}")
    merged = {**fields, **overrides}
    if any(name in overrides for name in _ROPE_FIELDS):
        # RoPE has two spellings and one beats the other, so fold the override and the file into the new one.
        current = parse_config(config_class, fields).rope_parameters
        scheme = overrides.get("rope_parameters", overrides.get("rope_scaling", current)) or {}
        base = overrides.get("rope_theta", scheme.get("rope_theta", current["rope_theta"]))
        merged = {name: value for name, value in merged.items() if name not in _ROPE_FIELDS}
        merged["rope_parameters"] = {**scheme, "rope_theta": base}
    return merged
