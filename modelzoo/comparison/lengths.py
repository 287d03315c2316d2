"""The lengths beyond which a model behaves differently, and prompts long enough to show that."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from modelzoo.layers import Attention, RotaryEmbedding
from modelzoo.models import CausalLM

_SHORT_PROMPT = 64
#: Attention's cost grows with the square of this.
_FURTHEST_DEFAULT = 8192
#: What transformers' configs call the number of keys that a query sees.
_WINDOW_FIELDS = ("sliding_window", "attention_chunk_size", "window_size")


class Threshold(NamedTuple):
    """The longest sequence that shows nothing of a window, or of RoPE's other frequencies."""

    tokens: int
    is_rope: bool

    def __str__(self) -> str:
        return f"{'the change of RoPE' if self.is_rope else 'the window'} at {self.tokens:,} tokens"


def thresholds_of(model: CausalLM, reference: Any) -> list[Threshold]:
    """Of both, since what a port lacks shows only in the reference."""
    windows = [module.sliding_window for module in model.modules() if isinstance(module, Attention)]
    schemes = [module.scheme for module in model.modules() if isinstance(module, RotaryEmbedding)]
    changes = [scheme.fixed_up_to for scheme in schemes if scheme.depends_on_length]
    if (config := getattr(reference, "config", None)) is not None:
        config = getattr(config, "text_config", None) or config
        windows += [getattr(config, name, None) for name in _WINDOW_FIELDS]
        changes += _rope_changes(config, getattr(config, "rope_parameters", None) or {})
    context = model.config.context_length
    found = {Threshold(size, False) for size in windows if isinstance(size, int) and 0 < size < context}
    return sorted(found | {Threshold(int(tokens), True) for tokens in changes if tokens})


def _rope_changes(config: Any, settings: Mapping[str, Any]) -> Iterator[int]:
    if settings.get("rope_type") == "dynamic":
        yield config.max_position_embeddings
    elif settings.get("rope_type") == "longrope":
        yield settings["original_max_position_embeddings"]
    for nested in settings.values():  # A block for each type of layer.
        if isinstance(nested, Mapping):
            yield from _rope_changes(config, nested)


def default_lengths(thresholds: list[Threshold], longest: int) -> list[int]:
    """In rising order. A change of RoPE applies to the whole sequence, so each side of it needs a prompt of its own."""
    near = [each for each in thresholds if each.tokens < longest and each.tokens <= _FURTHEST_DEFAULT]
    changes = [each.tokens for each in near if each.is_rope]
    wanted = [_SHORT_PROMPT, *map(_well_beyond, changes)]
    lengths = {min(length, end) for length, end in zip(wanted, [*changes, longest], strict=True)}
    windows = [min(_well_beyond(each.tokens), longest) for each in near if not each.is_rope]
    return sorted(lengths | {max([*lengths, *windows])})


def _well_beyond(tokens: int) -> int:
    """Far enough for the keys that a window hides to outweigh 16-bit rounding."""
    return tokens + max(tokens // 8, 16)
