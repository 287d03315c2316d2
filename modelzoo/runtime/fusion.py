"""Which modules a fused plan may stand in for: those whose every part is known to do exactly what the plan does."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from modelzoo import layers, models
from modelzoo.layers import RaggedBatch, Rotation, stock
from modelzoo.layers.experts import Experts
from modelzoo.layers.kv_cache import CacheWrite
from modelzoo.layers.logits import Logprobs
from modelzoo.layers.moe import TopKRouter
from modelzoo.platforms import Platform
from modelzoo.platforms.fused import FusedKernels
from modelzoo.platforms.selection import switches
from modelzoo.runtime import inspection
from modelzoo.runtime.plans import Relay, run_block, run_head, summing_group

_BLOCKS = (
    models.LlamaBlock, models.MoeBlock, models.GemmaBlock, models.Gemma2Block, models.Gemma3Block, models.GPT2Block,
)  # fmt: skip
_RMS_NORMS = (layers.RMSNorm, layers.GemmaRMSNorm, layers.Gemma3RMSNorm)
_LINEARS = (layers.Linear, nn.Linear)
_COLUMNS = (*_LINEARS, layers.ColumnParallelLinear)
#: The exact classes that a plan knows, under each name by which a block may hold a module.
_KNOWN: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(
        ("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"),
        (*_RMS_NORMS, layers.LayerNorm),
    ),
    **dict.fromkeys(("q_norm", "k_norm"), _RMS_NORMS),
    **dict.fromkeys(("qkv_proj", "gate_up_proj", "up_proj"), _COLUMNS),
    **dict.fromkeys(("o_proj", "down_proj"), (*_LINEARS, layers.RowParallelLinear)),
    **dict.fromkeys(("gate", "shared_expert_gate"), _LINEARS),
    "self_attn": (models.SelfAttention,),
    "attn": (layers.Attention,),
    "cache_write": (CacheWrite,),
    "mlp": (layers.GatedMLP, layers.MLP, layers.MoE),
    "shared_expert": (layers.GatedMLP, layers.MLP),
    "act_fn": (layers.SiluAndMul, layers.GeluAndMul),
    "router": (TopKRouter,),
    "experts": (Experts, layers.ParallelExperts),
    "logprobs": (Logprobs,),
}
_WEIGHT_NAMES = ("weight", "bias", "gate_up_proj", "down_proj")

#: A module that a plan skips: its name, itself, and the classes that it may have.
_Skipped = tuple[str, nn.Module, tuple[type, ...]]


class Plan:
    """Called in place of `module`. It runs fused where that is sure to give the same result, and else calls it."""

    def __init__(self, name: str, module: nn.Module, platform: Platform) -> None:
        self.name = self.label = name
        self.module = module
        self._platform = platform
        self._kernels: Any = platform.fused_kernels()
        self._snapshot: inspection.Snapshot | None = None
        self._obstacle: str | None = None
        self._matrix: Tensor | None = None

    def obstacle(self) -> str | None:
        """Why the module must run itself. Code around it may change it at any step, but looking again is rare."""
        if self._snapshot is None or not self._snapshot.is_current():
            skipped = list(self._skipped())
            self._obstacle = self._first_obstacle(skipped)
            self._snapshot = inspection.Snapshot((m for _, m, _ in skipped if m is not None), Rotation)
        return self._obstacle

    def _skipped(self) -> Iterator[_Skipped]:
        raise NotImplementedError

    def _tree(self, classes: tuple[type, ...]) -> Iterator[_Skipped]:
        for name, module in self.module.named_modules(prefix=self.name, remove_duplicate=False):
            yield name, module, classes if module is self.module else _KNOWN.get(name.rpartition(".")[2], ())

    def _takes(self, hidden: Tensor, batch: RaggedBatch) -> bool:
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or obstacle_to_fusion(hidden.device):
            return False
        if self.obstacle() is not None or self._matrix is None or type(hidden) is not Tensor:
            return False
        placed = (self._matrix.dtype, self._matrix.device)
        is_placed = (hidden.dtype, hidden.device) == placed == (batch.cache.dtype, batch.cache.device)
        return is_placed and hidden.shape[:-1] == batch.token_ids.shape

    def _first_obstacle(self, skipped: list[_Skipped]) -> str | None:
        patched = stock.PatchedClasses()
        if Rotation in patched:
            return "the class Rotation is patched"
        for name, module, classes in skipped:
            if type(module) not in classes:
                cls = type(module)
                is_namesake = cls.__name__ in (known.__name__ for known in classes)  # Such as peft's Linear.
                return f"{name} is of class {f'{cls.__module__}.' if is_namesake else ''}{cls.__name__}"
            if reason := stock.interception(module, patched) or _unusual_setting(module, self._kernels):
                return f"{name} {reason}"
            if isinstance(module, tuple(self._platform.layer_kernels)):
                return f"{name} has a kernel of its own on {self._platform.name}"
        # By attribute, since a weight may have been turned into a buffer or a bare tensor.
        held = ((f"{name}.{key}", getattr(m, key, None)) for name, m, _ in skipped for key in _WEIGHT_NAMES)
        parameters = [(name, value) for name, value in held if isinstance(value, Tensor)]
        self._matrix = matrix = next((p for _, p in parameters if p.ndim > 1), None)
        for name, parameter in parameters:
            if type(parameter) not in (nn.Parameter, Tensor) or not parameter.is_contiguous():
                return f"{name} is not a plain, dense tensor"
            if parameter.dtype not in self._kernels.DTYPES:
                return f"{name} is {parameter.dtype}"
            if matrix is not None and parameter.device != matrix.device:
                return f"{name} is on another device"
            if matrix is not None and parameter.ndim > 1 and parameter.dtype != matrix.dtype:
                return f"{name} has another dtype than its neighbours"
        return None


class BlockPlan(Plan):
    def __init__(self, name: str, block: nn.Module, ropes: dict[str, nn.Module], platform: Platform) -> None:
        super().__init__(name, block, platform)
        self._ropes = ropes
        #: Whether nothing else holds the block's input, and whether its output is read only for the logits.
        self.owns_input = self.feeds_head_alone = False
        self.relay = Relay()

    def __call__(self, hidden: Tensor, rotation: Rotation | None, batch: RaggedBatch) -> Tensor:
        if self._takes(hidden, batch) and (rotation is None or self._takes_rotation(rotation, len(hidden))):
            liberties = (self.owns_input, self.feeds_head_alone, self.relay)
            return run_block(self._kernels, self.module, hidden, rotation, batch, *liberties)
        return self.module(hidden, rotation, batch)

    def _skipped(self) -> Iterator[_Skipped]:
        yield from self._tree(_BLOCKS)
        for name, rope in self._ropes.items():
            yield name, rope, (layers.RotaryEmbedding,)

    def _takes_rotation(self, rotation: Rotation, rows: int) -> bool:
        if type(rotation) is not Rotation or rotation.rope not in self._ropes.values():
            return False
        block: Any = self.module
        shape = (rows, rotation.rope.rotary_dim // 2)
        return rotation.rope.rotary_dim <= rotation.rope.head_dim == block.self_attn.head_dim and all(
            table.shape == shape and table.is_contiguous() and table.dtype in self._kernels.DTYPES
            for table in (rotation.cos, rotation.sin)
        )


class HeadPlan(Plan):
    def __init__(self, prefix: str, owner: models.CausalLM, platform: Platform) -> None:
        super().__init__(f"{prefix}logits_processor", owner.logits_processor, platform)
        self.label, self._head = f"{prefix}lm_head", owner.lm_head

    def __call__(self, hidden: Tensor, head: nn.Module, batch: RaggedBatch) -> Tensor:
        processor: Any = self.module
        if head is self._head and self._takes(hidden, batch):
            return run_head(self._kernels, processor, hidden if batch.all_logits else batch.last_tokens(hidden), head)
        return processor(hidden, head, batch)

    def _skipped(self) -> Iterator[_Skipped]:
        yield from self._tree((layers.LogitsProcessor,))
        yield self.label, self._head, _COLUMNS


def obstacle_to_fusion(device: torch.device) -> str | None:
    """Why nothing on `device` is fused at present, whatever the model."""
    if switches.batch_invariant:
        return "batch invariance is on"
    return "the reference path is forced" if switches.native else inspection.global_interception(device)


def plans_for(model: nn.Module, platform: Platform, *, unwatched: bool = False) -> dict[nn.Module, Any]:
    """A plan for each block of the shared decoder and for the head, wherever in `model` they are, if `platform` fuses.

    `unwatched` promises that the model has no hook and no user code, and that its caller reads only the logits.
    """
    plans: dict[nn.Module, Any] = {}
    if platform.fused_kernels() is None:
        return plans
    for name, module in model.named_modules():
        prefix = f"{name}." if name else ""
        if isinstance(module, models.CausalLM):
            plans[module.logits_processor] = HeadPlan(prefix, module, platform)
        elif isinstance(module, models.Decoder):
            ropes = {prefix + key: child for key, child in module.named_children() if key.startswith("rotary_emb")}
            for index, block in enumerate(module.layers):
                plans[block] = BlockPlan(f"{prefix}layers.{index}", block, ropes, platform)
    if unwatched and isinstance(model, models.CausalLM):
        blocks = list(model.model.layers)
        relay = Relay(blocks if all(type(block) in _BLOCKS for block in blocks) else ())
        for block in blocks:
            plans[block].owns_input, plans[block].relay = True, relay
            plans[block].feeds_head_alone = block not in blocks[:-1]
    return plans


def _unusual_setting(module: Any, kernels: FusedKernels) -> str | None:
    if module.training and (isinstance(module, models.GPT2Block) or getattr(module, "jitter", 0)):
        return "is in training mode"
    if isinstance(module, (*_RMS_NORMS, layers.LayerNorm)):
        width = module.dim if isinstance(module, layers.Gemma3RMSNorm) else module.hidden_size
        if module.weight is None or module.weight.shape != (width,):
            return "has no weight per feature"
        if getattr(module, "dtype", torch.float32) != torch.float32:
            return f"computes in {module.dtype}"
    if isinstance(module, layers.Attention) and module.head_dim > kernels.MAX_HEAD_DIM:
        return f"has heads of more than {kernels.MAX_HEAD_DIM} features"
    if isinstance(module, layers.LogitsProcessor) and module.scale != 1:
        return "scales the logits"
    if (shared := getattr(module, "shared_expert", None)) and summing_group(shared) is not summing_group(module):
        return "has both split and whole experts"
    for setting in ("variance_size_override", "override_orig_dtype", "recorded_logits"):
        if getattr(module, setting, None) is not None:
            return f"sets {setting}"
    return None
