"""`compare`: a model beside transformers, layer by layer."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from modelzoo.comparison.activations import Pair, paired_activations
from modelzoo.comparison.reference import load_reference
from modelzoo.conformance.measures import worst_row_error
from modelzoo.models import CausalLM
from modelzoo.models.parts import is_within
from modelzoo.runtime import Engine
from modelzoo.runtime.prompts import Prompt, PromptEncoder
from modelzoo.runtime.survey import evaluating

#: The error that a layer may have, and how many times smaller one must have become to count as cancelled.
_LIMITS = {torch.bfloat16: (6e-2, 30), torch.float16: (1e-2, 100), torch.float32: (1e-4, 1000)}
#: Through the whole model, the layers' errors add up.
_END_TO_END_FACTOR = 10
_DEFAULT_TOKENS = 64
_NEW_TOKENS = 4


@dataclass(frozen=True)
class Difference:
    name: str
    #: The worst token's, relative to the length of transformers' values.
    error: float
    limit: float
    #: Whether the residual stream agrees again afterwards, as when a port applies a scale one module earlier.
    cancels: bool = False

    @property
    def matters(self) -> bool:
        return not (self.error <= self.limit or self.cancels)


@dataclass(frozen=True, repr=False)
class Comparison:
    """Print it for a table of the blocks, and of the modules inside the first one that differs."""

    #: In the order in which the model computes them.
    differences: list[Difference]
    blocks: list[str]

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
        if first is None:
            return "\n".join([*lines, "The model agrees with transformers."])
        return "\n".join([*lines, f"They first part at {first.name}: {first.error:.1e}, over {first.limit:.0e}."])


@torch.no_grad()
def compare(model: CausalLM, prompt: Prompt | None = None, *, reference: Any = None) -> Comparison:
    """Run `model` beside transformers, and find the first module whose output differs.

    Each block is given transformers' input, so an error does not spread to later ones. Use float32 if it fits.

    Args:
        prompt: text or token ids; by default, seeded random ids.
        reference: a transformers model. By default, one is loaded from the model's checkpoint, config and adapter.
    """
    if not isinstance(model, CausalLM):
        raise TypeError(f"compare takes a modelzoo CausalLM, not a {type(model).__name__}.")
    if model.sharding is not None:
        raise ValueError("compare needs the whole model in one process, with tensor_parallel=1.")
    engine = Engine(model, max_batch_tokens=16, progress=False)  # In chunks, which read the cache.
    context = model.config.context_length
    if prompt is None:
        size = (min(_DEFAULT_TOKENS, max(context - _NEW_TOKENS, 1)),)
        prompt = torch.randint(model.config.vocab_size, size, generator=torch.Generator().manual_seed(0)).tolist()
    ids = PromptEncoder(engine.tokenizer, model.config.vocab_size, context).prompts([prompt])[0].tolist()
    if len(ids) >= context:
        raise ValueError(f"The prompt has {len(ids)} tokens, and must be shorter than the context of {context}.")
    reference = load_reference(model) if reference is None else reference

    limit, dilution = _LIMITS.get(model.dtype, _LIMITS[torch.float32])
    with evaluating([*model.modules(), *reference.modules()]):
        differences = _judged(paired_activations(model, reference, ids), limit, dilution)
        whole = _error(_logits(model, ids), _logits(reference, ids))
        differences.append(Difference("the whole model", whole, limit * _END_TO_END_FACTOR))
        if not any(difference.matters for difference in differences):
            differences.append(Difference("the engine", _engine_error(engine, reference, ids), differences[-1].limit))
    return Comparison(differences, [f"model.layers.{index}" for index in range(len(model.model.layers))])


def _judged(pairs: list[Pair], limit: float, dilution: float) -> list[Difference]:
    differences, in_stream = [], math.inf
    for pair in reversed(pairs):
        error = _error(pair.ours, pair.theirs)
        in_stream = error if pair.is_stream else in_stream
        cancels = not error <= limit and in_stream <= limit and not in_stream * dilution > error
        differences.append(Difference(pair.name, error, limit, cancels))
    return differences[::-1]


def _error(ours: Tensor, theirs: Tensor) -> float:
    if ours.shape != theirs.shape:
        return math.inf
    return 0.0 if torch.equal(ours, theirs) else worst_row_error([ours], [theirs])


def _logits(model: Any, ids: list[int]) -> Tensor:
    return model(torch.tensor([ids], device=model.device), use_cache=False).logits[0].float().cpu()


def _engine_error(engine: Engine, reference: Any, ids: list[int]) -> float:
    """In the log-probabilities of a few generated tokens. A part may be right only where there is no cache."""
    (result,) = engine.generate(ids, max_new_tokens=_NEW_TOKENS, temperature=0, ignore_eos=True, stop=[])
    expected = _logits(reference, ids + result.token_ids)[len(ids) - 1 : -1].log_softmax(-1)
    chosen = expected.gather(-1, torch.tensor(result.token_ids)[:, None])[:, 0]
    return float((torch.tensor(result.logprobs) - chosen).abs().max())
