"""What `explain` says of each seam."""

import pytest
from torch import nn

import modelzoo
from modelzoo import Engine
from modelzoo.layers import Attention, GatedMLP, Linear, RMSNorm, add_branch
from modelzoo.platforms import use_platform
from tests.families import tiny_model
from tests.layers.fusion.fusing import fused as fused
from tests.support import (
    DEVICE,
)


def test_explain_reports_the_seams_of_a_plain_module():
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.norm, self.mlp = nn.Embedding(32, 16), RMSNorm(16), GatedMLP(16, 32)
            self.attn, self.head = Attention(1, 1, 16), Linear(16, 32)

        def forward(self, input_ids, batch=None):
            x = self.embed(input_ids)
            x = x + self.attn(*[x[..., None, :]] * 3, batch).flatten(-2)
            return self.head(add_branch(x, self.mlp, norm=self.norm))

    model = Plain().to(DEVICE)
    assert [line for line in str(modelzoo.explain(model)).splitlines() if line.startswith("In the engine")] == [
        "In the engine, mlp.gate_up_proj: fused with norm, act_fn",
        "In the engine, mlp.down_proj: fused with the residual",
        "In the engine, attn: not fused, because Plain calls it outside a seam",
        "In the engine, head: not fused, because Plain calls it outside a seam",
    ]
    (actual,) = Engine(model).generate([1, 2], max_new_tokens=3)
    with use_platform("native"):
        (expected,) = Engine(model).generate([1, 2], max_new_tokens=3)
    assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def test_explain_does_not_call_a_branch_unfused_for_its_norm():
    model = tiny_model()
    model.model.layers[1].input_layernorm.register_forward_hook(lambda *_: None)
    assert str(modelzoo.explain(model).seams["model.layers.1.self_attn"]) == (
        "fused only with its own layers, because model.layers.1.input_layernorm has a hook"
    )
