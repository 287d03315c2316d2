"""Platforms from other packages, which supply kernels for layers that they cannot edit."""

import tomllib

import pytest
import torch

import modelzoo
from modelzoo import Engine
from modelzoo.layers import FallbackError, Linear, RMSNorm, SiluAndMul, kernel
from modelzoo.platforms import LayerKernel, strict, use_platform
from modelzoo.platforms.builtin import CpuPlatform
from tests.families import tiny_model
from tests.processes import forked_python
from tests.support import ROOT, assert_close, install_stub, native

X = torch.ones(2, 4)
SUPPLIED = "the platform's kernel"


def supplying(kernels, methods=CpuPlatform.methods):
    platform = CpuPlatform()
    platform.layer_kernels, platform.methods = kernels, methods
    return use_platform(platform)


def sevens(layer, x):
    return torch.full_like(x, 7)


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def test_it_serves_layers_that_exist_already_and_subclasses_that_change_nothing():
    norms = [RMSNorm(4), type("Renamed", (RMSNorm,), {})(4)]
    before = [norm(X) for norm in norms * 2]
    with supplying({RMSNorm: LayerKernel(sevens)}):
        for norm in norms * 2:
            assert norm.choose(X) == (SUPPLIED, None) and norm(X, out=torch.empty(2, 4)).eq(7).all()
            assert norm(X).eq(7).all()
        assert_close(native(norms[0], X), before[0])
        assert torch.compile(norms[0], fullgraph=True, backend="eager")(X).eq(7).all()


@pytest.mark.parametrize("method", ["forward_native", "forward_cpu"])
def test_a_subclass_or_a_patched_instance_comes_first(method):
    subclassed, patched = type("Mine", (RMSNorm,), {method: lambda self, x: -x})(4), RMSNorm(4)
    setattr(patched, method, torch.neg)
    with supplying({RMSNorm: LayerKernel(sevens)}):
        assert subclassed(X).eq(-1).all() and patched(X).eq(-1).all()


def test_a_patched_class_comes_first(monkeypatch):
    monkeypatch.setattr(RMSNorm, "forward_native", lambda self, x: -x)
    with supplying({RMSNorm: LayerKernel(sevens)}):
        assert RMSNorm(4)(X).eq(-1).all()


def test_a_declined_call_goes_to_the_layers_own_method_or_falls_back():
    kernels = {RMSNorm: LayerKernel(sevens, lambda layer, x: "it is too small")}
    with supplying(kernels):
        assert RMSNorm(4).choose(X) == ("forward_cpu", None)
    with supplying(kernels, methods=()), strict(), pytest.raises(FallbackError, match="it is too small"):
        RMSNorm(4)(X)


def test_it_runs_under_autograd_only_if_it_declares_a_backward():
    declared = kernel(backward=True)(lambda layer, x: 7 * x)
    with supplying({RMSNorm: LayerKernel(sevens), Linear: LayerKernel(declared)}), torch.enable_grad():
        assert RMSNorm(4)(X).requires_grad and Linear(4, 4)(X).eq(7).all()


def test_the_engine_neither_fuses_it_away_nor_freezes_it():
    calls = []

    def through_numpy(layer, x):
        calls.append(len(x))
        return torch.from_numpy(layer.forward_native(x).numpy().copy())

    model = tiny_model(device="cpu")
    engine = Engine(model)
    (expected,) = engine.generate([1, 2], max_new_tokens=6)
    with supplying({SiluAndMul: LayerKernel(through_numpy)}):
        (result,) = engine.generate([1, 2], max_new_tokens=6)
        assert result.token_ids == expected.token_ids and calls == [2, 2] + [1] * 10
        explanation = modelzoo.explain(model)
    assert "act_fn has a kernel of its own" in explanation.fusion_obstacles["model.layers.0.mlp.gate_up_proj"]
    assert explanation.fusion_obstacles["lm_head"] is None


def test_the_example_is_found_by_its_entry_point_and_passes_the_check(tmp_path):
    example = ROOT / "examples" / "platform_plugin"
    ((group, entries),) = tomllib.loads((example / "pyproject.toml").read_text())["project"]["entry-points"].items()
    install_stub(tmp_path, "\n".join([f"[{group}]", *map(" = ".join, entries.items())]))
    result = forked_python(
        "-c",
        f"import sys; sys.path.append({str(example)!r}); from modelzoo.cli import main\n"
        "sys.exit(main(['check', '--dtype', 'float32', 'rmsnorm', 'silu', 'llama, engine']))",
        path=tmp_path,
        MODELZOO_PLATFORM="numpy",
    )
    assert result.returncode == 0, result.stdout + result.stderr
    rows = {line.split("  ")[0]: line.split("  ")[-1] for line in result.stdout.splitlines()}
    assert "Platform: numpy, on cpu" in rows
    assert (rows["RMSNorm"], rows["SiluAndMul"], rows["RMSNorm, residual"]) == (SUPPLIED, SUPPLIED, "forward_cpu")
