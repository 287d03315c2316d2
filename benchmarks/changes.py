"""What a change to a model costs: its rates as a share of the stock model's, with the same weights, in turns."""

import copy
import statistics
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.contenders import our_model
from modelzoo import Engine
from modelzoo.layers import Attention, GatedMLP, RMSNorm, TokenAttention
from modelzoo.models import CausalLM, LlamaBlock
from modelzoo.platforms.clock import now
from modelzoo.throughput.workloads import Workload


class ClippedNorm(RMSNorm):
    def forward_native(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward_native(x).clamp(-50, 50)  # type: ignore[union-attr]


class ScaledBlock(LlamaBlock):
    def forward(self, hidden: Tensor, rotation: Any, batch: Any = None) -> Tensor:
        hidden = hidden + 0.22 * self.self_attn(self.input_layernorm(hidden), rotation, batch)
        return hidden + 0.22 * self.mlp(self.post_attention_layernorm(hidden))


class SquaredReluMLP(GatedMLP):
    def forward(self, hidden: Tensor) -> Tensor:  # type: ignore[override]
        gate, up = self.gate_up_proj(hidden).chunk(2, -1)
        return self.down_proj(F.relu(gate).square() * up)


class TanhGate(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return gate * torch.tanh(F.softplus(gate)) * up


def _subclass(builtin: type, part: type) -> Callable[[CausalLM], nn.Module]:
    def change(model: CausalLM) -> nn.Module:
        for module in model.modules():
            if type(module) is builtin:
                module.__class__ = part
        return model

    return change


def _hook(blocks: Callable[[Sequence[Any]], Sequence[Any]], kind: str) -> Callable[[CausalLM], nn.Module]:
    def change(model: CausalLM) -> nn.Module:
        vector, kept = F.normalize(torch.ones_like(model.model.embed_tokens.weight[0]), dim=0), [None]  # type: ignore[index]
        hooks = {
            "steers": lambda _, args, out: out + vector,
            "records": lambda _, args, out: kept.__setitem__(0, out.detach()),
            "ablates": lambda _, args, out: out - (out @ vector)[..., None] * vector,
        }
        for block in blocks(model.model.layers):  # type: ignore[arg-type]
            block.register_forward_hook(hooks[kind])
        return model

    return change


def _middle(blocks: Sequence[Any]) -> Sequence[Any]:
    return [blocks[len(blocks) // 2]]


def _lora(model: CausalLM) -> nn.Module:
    import peft

    names = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
    return peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules=names))


def _replace(name: str, build: Callable[[Any], nn.Module]) -> Callable[[CausalLM], nn.Module]:
    def change(model: CausalLM) -> nn.Module:
        for path, module in list(model.named_modules()):
            if path.endswith(name):
                model.set_submodule(path, build(module))
        return model

    return change


def _in_stages(old: Attention) -> nn.Module:
    options: Any = {"scale": old.scale, "sliding_window": old.sliding_window, "soft_cap": old.soft_cap}
    return TokenAttention(old.num_heads, old.num_kv_heads, old.head_dim, **options)


CHANGES: dict[str, Callable[[CausalLM], nn.Module]] = {
    "clipped-norm": _subclass(RMSNorm, ClippedNorm),
    "scaled-residuals": _subclass(LlamaBlock, ScaledBlock),
    "squared-relu": _subclass(GatedMLP, SquaredReluMLP),
    "steering-hook": _hook(_middle, "steers"),
    "recording-hook": _hook(_middle, "records"),
    "hook-on-every-block": _hook(list, "steers"),
    "lora": _lora,
    "token-attention": _replace(".attn", _in_stages),
    "mish-activation": _replace(".act_fn", lambda _: TanhGate()),
    "hook-on-one-mlp": _hook(lambda blocks: [_middle(blocks)[0].mlp], "steers"),
    "ablation-in-every-block": _hook(list, "ablates"),
}


def shares(
    shape: str, changes: Sequence[str], workloads: Sequence[Workload], device: torch.device, rounds: int
) -> Iterator[tuple[str, float, list[float]]]:
    """For each change: its first call's seconds beyond the stock model's second, and its share for each workload."""
    model = our_model(shape, device).eval()
    stock = Engine(model, progress=False)
    for workload in workloads:
        _seconds(stock, workload)
    for name in changes:
        weights = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
        changed, usual = CHANGES[name](copy.deepcopy(model, weights)), _seconds(stock, workloads[0])
        start = now(device)
        _seconds(engine := Engine(changed, progress=False), workloads[0])
        first_call, found = now(device) - start - usual, []
        for workload in workloads:
            _seconds(engine, workload)
            found.append(
                statistics.median(_seconds(stock, workload) / _seconds(engine, workload) for _ in range(rounds))
            )
        del engine
        yield name, first_call, found


def _seconds(engine: Engine, workload: Workload) -> float:
    """An end token is set, as it is in use, but random weights all but never choose it."""
    prompts, device = workload.prompts(engine.model.config.vocab_size), engine.model.device

    def taken(new_tokens: int) -> float:
        start = now(device)
        results = engine.generate(
            prompts, max_new_tokens=new_tokens, temperature=0, ignore_eos=True, stop_token_ids=[3]
        )
        return (now(device) - start) * new_tokens * len(prompts) / sum(len(result.token_ids) for result in results)

    return taken(workload.new_tokens) - (taken(1) if workload.kind == "decode" else 0)
