"""`from_pretrained` and `from_config`."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from modelzoo.checkpoint import CheckpointError
from modelzoo.checkpoint.config import ConfigLike, parse_config, read_fields
from modelzoo.checkpoint.layout import distinct_tensors
from modelzoo.checkpoint.reading import StoredWeights, listing
from modelzoo.checkpoint.source import GENERATION_CONFIG, Source, read_json
from modelzoo.models.causal_lm import CausalLM
from modelzoo.models.config import DecoderConfig
from modelzoo.models.matching import match_weights, untied_if_stored_apart
from modelzoo.models.parts import Parts, apply_parts
from modelzoo.models.registry import family_for
from modelzoo.models.saving import Origin
from modelzoo.platforms import resolve_device

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def from_pretrained(
    source: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    parts: Parts | None = None,
    overrides: Mapping[str, Any] | None = None,
    revision: str | None = None,
) -> CausalLM:
    """Load a Hugging Face checkpoint from a folder or the Hub, in eval mode.

    Args:
        device: the best one present by default. With "meta", no weights are read.
        dtype: the checkpoint's by default.
        parts: classes or factories that replace built-in modules, by slot or by name pattern.
        overrides: changes to the fields of `config.json`.
    """
    device, dtype = resolve_device(device), _read_dtype(dtype)
    checkpoint = Source(source, revision)
    fields, saved_parts = read_fields(checkpoint.folder)
    family = family_for(fields)
    source_config = parse_config(family.source_config_class, fields, overrides)
    config = family.config_class.read(source_config)
    stored = None if device.type == "meta" else StoredWeights(checkpoint.weight_files())
    dtype = dtype or _read_dtype(source_config.dtype) or (stored and stored.dtype) or torch.get_default_dtype()
    # An override that ties the two is honoured, and drops the stored head.
    if stored and "tie_word_embeddings" not in (overrides or {}):
        config = untied_if_stored_apart(config, stored)

    model = _assemble(family, config, source_config, device, dtype, parts, saved_parts, checkpoint.folder)
    if (checkpoint.folder / GENERATION_CONFIG).exists():
        model.generation_config |= read_json(checkpoint.folder / GENERATION_CONFIG)
    if overrides and "eos_token_id" in overrides:
        model.generation_config["eos_token_id"] = overrides["eos_token_id"]
    if stored:
        published = family.config_class.read(parse_config(family.source_config_class, fields)) if overrides else config
        stock = _stock(family, config, dtype)
        layout = match_weights(stored, model, stock, _stock(family, published, dtype) if overrides else stock)
        _allocate(model, device)
        stored.load(layout, distinct_tensors(model)[0])
    return model.eval()


def from_config(
    config: ConfigLike,
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    parts: Parts | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> CausalLM:
    """Build a model with random weights, in eval mode. The other arguments are `from_pretrained`'s.

    Args:
        config: a `config.json`, its folder, a dict of its fields, or a transformers config.
    """
    device = resolve_device(device)
    fields, saved_parts = read_fields(config)
    family = family_for(fields)
    source_config = parse_config(family.source_config_class, fields, overrides)
    dtype = _read_dtype(dtype) or _read_dtype(source_config.dtype) or torch.get_default_dtype()
    model = _assemble(family, family.config_class.read(source_config), source_config, device, dtype, parts, saved_parts)
    if device.type != "meta":
        _initialize(model, _stock(family, model.config, dtype), _allocate(model, device))
    return model.eval()


def _read_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype is None or dtype == "auto":
        return None
    names = {str(known).removeprefix("torch."): known for known in _DTYPES}
    found = names.get(str(dtype).removeprefix("torch."))
    if found is None:
        raise ValueError(f"Unsupported dtype '{dtype}'. Choose from: {', '.join(names)}.")
    return found


@contextmanager
def _tensor_defaults(device: torch.device | str, dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            yield
    finally:
        torch.set_default_dtype(previous)


def _stock(family: type[CausalLM], config: DecoderConfig, dtype: torch.dtype) -> CausalLM:
    """The family's own modules, with no storage."""
    with _tensor_defaults("meta", dtype):
        return family(config)  # type: ignore[call-arg]


def _assemble(
    family: type[CausalLM],
    config: DecoderConfig,
    source_config: PreTrainedConfig,
    device: torch.device,
    dtype: torch.dtype,
    parts: Parts | None,
    saved_parts: Mapping[str, str],
    folder: Path | None = None,
) -> CausalLM:
    """The model with its parts. Only they have storage yet, since what they add keeps its constructor's values."""
    model = _stock(family, config, dtype)
    with _tensor_defaults(device, dtype):
        replaced = apply_parts(model, parts or {})
    model.tie_weights()
    if absent := [f"{name} was a {part}" for name, part in saved_parts.items() if name not in replaced]:
        raise CheckpointError(f"This model was saved with custom parts; pass them again as parts=. {listing(absent)}.")
    model.origin = Origin(source_config, replaced, folder)
    tokens = {name: getattr(source_config, name, None) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    model.generation_config = {name: token for name, token in tokens.items() if token is not None}
    return model


def _allocate(model: nn.Module, device: torch.device) -> list[nn.Module]:
    """Give each meta parameter uninitialised storage, keeping shared ones shared. Returns their modules."""
    for name, buffer in model.named_buffers():
        if buffer.is_meta:
            raise ValueError(f"The buffer {name} was built without storage. Create it on the CPU, or in a part.")
    allocated: dict[nn.Parameter, nn.Parameter] = {}
    owners = []
    for module in model.modules():
        empty = {name: parameter for name, parameter in module.named_parameters(recurse=False) if parameter.is_meta}
        for name, parameter in empty.items():
            if parameter not in allocated:
                storage = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
                allocated[parameter] = nn.Parameter(storage, parameter.requires_grad)
            setattr(module, name, allocated[parameter])
        if empty:
            owners.append(module)
    return owners


@torch.no_grad()
def _initialize(model: CausalLM, stock: CausalLM, uninitialized: list[nn.Module]) -> None:
    """Draw the family's matrices as transformers does, inside parts too. What a part adds stays as it is."""
    stock_names = dict(stock.named_modules())
    # In reverse, so that a tied embedding comes after the head and its padding row stays zero.
    for name, module in reversed(list(model.named_modules())):
        if name in stock_names and isinstance(module, nn.Linear | nn.Embedding):
            module.weight.normal_(std=model.config.initializer_range)
            if isinstance(module, nn.Linear) and module.bias is not None:
                module.bias.zero_()
            if isinstance(module, nn.Embedding) and module.padding_idx is not None:
                module.weight[module.padding_idx] = 0
        elif module in uninitialized:
            if not callable(reset := getattr(module, "reset_parameters", None)):
                raise TypeError(f"{type(module).__name__} needs a reset_parameters method to get random weights.")
            reset()
