"""Users' code in a split model gives the results that it gives in a whole one."""

import runpy

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import modelzoo
from modelzoo import Engine, layers
from modelzoo.models import LlamaBlock
from tests.models.parallel.ranks import noting, on_ranks
from tests.models.parallel.test_inference import assert_same_results, weight_bytes
from tests.models.parallel.test_training import assert_same_gradients
from tests.support import ROOT, TINY, ids_tensor


class RandomGain(layers.RMSNorm):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.gain = torch.nn.Parameter(torch.rand(()) + 0.5)

    def forward_native(self, x):
        return super().forward_native(x) * self.gain


class GainOnEachHead(RandomGain):
    shardable = True


class ClippedLinear(layers.Linear):
    def forward_native(self, x):
        return super().forward_native(x).clamp(-1, 1)


class MixedHeads(layers.Attention):
    def forward_native(self, *args):
        return super().forward_native(*args).roll(1, -2)


class NormedInside(layers.GatedMLP):
    def forward(self, hidden):
        return self.down_proj(F.normalize(self.act_fn(self.gate_up_proj(hidden)), dim=-1))


class Halved(layers.GatedMLP):
    shardable = True

    def forward(self, hidden):
        return super().forward(hidden) / 2


class ParallelBlock(LlamaBlock):
    def forward(self, hidden, rotation, batch=None):
        return (
            hidden
            + self.self_attn(self.input_layernorm(hidden), rotation, batch)
            + self.mlp(self.post_attention_layernorm(hidden))
        )


class ReachingBlock(LlamaBlock):
    def forward(self, hidden, rotation, batch=None):
        return super().forward(hidden, rotation, batch) * self.mlp.down_proj.weight.abs().max()


class LastFirst(layers.MoE):
    def route(self, logits):
        return super().route(-logits)


class ScaledEmbedding(layers.Embedding):
    def forward_native(self, token_ids):
        return super().forward_native(token_ids) / self.weight.abs().max()


#: A family, its parts, and what must stay whole in the first block or outside the blocks.
CASES = [
    ("llama", {"norm": RandomGain}, []),
    ("qwen3", {"qk_norm": RandomGain}, ["self_attn"]),
    ("qwen3", {"qk_norm": GainOnEachHead}, []),
    ("llama", {"model.layers.*.o_proj": ClippedLinear}, ["self_attn"]),
    ("llama", {"attention": MixedHeads}, ["self_attn"]),
    ("llama", {"attention": layers.TokenAttention}, []),
    ("llama", {"mlp": NormedInside}, ["mlp"]),
    ("llama", {"mlp": Halved}, []),
    ("llama", {"block": ParallelBlock}, []),
    ("llama", {"block": ReachingBlock}, ["mlp"]),
    ("qwen2_moe", {"mlp": NormedInside}, ["mlp"]),
    ("mixtral", {"moe": LastFirst}, []),
    ("qwen2", {"model.embed_tokens": ScaledEmbedding}, ["lm_head"]),
]


def with_parts(checkpoints, scratch):
    for family, parts, kept_whole in CASES:
        with noting(parts):
            torch.manual_seed(dist.get_rank())
            split = modelzoo.from_pretrained(checkpoints[family], parts=parts, tensor_parallel=2)
            torch.manual_seed(0)
            whole = modelzoo.from_pretrained(checkpoints[family], parts=parts)
            names = (name for name in modelzoo.explain(split).kept_whole if "layers.1" not in name)
            assert [name.removeprefix("model.layers.0.") for name in names] == kept_whole
            assert weight_bytes(split) < weight_bytes(whole)
            assert_same_results(split, whole, new_tokens=3)
            assert_same_gradients(split, whole, ids_tensor(range(9)))
            split.save_pretrained(scratch)
            torch.testing.assert_close(modelzoo.from_pretrained(scratch, parts=parts).state_dict(), whole.state_dict())


def test_parts(checkpoints, tmp_path):
    on_ranks(2, with_parts, checkpoints, tmp_path)


def changed_afterwards(folder):
    split, whole = modelzoo.from_pretrained(folder, tensor_parallel=2), modelzoo.from_pretrained(folder)
    for model in (split, whole):
        model.model.layers[1].mlp.register_forward_hook(lambda _, __, out: out.tanh())
    assert_same_results(split, whole)

    adapted = peft.get_peft_model(split, peft.LoraConfig(target_modules=["o_proj"]))
    for use in (lambda: Engine(adapted), lambda: adapted(ids_tensor([1]))):
        with pytest.raises(ValueError, match="o_proj was replaced after it was split"):
            use()


def test_hooks_work_and_wrappers_are_refused(checkpoints):
    on_ranks(2, changed_afterwards, checkpoints["llama"])


def a_users_family():
    runpy.run_path(str(ROOT / "examples" / "new_family.py"))
    config = TINY | {
        "model_type": "granite",
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
        "initializer_range": 0.2,
    }
    split = modelzoo.from_config(config, tensor_parallel=2)
    torch.manual_seed(0)
    assert_same_results(split, modelzoo.from_config(config))
    assert not split.sharding.kept_whole


def test_a_users_family_is_split_as_it_is():
    on_ranks(2, a_users_family)


def lone_layers():
    group = dist.group.WORLD
    whole = torch.nn.Sequential(layers.Linear(6, 7), torch.nn.Tanh(), layers.Linear(7, 5))
    torch.manual_seed(0)
    split = torch.nn.Sequential(
        layers.ColumnParallelLinear(6, 7, group=group), torch.nn.Tanh(), layers.RowParallelLinear(7, 5, group=group)
    )
    x = torch.randn(3, 6, dtype=torch.float64, requires_grad=True)

    def second_gradient(model):
        (first,) = torch.autograd.grad(model.double()(x).square().sum(), x, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), x)

    torch.testing.assert_close(second_gradient(split), second_gradient(whole))
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(split, fullgraph=True, backend="aot_eager")(x), whole(x))


def test_lone_layers():
    on_ranks(2, lone_layers)
