"""The schemes that stretch rotary frequencies to longer contexts. Fields have their `config.json` names."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any, ClassVar

import torch
from torch import Tensor


def base_frequencies(base: float | Tensor, rotary_dim: int, device: torch.device | str = "cpu") -> Tensor:
    """Radians per position for each pair of features, in fp32."""
    return 1.0 / base ** (torch.arange(0, rotary_dim, 2, dtype=torch.float32, device=device) / rotary_dim)


@dataclass(frozen=True)
class RopeScheme:
    """The default scheme, which leaves the frequencies as they are."""

    depends_on_length: ClassVar[bool] = False

    def frequencies(self, base: float, rotary_dim: int) -> Tensor:
        return base_frequencies(base, rotary_dim)

    def at_length(self, frequencies: Tensor, lengths: Tensor, base: float) -> Tensor:
        """What `frequencies` becomes, `[..., pairs]`, in sequences of `lengths` `[..., 1]`."""
        return frequencies

    @property
    def fixed_up_to(self) -> float:
        """All sequences up to this length have the same frequencies."""
        return 0 if self.depends_on_length else math.inf

    @property
    def amplitude(self) -> float:
        """The factor on cos and sin."""
        return 1.0

    def context_length(self, max_position_embeddings: int) -> int:
        return max_position_embeddings


@dataclass(frozen=True)
class LinearScheme(RopeScheme):
    factor: float

    def frequencies(self, base: float, rotary_dim: int) -> Tensor:
        return base_frequencies(base, rotary_dim) / self.factor

    def context_length(self, max_position_embeddings: int) -> int:
        return int(max_position_embeddings * max(self.factor, 1))


@dataclass(frozen=True)
class DynamicScheme(RopeScheme):
    """Past `max_position_embeddings`, the base grows with the sequence."""

    depends_on_length = True
    factor: float
    max_position_embeddings: int

    def at_length(self, frequencies: Tensor, lengths: Tensor, base: float) -> Tensor:
        rotary_dim = 2 * frequencies.shape[-1]
        growth = self.factor * lengths.float() / self.max_position_embeddings - (self.factor - 1)
        stretched = base_frequencies(base * growth ** (rotary_dim / (rotary_dim - 2)), rotary_dim, lengths.device)
        return torch.where(lengths > self.max_position_embeddings, stretched, frequencies)

    @property
    def fixed_up_to(self) -> float:
        return self.max_position_embeddings

    def context_length(self, max_position_embeddings: int) -> int:
        return int(max_position_embeddings * max(self.factor, 1))


@dataclass(frozen=True)
class Llama3Scheme(RopeScheme):
    """Pairs that turn often within the original context stay, slow ones are divided by `factor`, the rest blend."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int

    def frequencies(self, base: float, rotary_dim: int) -> Tensor:
        plain = base_frequencies(base, rotary_dim)
        turns = plain * (self.original_max_position_embeddings / math.tau)
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return torch.lerp(plain / self.factor, plain, kept)


@dataclass(frozen=True, kw_only=True)
class _ExtendedScheme(RopeScheme):
    """A scheme whose factor defaults to the ratio of the new context length to the original one."""

    original_max_position_embeddings: int
    max_position_embeddings: int | None = None
    factor: float | None = None
    attention_factor: float | None = None

    @property
    def extension(self) -> float:
        if self.factor is not None:
            return self.factor
        if self.max_position_embeddings is None:
            raise ValueError("This RoPE scheme needs 'factor' or 'max_position_embeddings'.")
        return self.max_position_embeddings / self.original_max_position_embeddings

    def context_length(self, max_position_embeddings: int) -> int:
        return max(max_position_embeddings, int(self.original_max_position_embeddings * self.extension))


@dataclass(frozen=True, kw_only=True)
class YarnScheme(_ExtendedScheme):
    """Blends by pair index, between the pairs that turn `beta_fast` and `beta_slow` times in the original context."""

    beta_fast: float = 32
    beta_slow: float = 1
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True

    def frequencies(self, base: float, rotary_dim: int) -> Tensor:
        first, last = (
            rotary_dim / 2 * math.log(self.original_max_position_embeddings / (math.tau * turns), base)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, rotary_dim - 1)
        pairs = torch.arange(rotary_dim // 2, dtype=torch.float32, device="cpu")
        slowed = ((pairs - first) / (last - first or 1e-3)).clamp(0, 1)
        plain = base_frequencies(base, rotary_dim)
        return torch.lerp(plain, plain / self.extension, slowed)

    @property
    def amplitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        gain = 0.1 * math.log(max(self.extension, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + gain * self.mscale) / (1 + gain * self.mscale_all_dim)
        return 1 + gain


@dataclass(frozen=True, kw_only=True)
class LongRopeScheme(_ExtendedScheme):
    """One divisor per pair for sequences within the original context, and another for longer ones."""

    depends_on_length = True
    short_factor: tuple[float, ...]
    long_factor: tuple[float, ...]

    def frequencies(self, base: float, rotary_dim: int) -> Tensor:
        if not len(self.short_factor) == len(self.long_factor) == rotary_dim // 2:
            raise ValueError(f"longrope needs {rotary_dim // 2} values in both short_factor and long_factor.")
        divisors = torch.tensor([self.short_factor, self.long_factor], dtype=torch.float32, device="cpu")
        return base_frequencies(base, rotary_dim) / divisors

    def at_length(self, frequencies: Tensor, lengths: Tensor, base: float) -> Tensor:
        return torch.where(lengths > self.original_max_position_embeddings, frequencies[1], frequencies[0])

    @property
    def fixed_up_to(self) -> float:
        return self.original_max_position_embeddings

    @property
    def amplitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        return math.sqrt(1 + math.log(max(self.extension, 1), self.original_max_position_embeddings))


SCHEMES: dict[str, type[RopeScheme]] = {
    "default": RopeScheme,
    "linear": LinearScheme,
    "dynamic": DynamicScheme,
    "yarn": YarnScheme,
    "llama3": Llama3Scheme,
    "longrope": LongRopeScheme,
}


def read_scheme(settings: Mapping[str, Any]) -> RopeScheme:
    """The scheme that a `rope_scaling` or `rope_parameters` block describes."""
    name = settings.get("rope_type") or settings.get("type") or "default"
    if name == "default" and settings.get("factor") not in (None, 1):
        raise ValueError(
            f"The RoPE settings have a factor but no 'rope_type' that uses it. Choose from: {', '.join(SCHEMES)}."
        )
    scheme = SCHEMES.get(name)
    if scheme is None:
        raise ValueError(f"Unknown RoPE scheme '{name}'. Supported: {', '.join(SCHEMES)}.")
    values = {}
    for field in fields(scheme):
        value = settings.get(field.name)
        if value is not None:
            values[field.name] = tuple(value) if isinstance(value, list) else value
        elif field.default is MISSING:
            raise ValueError(f"The RoPE scheme '{name}' needs '{field.name}'.")
    return scheme(**values)
