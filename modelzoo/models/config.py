"""The settings that every decoder family has."""

from dataclasses import MISSING, dataclass, fields
from typing import Any, Self

from transformers import PreTrainedConfig

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """Fields have Llama's `config.json` names. A family subclasses it to add its own."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    hidden_act: str
    max_position_embeddings: int
    attention_dropout: float | None
    tie_word_embeddings: bool
    initializer_range: float
    qkv_bias: bool = False
    o_proj_bias: bool = False
    mlp_bias: bool = False
    #: For each layer, how many keys a query sees, or None for all of them. Empty if no layer has a window.
    sliding_windows: tuple[int | None, ...] = ()

    def __post_init__(self) -> None:
        for name in (*_SIZES, "num_key_value_heads", "head_dim", "max_position_embeddings"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}.")

    @property
    def context_length(self) -> int:
        """The longest sequence that the model is meant for."""
        return self.max_position_embeddings

    def window_of(self, layer_index: int) -> int | None:
        return self.sliding_windows[layer_index] if self.sliding_windows else None

    @classmethod
    def read(cls, source: PreTrainedConfig, **values: Any) -> Self:
        """Take `values`, and from the attributes of `source` every other field that has no default."""
        if not getattr(source, "is_causal", True):
            raise ValueError("is_causal=false is not supported: attention is always causal.")
        values.setdefault(
            "head_dim", getattr(source, "head_dim", None) or source.hidden_size // max(source.num_attention_heads, 1)
        )
        required = [field.name for field in fields(cls) if field.default is field.default_factory is MISSING]
        if absent := [name for name in required if name not in values and not hasattr(source, name)]:
            raise ValueError(f"The config has no {', '.join(absent)}.")
        return cls(**{name: getattr(source, name) for name in required if name not in values}, **values)


def windows_by_layer_type(source: PreTrainedConfig) -> tuple[int | None, ...]:
    """`sliding_windows` for a config with `layer_types`."""
    if unknown := set(source.layer_types) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"layer_types has '{min(unknown)}', which is not supported.")
    if "sliding_attention" in source.layer_types and not source.sliding_window:
        raise ValueError("layer_types has sliding layers, but sliding_window is unset or switched off.")
    return tuple(source.sliding_window if kind == "sliding_attention" else None for kind in source.layer_types)
