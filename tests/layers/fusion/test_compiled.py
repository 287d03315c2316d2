"""The user's small layers are compiled where that pays, and nothing depends on its working."""

import pytest
import torch

from modelzoo import Engine
from modelzoo.layers import RMSNorm
from modelzoo.layers.fusion import compiled
from modelzoo.platforms import current_platform, use_platform
from tests.families import tiny_model
from tests.support import ON_GPU, assert_follows, random_prompts


@pytest.fixture
def compilations(monkeypatch):
    """Without a GPU, only PyTorch's tracer runs."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._inductor.compile(graph, inputs, compiled._OPTIONS) if ON_GPU else graph

    monkeypatch.setattr(current_platform(), "compiles_user_code", True)
    monkeypatch.setattr(compiled, "_compile", lambda function: torch.compile(function, fullgraph=True, backend=backend))
    return graphs


def clipped():
    class Clipped(RMSNorm):
        limit = 1.0

        def forward_native(self, x):
            return super().forward_native(x).clamp(-self.limit, self.limit)

    return Clipped


def check(engine, *lengths):
    prompts = random_prompts(*lengths)
    results = engine.generate(prompts, max_new_tokens=5)
    with use_platform("native"):
        assert_follows(engine.model, prompts, results)


def test_one_class_compiles_for_one_row_and_for_many_and_follows_its_settings(compilations):
    engine = Engine(tiny_model(parts={"norm": clipped()}))
    check(engine, 5)
    info = engine._core._info
    check(engine, 9, 2, 4)
    assert len(compilations) == 2 and engine._core._info is info and engine._core.runner.graphs.obstacle is None
    engine.model.model.norm.limit = 0.3
    check(engine, 5)


def test_a_compiler_that_fails_costs_only_speed(compilations, monkeypatch):
    tries = []
    monkeypatch.setattr(
        compiled, "_compile", lambda function: torch.compile(function, backend=lambda *_: tries.append(1) + 1)
    )
    check(Engine(tiny_model(parts={"norm": clipped()})), 5)
    assert tries == [1]


def test_stock_hooked_and_impure_layers_are_not_compiled(compilations, capsys):
    class Prints(RMSNorm):
        def forward_native(self, x):
            print(len(x))
            return super().forward_native(x)

    model = tiny_model(parts={"model.norm": Prints, "model.layers.0.input_layernorm": clipped()})
    model.model.layers[0].input_layernorm.register_forward_hook(lambda _, args, out: -out)
    check(Engine(model), 5)
    assert not compilations
