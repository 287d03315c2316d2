"""Reading a LoRA adapter as peft saves it."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from modelzoo.checkpoint.layout import Naming, unwrapped
from modelzoo.checkpoint.reading import StoredWeights, listing
from modelzoo.checkpoint.source import ADAPTER_CONFIG, CheckpointError, Source, read_json
from modelzoo.checkpoint.spelling import respelled

#: Options that we apply, that only decide which tensors were saved, or that matter only in training. Any other that is
#: switched on is refused, since a later peft may give it any meaning.
_ACCEPTED = {
    "peft_type", "task_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "bias",
    "target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern", "auto_mapping",
    "ensure_weight_tying", "fan_in_fan_out", "init_lora_weights", "lora_dropout", "inference_mode", "modules_to_save",
    "base_model_name_or_path", "revision", "peft_version", "runtime_config", "megatron_core", "qalora_group_size",
    "eva_config", "velora_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config",
}  # fmt: skip
_CHOICES = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM"),
    # The others, such as PiSSA, also change the base model's weights, in a way that the adapter does not record.
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
_WRAPPERS = re.compile(r"^(module\.)?base_model\.model\.(module\.)?")
_Shape = tuple[int, int]


@dataclass(frozen=True)
class Update:
    """Adds `scale * left @ right`, which is `[outputs, inputs]`, to a weight. A stack has `[experts, ...]` factors."""

    left: Tensor
    right: Tensor
    scale: float
    #: DoRA's: the length that each output's weights then get.
    magnitudes: Tensor | None = None
    #: An embedding is stored as `[inputs, outputs]`.
    is_embedding: bool = False


class Adapter:
    def __init__(self, source: str | os.PathLike[str]) -> None:
        files = Source(source, config=ADAPTER_CONFIG)
        self.folder = files.folder
        self._options = read_json(self.folder / ADAPTER_CONFIG)
        _refuse_what_is_not_honoured(self._options)
        self._files = files.weight_files()

    def read(
        self, naming: Naming, known: Collection[str], down_shape: _Shape
    ) -> tuple[dict[str, Update], dict[str, Tensor]]:
        """The low-rank updates, and the tensors that it holds whole, by the weight's name.

        `known` has the names that the model's tensors go by. `down_shape` is that of one expert's down projection.
        """
        factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
        wholes = {}
        for key, tensor in StoredWeights(self._files).tensors():
            name = _WRAPPERS.sub("", unwrapped(key))
            if factor := _FACTOR.fullmatch(name):
                factors[factor[1]][factor[2]] = tensor
            else:
                wholes[name.replace(".base_layer", "")] = tensor
        factors = {name: found for name, found in factors.items() if _is_wanted(f"{name}.weight", naming, known)}
        if not factors:
            raise CheckpointError(f"The adapter in {self.folder} holds no LoRA tensors.")
        updates = dict(self._updates(factors, down_shape))
        keys = [*updates, *(key for key in wholes if _is_wanted(key, naming, known))]
        names = dict(zip(keys, respelled(keys, known, naming, is_whole=False), strict=True))
        return (
            {names[key]: update for key, update in updates.items()},
            {names[key]: tensor for key, tensor in wholes.items() if key in names},
        )

    def copies(self, name: str) -> bool:
        """Whether peft trained a copy of this weight's module, which is then tied to no other."""
        return name.rpartition(".")[0].endswith(tuple(self._options.get("modules_to_save") or ()))

    def _updates(self, factors: Mapping[str, dict[str, Tensor]], down_shape: _Shape) -> Iterator[tuple[str, Update]]:
        for wrapper, found in factors.items():
            module, is_embedding = wrapper.replace(".base_layer", ""), "embedding_A" in found
            right, left = (found.get(f"embedding_{name}" if is_embedding else name) for name in "AB")
            if left is None or right is None or (left.ndim, right.ndim) != (2, 2) or not 0 < len(right) == len(left.T):
                raise CheckpointError(f"The adapter's lora_A and lora_B for {module} are missing or do not match.")
            if module.endswith(".experts"):
                yield self._stack(module, left, right, down_shape)
                continue
            name, targets = f"{module}.weight", self._options.get("target_parameters") or ()
            is_parameter = any(f".{name}".endswith(f".{target}") for target in targets)
            magnitudes = found.get("magnitude_vector")
            if bool(self._options.get("use_dora")) != (magnitudes is not None):
                raise CheckpointError(f"The adapter's use_dora does not agree with its tensors for {module}.")
            scale = self._scale(name if is_parameter else module, len(right))
            yield name, Update(left, right, scale, magnitudes, is_embedding)

    def _stack(self, module: str, left: Tensor, right: Tensor, down_shape: _Shape) -> tuple[str, Update]:
        """peft names no stacked parameter, so its shape must tell. Before 0.19, it took inputs for outputs."""
        is_swapped = [*map(int, re.findall(r"\d+", self._options.get("peft_version") or ""))] < [0, 19]
        inputs, outputs = (len(left), right.shape[1]) if is_swapped else (right.shape[1], len(left))
        name = f"{module}.{'down_proj' if (outputs, inputs) == down_shape else 'gate_up_proj'}"
        rank = self._setting("rank_pattern", "r", name)
        if len(right) % rank:
            raise CheckpointError(f"The adapter's tensors for {name} do not have its rank of {rank}.")
        left, right = left.unflatten(1, (rank, -1)).permute(2, 0, 1), right.unflatten(0, (-1, rank))
        return name, Update(*((right.mT, left.mT) if is_swapped else (left, right)), self._scale(name, rank))

    def _scale(self, name: str, rank: int) -> float:
        alpha = self._setting("alpha_pattern", "lora_alpha", name)
        return alpha / (math.sqrt(rank) if self._options.get("use_rslora") else rank)

    def _setting(self, patterns: str, default: str, name: str) -> Any:
        found = (v for key, v in (self._options.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({key})", name))
        if not isinstance(value := next(found, self._options.get(default)), int | float):
            raise CheckpointError(f"The adapter's {default} must be a number, not {value!r}.")
        return value


def _is_wanted(name: str, naming: Naming, known: Collection[str]) -> bool:
    return name in known or not naming.ignores(name)


def _refuse_what_is_not_honoured(options: Mapping[str, Any]) -> None:
    refused = [name for name, choices in _CHOICES.items() if options.get(name) not in choices]
    refused = refused or [name for name, value in options.items() if value and name not in _ACCEPTED]
    if refused:
        raise CheckpointError(
            f"The adapter sets {listing([f'{name}={options.get(name)!r:.40}' for name in refused])}, which cannot be "
            "merged at load. If peft can merge it, load the checkpoint that its merge_and_unload() saves."
        )
