"""A launch reads weights before the work ahead has ended only where no code of the user's has run."""

import itertools

import pytest
import torch
from torch import nn

from modelzoo.layers import Linear
from modelzoo.layers.fusion.step import Fusion
from modelzoo.models import LlamaBlock
from modelzoo.platforms.graphs.cuda import CudaGraphRecorder
from tests.families import tiny_model
from tests.layers.fusion.fusing import assert_same_step, obstacles, on_each_kernel_set, step
from tests.layers.fusion.fusing import fused as fused
from tests.support import (
    DEVICE,
    decode_batch,
)


@pytest.mark.parametrize(
    "name",
    ["embed_tokens", "rotary_emb", "layers.0", "layers.1.input_layernorm", "layers.1.self_attn.attn.cache_write",
     "layers.1.mlp.router", "layers.1.mlp.shared_expert_gate", "layers.1.mlp.shared_expert.act_fn", "norm"],
)  # fmt: skip
def test_no_launch_reads_ahead_of_the_users_code(fused, name):
    model = tiny_model("qwen2_moe")
    model.model.get_submodule(name).register_forward_hook(lambda *_: fused.append("hook"))
    model.model.get_submodule(name).register_forward_pre_hook(lambda *_: fused.append("hook"))
    step(model, [5], fuse=True)
    after_hooks = {following for call, following in itertools.pairwise(fused) if call == "hook"}
    assert "fence" in after_hooks and after_hooks <= {"fence", "hook"}


class OwnMLP(nn.Module):
    def __init__(self, width, *args, **kwargs):
        super().__init__()
        self.up, self.down = Linear(width, 24), Linear(24, width, bias=False)

    def forward(self, x):
        return self.down(self.up(x[None]).relu())[0]


@on_each_kernel_set
def test_a_linear_in_the_users_code_streams_its_weights(fused, request):
    model = tiny_model(num_hidden_layers=1)
    model.model.layers[0].mlp = OwnMLP(model.config.hidden_size).to(DEVICE)
    assert_same_step(model, [5, 2])
    if request.node.callspec.params["fused"] == "triton":  # The CPU's Linear always does.
        assert fused[-6:] == ["fence", "matmul"] * 3
    assert obstacles(model)["model.layers.0.mlp.up"] == "OwnMLP calls it outside a seam"


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 4])
def test_a_weight_written_within_a_step_is_read_after_that(rows):
    class Rewriting(LlamaBlock):
        def forward(self, hidden, rotation, batch=None):
            sign = 1 - 2 * (batch.token_ids[0] % 2).to(hidden.dtype)
            for linear, weight in self.originals:
                torch.mul(weight, sign, out=linear.weight)
            return super().forward(hidden, rotation, batch)

    model = tiny_model(dtype=torch.bfloat16, hidden_size=1024, intermediate_size=8192)
    for block in model.model.layers:
        block.__class__ = Rewriting
        block.originals = [(each, each.weight.clone()) for each in (block.mlp.down_proj, block.self_attn.qkv_proj)]
    batch, fusion, expected = decode_batch(model, [9] * rows), Fusion(model, model.device), []
    for _ in range(2):
        batch.token_ids.bitwise_xor_(1)
        expected.append(fusion.run(batch).logits)
    replay = CudaGraphRecorder(model.device).record(lambda: fusion.run(batch).logits, refuse_waits=True)
    differences = torch.zeros((), device=model.device)
    for repeat in range(2000):
        batch.token_ids.bitwise_xor_(1)
        differences += (replay() != expected[repeat % 2]).sum()
    assert not differences and not torch.equal(*expected)
