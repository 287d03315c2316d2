"""The probe: does the user's code give each token what the model's own forward gives it, when a step packs sequences?

One short sequence runs alone, and then between neighbours, as a prompt and a decode step. Wherever a tensor enters or
leaves the user's code, its rows are compared with those of the first run and then replaced by them. So rounding does
not add up, and the first difference names its module.
"""

import random
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_unflatten

from modelzoo.layers import RaggedBatch
from modelzoo.models.checksum import checksum
from modelzoo.platforms import batch_invariant, platform_for, strict
from modelzoo.platforms.launching.tracing import uncompiled
from modelzoo.platforms.overrides import only_modes
from modelzoo.runtime import protocol
from modelzoo.runtime.inspection.model_info import ModelInfo
from modelzoo.runtime.inspection.purity import by_name, impure_by_sight
from modelzoo.runtime.inspection.python_state import random_state
from modelzoo.runtime.rank_group import RankGroup

#: The tokens of the sequence and of its two neighbours. A difference counts only if it is there with both sets, since a
#: tie between experts or a chance match of shapes is not. Rows are found by their number, so those are unusual ones.
_LENGTHS = ((13, 5, 2), (11, 4, 3))
#: For a row, relative to its length.
_TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 3e-3}
_FULL_PRECISION_TOLERANCE = 2e-4
#: Where the code adds noise, a difference must be so many times that between two runs alone.
_NOISE_MARGIN = 3
#: Noise may be rare, as when it drops a token now and then.
_NOISE_RUNS = 16
#: Tensors beyond this, largest first, are taken for weights, which running does not change.
_SAVED_BYTES = 1 << 28
_TOPIC = "probing the model"


class Verdict(NamedTuple):
    #: Why the engine cannot run the model, if it cannot.
    refusal: str | None = None
    #: Whether it gives the same tokens the same values each time, and leaves no trace.
    is_pure: bool = True
    #: By name: why each of these modules must run as Python at every step.
    impure: Mapping[str, str] = MappingProxyType({})


class _Crossing(NamedTuple):
    """A tensor that goes into a module or comes out."""

    module: nn.Module
    call: int
    is_output: bool
    leaf: int


class _Difference(NamedTuple):
    crossing: _Crossing
    #: The module whose own code has just run.
    author: nn.Module
    error: float
    limit: float


def probe(model: nn.Module, info: ModelInfo, ranks: RankGroup) -> Verdict:
    """No hook and no mode sees it, and the state of the user's code and of the random generators is put back."""
    with only_modes(), _disable_current_modes(), batch_invariant(False), strict(False), uncompiled():
        return _Probe(model, info, ranks).verdict()


class _Probe:
    def __init__(self, model: nn.Module, info: ModelInfo, ranks: RankGroup) -> None:
        self._model, self._info, self._ranks = model, info, ranks
        self._state = info.python_state()
        self._generators = random_state(self._state, info.device)
        self._saved = _saved(self._state.tensors)
        self._ids = random.Random(0)
        self._stateful: dict[nn.Module, str] = {}

    def verdict(self) -> Verdict:
        try:
            suspects = self._suspects(*_LENGTHS[0], noise_runs=0)
            draws = not self._generators.are_current()
            is_pure = not suspects and not draws and self._state.are_current() and not self._edited()
            if self._ranks.any(_TOPIC, bool(suspects)):
                runs = _NOISE_RUNS if self._ranks.any(_TOPIC, draws) else 1
                suspects = [module for module in self._suspects(*_LENGTHS[1], noise_runs=runs) if module in suspects]
        except Exception:  # The call itself will show a real error, and this one may come of the silenced hooks.
            suspects, is_pure = [], False
        finally:
            self._rewind()
            self._generators.restore()
        impure = by_name(self._info, self._stateful) | impure_by_sight(self._info, self._state)
        refusal = self._refusal(suspects[0]) if suspects else None
        verdicts = self._ranks.every(_TOPIC, Verdict(refusal, is_pure, impure))
        worst = max(verdicts, key=lambda each: (each.refusal is not None, not each.is_pure))
        return worst._replace(impure={name: reason for each in verdicts for name, reason in each.impure.items()})

    def _edited(self) -> list[tuple[Tensor, Tensor]]:
        def are_equal(pairs: list[tuple[Tensor, Tensor]]) -> bool:
            return torch.equal(*(checksum((pair[side] for pair in pairs), self._info.device) for side in (0, 1)))

        pairs = [pair for pair in self._saved if pair[0].shape == pair[1].shape]
        return [] if are_equal(pairs) else [pair for pair in pairs if not are_equal([pair])]

    def _has_kept_values(self) -> bool:
        known = set(map(id, self._state.tensors))
        return bool(self._edited()) or not known.issuperset(map(id, self._info.python_state().tensors))

    def _rewind(self) -> None:
        """It also notes whose state that was: a module's, if putting it back changes what the module can reach."""
        edited = self._edited()
        is_changed = edited or not self._state.are_current()
        unblamed = [module for module in self._info.user_modules if is_changed and module not in self._stateful]
        states = {module: self._info.python_state([module]) for module in unblamed}
        self._state.restore()
        for tensor, values in edited:
            tensor.data.copy_(values)
        tensors = {id(tensor) for tensor, _ in edited}
        for module, state in states.items():
            if not state.are_current() or not tensors.isdisjoint(map(id, state.tensors)):
                self._stateful[module] = "changes its state as it runs"

    def _suspects(self, *lengths: int, noise_runs: int) -> list[nn.Module]:
        """The modules that compute something else among neighbours, in the order in which they run."""
        vocabulary, context = protocol.vocab_size_of(self._model), protocol.context_length_of(self._model)
        tokens, before, after = (self._ids.choices(range(vocabulary), k=min(size, context - 1)) for size in lengths)
        alone = self._run_alone(tokens, None)
        noise: dict[_Crossing, float] = {}
        for each in (each for _ in range(noise_runs) for each in self._run_alone(tokens, alone).differences()):
            noise[each.crossing] = max(each.error, noise.get(each.crossing, 0))
        self._rewind()
        self._generators.restore()
        batch, last = self._batch(), len(tokens) - 1
        prompts = _Pass(self._info, alone, len(before) + last + len(after), len(before), slice(0, last))
        prompts.run(self._model, *_step(batch, [(before, 0), (tokens[:last], 0), (after, 0)], len(tokens)))
        if not self._state.are_current() and not self._has_kept_values():
            self._rewind()  # A count of calls may set a schedule, and is nothing that tokens pass to each other.
        decode = _Pass(self._info, alone, 3, 1, slice(last, last + 1))
        newest = [(after[:1], len(before)), (tokens[last:], last), (before[:1], len(after))]
        decode.run(self._model, *_step(batch, newest, len(tokens)))
        return [
            each.author
            for each in (*prompts.differences(), *decode.differences())
            if each.error > max(each.limit, _NOISE_MARGIN * noise.get(each.crossing, 0))
        ]

    def _run_alone(self, tokens: list[int], expected: "_Pass | None") -> "_Pass":
        start = partial(_Pass, self._info, expected, len(tokens), 0, slice(0, len(tokens)))
        self._rewind()
        if expected is None:
            self._generators.restore()
        try:
            return start().run(self._model, torch.tensor([tokens], device=self._info.device))
        except Exception:  # A user's own module may run only with a batch.
            self._rewind()
            return start().run(self._model, *_step(self._batch(), [(tokens, 0)], len(tokens)))

    def _batch(self) -> RaggedBatch:
        size = max(platform_for(self._info.device).block_size, max(map(max, _LENGTHS)))
        return RaggedBatch(protocol.empty_cache_for(self._model, size, num_blocks=3), 3 * size, 3, size)

    def _refusal(self, module: nn.Module) -> str:
        name = self._info.names[module] or "The model"
        return (
            f"{name} ({type(module).__name__}) gives a token other values in the engine's step than in the model's own "
            "forward pass, so the engine cannot run it. A step packs several sequences into [tokens, hidden], and "
            "holds only their new tokens: let tokens meet only in modelzoo's Attention, read positions from "
            "batch.positions, and count dimensions from the last. model(input_ids) still runs it as written."
        )


class _Pass:
    """A forward pass of `rows` tokens. From `start` on, its rows are these `positions` of the `expected` pass."""

    def __init__(self, info: ModelInfo, expected: "_Pass | None", rows: int, start: int, positions: slice) -> None:
        self._info, self._expected = info, expected
        self._rows, self._start, self._positions = rows, start, positions
        self._unknown = set(info.unknown_modules)
        self._values: dict[_Crossing, Tensor] = {}
        self._errors: list[tuple[_Crossing, nn.Module, Tensor, float]] = []
        self._calls: Counter[nn.Module] = Counter()
        self._callers: list[nn.Module] = []
        self._thread = threading.get_ident()

    def run(self, model: nn.Module, ids: Tensor, batch: RaggedBatch | None = None) -> "_Pass":
        # PyTorch calls this attribute, meant for a compiled forward, in place of the method that runs the hooks.
        slot = "_compiled_call_impl"
        own = [(vars(module), vars(module).get(slot)) for module in self._info.modules]
        try:
            for module, (attributes, compiled) in zip(self._info.modules, own, strict=True):
                attributes[slot] = partial(self._call, module, compiled or module._call_impl)
            model(ids) if batch is None else model(ids, batch=batch)
        finally:
            for attributes, compiled in own:
                attributes.pop(slot, None) if compiled is None else attributes.update({slot: compiled})
        return self

    def differences(self) -> list[_Difference]:
        errors = torch.stack([each[2].to(self._info.device) for each in self._errors]).tolist() if self._errors else []
        return [_Difference(*each[:2], error, each[3]) for each, error in zip(self._errors, errors, strict=True)]

    def _call(self, module: nn.Module, usual: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return usual(*args, **kwargs)
        caller = self._callers[-1] if self._callers else None
        is_unknown, is_rope = module in self._unknown, hasattr(type(module), "cos_sin")
        is_watched = is_unknown or is_rope or caller in self._unknown
        self._calls[module] += 1
        crossing, given = _Crossing(module, self._calls[module], False, 0), args
        out = {"out": kwargs.pop("out")} if "out" in kwargs else {}
        if is_watched and caller is not None:
            # Angles come from `cos_sin`, which is no call of a module.
            authors = [caller if caller in self._unknown else None] * 2
            if is_rope:
                authors.append(next((each for each in (module, *self._callers[::-1]) if each in self._unknown), None))
            args, kwargs = self._cross(crossing, (args, kwargs), authors)
        versions = [
            None if new is old else getattr(new, "_version", None) for new, old in zip(args, given, strict=True)
        ]
        self._callers.append(module)
        try:
            output = module.forward(*args, **kwargs, **out)
            if caller is None and is_unknown:
                output = protocol.logits_of(output)
        finally:
            self._callers.pop()
        for original, copy, version in zip(given, args, versions, strict=True):
            if version is not None and copy._version != version:  # It worked in place.
                original.copy_(copy)
        if not is_watched:
            return output
        return self._cross(crossing._replace(is_output=True), output, [module if is_unknown else None])

    def _cross(self, crossing: _Crossing, values: Any, authors: list[nn.Module | None]) -> Any:
        """`authors` says whose code made each leaf, and the last for the rest. None is the library's."""
        leaves, structure = tree_flatten(values)
        for index, leaf in enumerate(leaves):
            if type(leaf) is not Tensor or leaf.layout != torch.strided or leaf.is_complex():
                continue
            key = crossing._replace(leaf=index)
            if self._expected is None:
                self._values[key] = leaf.clone()
            elif key in self._expected._values:
                author = authors[min(index, len(authors) - 1)]
                leaves[index] = self._replaced(key, leaf, self._expected._values[key], self._expected._rows, author)
        return tree_unflatten(leaves, structure)

    def _replaced(self, key: _Crossing, ours: Tensor, theirs: Tensor, length: int, author: nn.Module | None) -> Tensor:
        replaced = ours.clone()
        target, source = replaced.squeeze(), theirs.squeeze()
        axes = (
            axis
            for axis, size in enumerate(target.shape)
            if size == self._rows and (*target.shape[:axis], length, *target.shape[axis + 1 :]) == source.shape
        )
        if (axis := next(axes, None)) is None:
            return ours
        source = source.movedim(axis, 0)[self._positions]
        target = target.movedim(axis, 0)[self._start : self._start + len(source)]
        if author is not None:
            self._errors.append((key, author, row_errors(target, source).max(), self._tolerance(ours)))
        target.copy_(source)
        return replaced

    def _tolerance(self, values: Tensor) -> float:
        kind = values.device.type
        dtypes = [values.dtype, self._info.dtype, torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)]
        return max(_TOLERANCE.get(dtype, _FULL_PRECISION_TOLERANCE) for dtype in dtypes)  # type: ignore[arg-type]


def _step(batch: RaggedBatch, sequences: list[tuple[list[int], int]], prompt_length: int) -> tuple[Tensor, RaggedBatch]:
    """Each sequence is its new tokens and how many are cached."""
    batch.clear(all_logits=True)
    for block, (tokens, cached) in enumerate(sequences):
        blocks = [[block]] * len(batch.cache.windows)
        batch.insert_sequence(tokens, blocks, cached_length=cached, prompt_length=prompt_length)
    batch.finalize()
    batch.cache.start_pass()
    return batch.token_ids, batch


def row_errors(ours: Tensor, theirs: Tensor) -> Tensor:
    """Relative to each row's length. Masked logits, which are infinite, count as zeros."""
    ours, theirs = (each.reshape(len(each), -1).float().nan_to_num(0, 0, 0) for each in (ours, theirs))
    lengths = torch.maximum(ours.norm(dim=1), theirs.norm(dim=1))
    return (ours - theirs).norm(dim=1) / lengths.clamp(min=1e-30)


def _saved(tensors: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Each tensor that the code may change in place, with a copy."""
    plain = (each for each in tensors if type(each) in (Tensor, nn.Parameter) and each.layout == torch.strided)
    saved, room = [], _SAVED_BYTES
    for tensor in sorted(plain, key=lambda each: (each.requires_grad, each.nbytes)):
        if not tensor.is_meta and (room := room - tensor.nbytes) >= 0:
            saved.append((tensor, tensor.detach().clone()))
    return saved
