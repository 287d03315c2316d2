"""Hydra config groups, and the schemas that make a mistyped setting an error."""

from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING


@dataclass
class ModelConfig:
    """The arguments of `modelzoo.from_pretrained`."""

    _target_: str = "modelzoo.from_pretrained"
    _convert_: str = "all"
    source: str = MISSING
    revision: str | None = None
    device: str | None = None
    dtype: str | None = None
    #: Dotted names of classes or factories, by slot or name pattern.
    parts: dict[str, str] = field(default_factory=dict)
    overrides: dict[str, Any] = field(default_factory=dict)


@dataclass
class SamplingConfig:
    """The keywords of `Engine.generate`. None means the checkpoint's default."""

    n: int = 1
    max_new_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    seed: int | None = None


@dataclass
class EngineConfig:
    """The keywords of `Engine`. None means its default."""

    block_size: int | None = None
    max_batch_tokens: int | None = None
    max_batch_sequences: int | None = None
    kv_cache_tokens: int | None = None
    memory_share: float | None = None
    progress: bool | None = None


ConfigStore.instance().store(group="model", name="schema", node=ModelConfig)
ConfigStore.instance().store(group="sampling", name="schema", node=SamplingConfig)
ConfigStore.instance().store(group="engine", name="schema", node=EngineConfig)
