"""`compare`: a model beside transformers, layer by layer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from modelzoo.comparison.activations import Pair, blocks_of, last_logits, measure
from modelzoo.comparison.lengths import default_lengths, thresholds_of
from modelzoo.comparison.memory import sparing_memory
from modelzoo.comparison.reference import load_reference
from modelzoo.models import CausalLM
from modelzoo.models.loading.parts import is_within
from modelzoo.runtime import Engine
from modelzoo.runtime.inspection.model_info import evaluating
from modelzoo.runtime.requests.prompts import Prompt, PromptEncoder

#: The error that a layer may have, and how many times smaller one must have become to count as cancelled.
_LIMITS = {torch.bfloat16: (6e-2, 30), torch.float16: (1e-2, 100), torch.float32: (1e-4, 1000)}
#: Through the whole model, the layers' errors add up.
_END_TO_END_FACTOR = 10
_NEW_TOKENS = 4


@dataclass(frozen=True)
class Difference:
    name: str
    #: The worst token's, relative to the length of transformers' values.
    error: float
    limit: float
    #: Whether what depends on it agrees again, as when a port applies a scale one module earlier.
    cancels: bool = False
    #: Why the engine would not run the model.
    refusal: str | None = None

    @property
    def matters(self) -> bool:
        return not (self.error <= self.limit or self.cancels)


@dataclass(frozen=True, repr=False)
class Comparison:
    """Print it for a table of the blocks, and of the modules inside the first one that differs."""

    #: In the order in which the model computes them.
    differences: list[Difference]
    blocks: list[str]
    #: The length of the prompt that they come from: the first on which the two part, or else the longest.
    tokens: int
    #: The windows and changes of RoPE that lie beyond it.
    unreached: tuple[str, ...]

    @property
    def first(self) -> Difference | None:
        """Where the two part, or None if they agree."""
        return next((difference for difference in self.differences if difference.matters), None)

    def __repr__(self) -> str:
        first = self.first
        closed = [block for block in self.blocks if first is None or not is_within(first.name, [block])]
        shown = [
            each
            for each in self.differences
            if each.name in self.blocks or each is first or not is_within(each.name.partition(",")[0], closed)
        ]
        width = max(len(each.name) for each in shown)
        lines = [f"{'Output of':{width}}    Error"]
        for each in shown:
            note = "differs" if each.matters else "differs, but that cancels out" if each.cancels else ""
            lines.append(f"{each.name:{width}}  {each.error:7.1e}  {note}".rstrip())
        return "\n".join([f"On a prompt of {self.tokens:,} tokens:", *lines, self._verdict()])

    def _verdict(self) -> str:
        if (first := self.first) is not None:
            if first.refusal is not None:
                return f"They first part at {first.name}: it refuses the model. {first.refusal}"
            return f"They first part at {first.name}: {first.error:.1e}, over {first.limit:.0e}."
        if self.unreached:
            return (
                f"The model agrees with transformers only as far as {self.tokens:,} tokens. "
                f"It takes a longer prompt to check {' and '.join(self.unreached)}."
            )
        return "The model agrees with transformers."


@torch.no_grad()
def compare(model: CausalLM, prompt: Prompt | None = None, *, reference: Any = None) -> Comparison:
    """Run `model` beside transformers, and find the first module whose output differs.

    Each block is given transformers' input, so an error does not spread to later ones. Use float32 if it fits.

    Args:
        prompt: text or token ids. By default, seeded random ids: a few, and then enough to pass every window and
            every change of RoPE that either model has.
        reference: a transformers model. By default, one is loaded from the model's checkpoint, config and adapter.
    """
    if not isinstance(model, CausalLM):
        raise TypeError(f"compare takes a modelzoo CausalLM, not a {type(model).__name__}.")
    if model.sharding is not None:
        raise ValueError("compare needs the whole model in one process, with tensor_parallel=1.")
    prompts = [] if prompt is None else [_encoded(model, prompt)]
    reference = load_reference(model) if reference is None else reference
    thresholds = thresholds_of(model, reference)
    if not prompts:
        lengths = default_lengths(thresholds, max(model.config.context_length - _NEW_TOKENS, 1))
        drawn = torch.randint(model.config.vocab_size, (lengths[-1],), generator=torch.Generator().manual_seed(0))
        prompts = [drawn[:length].tolist() for length in lengths]

    with evaluating([*model.modules(), *reference.modules()]):
        for ids in prompts:
            rope_changes = any(each.is_rope and each.tokens < len(ids) + _NEW_TOKENS for each in thresholds)
            differences = _differences(model, reference, ids, rope_changes)
            if any(difference.matters for difference in differences):
                break
    unreached = tuple(str(each) for each in thresholds if each.tokens >= len(ids))
    return Comparison(differences, blocks_of(model), len(ids), unreached)


def _encoded(model: CausalLM, prompt: Prompt) -> list[int]:
    tokenizer = model.origin.tokenizer() if isinstance(prompt, str) and model.origin is not None else None
    context = model.config.context_length
    ids = PromptEncoder(tokenizer, model.config.vocab_size, context).prompts([prompt])[0].tolist()
    if len(ids) >= context:
        raise ValueError(f"The prompt has {len(ids)} tokens, and must be shorter than the context of {context}.")
    return ids


def _differences(model: CausalLM, reference: Any, ids: list[int], rope_changes: bool) -> list[Difference]:
    limit, dilution = _LIMITS.get(model.dtype, _LIMITS[torch.float32])
    # An angle of RoPE is a position times a frequency, whose last bit may differ.
    limit = max(limit, len(ids) * torch.finfo(torch.float32).eps)
    last_logits(reference, ids[:1])  # Its dynamic RoPE keeps a long sequence's frequencies until it sees a short one.
    with sparing_memory(model, reference):
        pairs, whole = measure(model, reference, ids, limit)
    differences = [*_judged(pairs, limit, dilution), Difference("the whole model", whole, limit * _END_TO_END_FACTOR)]
    if not any(difference.matters for difference in differences):
        differences.append(_engine_difference(model, reference, ids, differences[-1].limit, rope_changes))
    return differences


def _judged(pairs: list[Pair], limit: float, dilution: float) -> list[Difference]:
    differences = []
    for index, pair in enumerate(pairs):
        outlets = () if pair.error <= limit else _outlets(pair, pairs[index:])
        cancels = any(each.error <= limit and not each.error * dilution > pair.error for each in outlets)
        differences.append(Difference(pair.name, pair.error, limit, cancels))
    return differences


def _outlets(pair: Pair, following: list[Pair]) -> Iterator[Pair]:
    """The values through any one of which all of its effect passes."""
    for each in following:
        if each.is_stream or pair.name in each.sources or is_within(pair.name.partition(",")[0], list(each.sources)):
            yield each
        if each.is_stream:
            return


def _engine_difference(model: CausalLM, reference: Any, ids: list[int], limit: float, rope_changes: bool) -> Difference:
    """In the log-probabilities of a few generated tokens. A part may be right only where there is no cache."""
    try:
        engine = Engine(model, max_batch_tokens=max(len(ids) // 4, 16), progress=False)  # Chunks read the cache.
        (result,) = engine.generate(ids, max_new_tokens=_NEW_TOKENS, temperature=0, ignore_eos=True, stop=[])
    except ValueError as error:
        return Difference("the engine", math.inf, limit, refusal=str(error))
    with sparing_memory(model, reference):
        if rope_changes:
            logits = _decoded_logits(reference, ids, result.token_ids[:-1])
        else:
            logits = last_logits(reference, ids + result.token_ids[:-1])[-len(result.token_ids) :]
    chosen = logits.log_softmax(-1).gather(-1, torch.tensor(result.token_ids)[:, None])[:, 0]
    return Difference("the engine", float((torch.tensor(result.logprobs) - chosen).abs().max()), limit)


def _decoded_logits(reference: Any, ids: list[int], new_ids: list[int]) -> Tensor:
    """Cached keys keep the frequencies that they were rotated with, which no single pass reproduces."""
    cache: dict[str, Any] = {}
    rows = []
    for step in (ids, *([token] for token in new_ids)):
        output = reference(torch.tensor([step], device=reference.device), use_cache=True, **cache)
        cache = {name: value for name, value in output.items() if name in ("cache", "past_key_values")}  # By release.
        rows.append(output.logits[0, -1].float().cpu())
    return torch.stack(rows)
