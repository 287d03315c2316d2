"""A model's end tokens and generation settings, which several files may name."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from modelzoo.checkpoint.source import CONFIG, GENERATION_CONFIG, read_json

_END = "eos_token_id"
_TOKENS = ("bos_token_id", _END, "pad_token_id")
#: In `config.json`, these are about the forward pass or the file itself.
_OTHER_MEANINGS = ("_", "output_", "use_cache", "transformers_version")


def read_generation_config(
    config: PreTrainedConfig,
    fields: Mapping[str, Any],
    overrides: Mapping[str, Any] | None,
    folders: Sequence[Path] = (),
) -> dict[str, Any]:
    """The settings in `fields`, the whole of a `config.json`, and then in the checkpoint's and the adapter's `folders`.

    A later file wins, but a null erases nothing, and every file's end tokens count.
    """
    settings = {name: getattr(config, name, None) for name in _TOKENS}  # The class's defaults, if no file has any.
    ends: list[Any] = []
    for document in _documents(config, fields, folders):
        settings |= {name: value for name, value in document.items() if value is not None}
        named = _listed(document.get(_END))
        ends = named + [token for token in ends if token not in named]
    if ends != _listed(settings[_END]) and ends:
        settings[_END] = ends
    settings |= {name: value for name, value in (overrides or {}).items() if name in _TOKENS}
    return {name: value for name, value in settings.items() if value is not None}


def without_stale_settings(
    config: PreTrainedConfig, fields: Mapping[str, Any], generation_config: Mapping[str, Any]
) -> dict[str, Any]:
    """`fields` as they are saved beside `generation_config`, to which they must add nothing when they are read."""
    moved = _setting_names(config) - set(_TOKENS)
    kept = {name: value for name, value in fields.items() if name not in moved}
    ends = _listed(generation_config.get(_END))
    if any(token not in ends for token in _listed(getattr(config, _END, None))):
        kept[_END] = ends[0] if ends else None
    return kept


def _documents(
    config: PreTrainedConfig, fields: Mapping[str, Any], folders: Sequence[Path]
) -> Iterator[Mapping[str, Any]]:
    yield from _settings_in(config, fields)
    for index, folder in enumerate(folders):
        if index and (folder / CONFIG).exists():
            yield from _settings_in(config, read_json(folder / CONFIG))
        if (folder / GENERATION_CONFIG).exists():
            yield read_json(folder / GENERATION_CONFIG)


def _settings_in(config: PreTrainedConfig, fields: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    names = _setting_names(config)
    for level in (fields.get("text_config") or {}, fields):
        yield {name: value for name, value in level.items() if name in names}


def _setting_names(config: PreTrainedConfig) -> set[str]:
    """A family may have a field of its own under such a name, as in a router's `top_k`."""
    names = (name for name in vars(GenerationConfig()) if not name.startswith(_OTHER_MEANINGS))
    return {*_TOKENS, *(name for name in names if not hasattr(type(config), name))}


def _listed(tokens: Any) -> list[Any]:
    return [] if tokens is None else list(tokens) if isinstance(tokens, list | tuple) else [tokens]
