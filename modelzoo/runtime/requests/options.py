"""A call's sampling options, checked and merged with the checkpoint's defaults."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple, TypedDict

logger = logging.getLogger(__name__)

DEFAULT_MAX_NEW_TOKENS = 256

#: Fields of `generation_config.json` that change transformers' output and that we do not apply, with their off value.
_UNAPPLIED = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
}


class Options(TypedDict, total=False):
    """The keywords of `generate`, `chat` and `stream`. None means the checkpoint's default."""

    #: One value, or one per prompt.
    max_new_tokens: int | Sequence[int] | None
    #: 0 is greedy.
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    stop: str | Sequence[str] | None
    #: In addition to the checkpoint's end-of-sequence tokens.
    stop_token_ids: int | Sequence[int] | None
    ignore_eos: bool
    #: Whether the text leaves special tokens out.
    skip_special_tokens: bool | None
    #: One value, or one per prompt.
    seed: int | Sequence[int | None] | None


class SamplingParams(NamedTuple):
    """How a token is chosen from a row of logits."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float


@dataclass(frozen=True)
class CallOptions:
    max_new_tokens: list[int]
    seeds: list[int | None]
    params: SamplingParams
    stop: tuple[str, ...]
    stop_token_ids: frozenset[int]
    skip_special_tokens: bool


def resolve(options: Options, defaults: Mapping[str, Any], num_prompts: int) -> CallOptions:
    if "attention_mask" in options:
        raise TypeError("attention_mask is no option. Pass the tokenizer's whole output as the prompts.")
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"Unknown option '{min(unknown)}'. The options are: {', '.join(Options.__annotations__)}.")
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    values = {name: value for name, value in defaults.items() if value is not None} | given
    # Asking for a filter means asking to sample, even where the checkpoint's default is greedy.
    samples = defaults.get("do_sample") or given.keys() & {"temperature", "top_k", "top_p", "min_p"}

    stop = tuple(listed(values.get("stop", values.get("stop_strings", ()))))
    if not all(isinstance(text, str) and text for text in stop):
        raise ValueError(f"stop must be a non-empty string or a list of them, not {options.get('stop')!r}.")
    eos = [] if flag("ignore_eos", given.get("ignore_eos", False)) else listed(values.get("eos_token_id", ()))
    ends = [integer("stop_token_ids", token, 0) for token in listed(given.get("stop_token_ids", ()))]
    limits = _per_prompt("max_new_tokens", values.get("max_new_tokens", DEFAULT_MAX_NEW_TOKENS), num_prompts)
    seeds = _per_prompt("seed", given.get("seed"), num_prompts)
    return CallOptions(
        max_new_tokens=[integer("max_new_tokens", limit, 0) for limit in limits],
        seeds=[None if seed is None else integer("seed", seed, 0) for seed in seeds],
        params=SamplingParams(
            temperature=number("temperature", values.get("temperature", 1.0), 0) if samples else 0.0,
            top_k=integer("top_k", values.get("top_k", 0), 0),
            top_p=number("top_p", values.get("top_p", 1.0), 0, 1),
            min_p=number("min_p", values.get("min_p", 0.0), 0, 1),
            repetition_penalty=number("repetition_penalty", values.get("repetition_penalty", 1.0), 1e-6),
        ),
        stop=stop,
        stop_token_ids=frozenset(eos + ends),
        skip_special_tokens=flag("skip_special_tokens", given.get("skip_special_tokens", True)),
    )


def report_unapplied(defaults: Mapping[str, Any]) -> None:
    if names := [name for name, off in _UNAPPLIED.items() if defaults.get(name) not in (None, off)]:
        logger.warning("generation_config.json sets %s, which the engine does not apply.", ", ".join(names))


def integer(name: str, value: Any, minimum: int, maximum: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    if int(value) > maximum:
        raise ValueError(f"{name} is {value:,}, and the limit is {maximum:,}.")
    return int(value)


def number(name: str, value: Any, minimum: float, maximum: float = math.inf) -> float:
    if not isinstance(value, Real) or not math.isfinite(value) or not minimum <= float(value) <= maximum:
        bounds = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise ValueError(f"{name} must be a number {bounds}, not {value!r}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):  # Any text would count as true.
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _is_list(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str)


def listed(value: Any) -> list[Any]:
    return list(value) if _is_list(value) else [value]


def _per_prompt(name: str, value: Any, num_prompts: int) -> list[Any]:
    if not _is_list(value):
        return [value] * num_prompts
    if len(value) != num_prompts:
        raise ValueError(f"{name} has {len(value)} values for {num_prompts} prompts.")
    return list(value)
