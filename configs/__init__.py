"""Hydra config groups, and the schemas that make a mistyped setting an error."""

from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING


@dataclass
class _ModelConfig:
    _convert_: str = "all"
    device: str | None = None
    dtype: str | None = None
    #: Dotted names of classes or factories, by slot or name pattern.
    parts: dict[str, str] = field(default_factory=dict)
    overrides: dict[str, Any] = field(default_factory=dict)
    #: Under `torchrun`, the command line takes 1 to mean every process that was started.
    tensor_parallel: int = 1
    expert_parallel: bool = False


@dataclass
class PretrainedModelConfig(_ModelConfig):
    _target_: str = "modelzoo.from_pretrained"
    source: str = MISSING
    revision: str | None = None
    adapter: str | None = None


@dataclass
class RandomModelConfig(_ModelConfig):
    _target_: str = "modelzoo.from_config"
    #: The fields of a `config.json`, or the path of one.
    config: Any = MISSING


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
    stop: Any = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    seed: int | None = None
    skip_special_tokens: bool = True


@dataclass
class EngineConfig:
    """The keywords of `Engine`. None leaves the choice to it."""

    block_size: int | None = None
    max_batch_tokens: int | None = None
    max_batch_sequences: int = 256
    kv_cache_tokens: int | None = None
    memory_share: float = 0.8
    #: Unset, only an interactive chat keeps it.
    keep_prefix_cache: bool | None = None
    batch_invariant: bool = False
    progress: bool = True


ConfigStore.instance().store(group="model", name="schema", node=PretrainedModelConfig)
ConfigStore.instance().store(group="model", name="random_schema", node=RandomModelConfig)
ConfigStore.instance().store(group="sampling", name="schema", node=SamplingConfig)
ConfigStore.instance().store(group="engine", name="schema", node=EngineConfig)
