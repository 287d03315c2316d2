"""The settings that every decoder family has."""

from dataclasses import dataclass, fields
from typing import Any, Self

from transformers import PreTrainedConfig

from modelzoo.layers.rope_schemes import RopeScheme, read_scheme


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """Fields have their `config.json` names. A family subclasses it to add its own."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    tie_word_embeddings: bool
    initializer_range: float
    pad_token_id: int | None
    rope_theta: float
    rope_scheme: RopeScheme

    def __post_init__(self) -> None:
        sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
        for name in (*sizes, "num_key_value_heads", "head_dim", "max_position_embeddings"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}.")
        if self.pad_token_id is not None and abs(self.pad_token_id) >= self.vocab_size:
            raise ValueError(f"pad_token_id {self.pad_token_id} is outside the vocabulary of {self.vocab_size}.")

    @property
    def context_length(self) -> int:
        """The longest sequence that the model is meant for, with any extension by its RoPE scheme."""
        return self.rope_scheme.context_length(self.max_position_embeddings)

    @classmethod
    def read(cls, source: PreTrainedConfig, **values: Any) -> Self:
        """Take each field from the attribute of `source` with the same name, unless `values` has it."""
        if not getattr(source, "is_causal", True):
            raise ValueError("is_causal=false is not supported: attention is always causal.")
        rope = {**source.rope_parameters, "max_position_embeddings": source.max_position_embeddings}
        values = {"rope_theta": rope["rope_theta"], "rope_scheme": read_scheme(rope), **values}
        return cls(
            **{field.name: getattr(source, field.name) for field in fields(cls) if field.name not in values}, **values
        )
