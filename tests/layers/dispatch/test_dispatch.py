"""The eight dispatch rules."""

import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import modelzoo
from modelzoo.layers import (
    Attention,
    FallbackError,
    GeluAndMul,
    Gemma3RMSNorm,
    GemmaRMSNorm,
    LayerNorm,
    MultiPlatformOp,
    RMSNorm,
    RotaryEmbedding,
    SiluAndMul,
    TokenAttention,
    kernel,
)
from modelzoo.platforms import Platform, current_platform, strict, use_platform
from tests.families import fields_of
from tests.processes import forked_python
from tests.support import (
    DEVICE,
    TINY,
    assert_close,
    install_stub,
    native,
    noisy,
    packed_qkv,
    paged_batch,
    posing_as,
    randn,
    run_python,
)

X = torch.ones(2)


def op_with(*names, base=MultiPlatformOp, label=""):
    """A layer class whose methods return their own names."""
    return type("Op", (base,), {f"forward_{name}": lambda self, x, name=name: label + name for name in names})


Everywhere = op_with("native", "cuda", "hip", "npu", "xpu", "cpu")


class Doubled(RMSNorm):
    def forward_native(self, x):
        return 2 * super().forward_native(x)


class DoubledInBoth(Doubled):
    def forward_cuda(self, x):
        return 2 * super().forward_cuda(x)


class TestASubclassesArithmeticAlwaysRuns:
    @pytest.mark.parametrize("name", ["cuda", "hip", "npu", "xpu", "cpu"])
    def test_on_each_platform(self, name):
        with use_platform(posing_as(name, "cpu")):
            assert Everywhere()(X) == name
            assert op_with("native")()(X) == "native"
            assert op_with("native", base=Everywhere, label="own ")()(X) == "own native"
            assert op_with(base=op_with("native", base=Everywhere, label="own "))()(X) == "own native"
            assert op_with(name, base=Everywhere, label="own ")()(X) == f"own {name}"

    def test_hip_takes_the_nearest_cuda_method(self):
        with use_platform(posing_as("hip", "cpu")):
            assert op_with("native", "cuda")()(X) == "cuda"
            assert op_with("cuda", base=Everywhere, label="own ")()(X) == "own cuda"

    def test_a_mixin_counts(self):
        mixin = op_with("native", base=object, label="mixed ")
        assert type("Op", (mixin, Everywhere), {})()(X) == "mixed native"

    def test_patching_an_instance_or_its_class_attribute(self):
        layer = Everywhere()
        layer.forward_native = lambda x: "patched"
        assert layer(X) == "patched"
        del layer.forward_native
        assert layer(X) == "cpu"
        layer.__class__ = op_with("native", base=Everywhere, label="own ")
        assert layer(X) == "own native"

    def test_a_native_only_norm_skips_the_kernel(self, kernels):
        x = randn(3, 8)
        assert_close(Doubled(8).to(DEVICE)(x), 2 * RMSNorm(8).to(DEVICE)(x))

    @pytest.mark.parametrize(("dtype", "method"), [(torch.float32, "forward_cuda"), (torch.float64, "forward_native")])
    @torch.no_grad()
    def test_wrapping_both_methods_applies_once(self, dtype, method, triton_platform):
        layer, x = DoubledInBoth(8).to(DEVICE), randn(3, 8, dtype=dtype)
        assert layer.choose(x)[0] == method
        torch.testing.assert_close(layer(x), 2 * native(RMSNorm(8).to(DEVICE), x))

    def test_an_overridden_forward_runs_as_written(self):
        layer = type("Op", (Everywhere,), {"forward": lambda self, x: "as written"})()
        assert layer(X) == "as written"
        assert modelzoo.explain(layer, X).layers[0].method == "forward"


class TestTheInputsDeviceWins:
    def test_one_layer_serves_each_device(self):
        layer = Everywhere()
        assert (layer(X), layer(X.to("meta")), layer(x=X)) == ("cpu", "native", "cpu")

    def test_meta_construction_then_assignment(self, kernels):
        with torch.device("meta"):
            norm, rope = RMSNorm(8), RotaryEmbedding(8)
        source, x = noisy(RMSNorm(8)).to(DEVICE), randn(3, 8)
        norm.load_state_dict(source.state_dict(), assign=True)
        assert norm.choose(x)[0] == "forward_cuda"
        assert torch.equal(norm(x), source(x))
        positions = torch.arange(3, device=DEVICE)
        assert_close(rope.cos_sin(positions), RotaryEmbedding(8).cos_sin(positions))

    @pytest.mark.gpu
    def test_moving_between_devices(self, kernels):
        norm, x = noisy(RMSNorm(8)), torch.randn(3, 8)
        assert_close(norm.cuda()(x.cuda()).cpu(), norm.cpu()(x))

    @pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
    def test_a_copy_uses_its_own_weights(self, duplicate, kernels):
        norm, x = RMSNorm(8).to(DEVICE), randn(3, 8)
        twin = duplicate(norm)
        twin.weight.mul_(3)
        assert_close(twin(x), 3 * norm(x))

    def test_del_frees_the_weights_at_once(self):
        gc.disable()
        try:
            norm = RMSNorm(8)
            weight = weakref.ref(norm.weight)
            del norm
            assert weight() is None
        finally:
            gc.enable()


@pytest.mark.usefixtures("triton_platform")
class TestGradientsAreNeverLost:
    @pytest.mark.parametrize("cls", [RMSNorm, GemmaRMSNorm, Gemma3RMSNorm, LayerNorm])
    def test_for_a_weight(self, cls):
        norm, x = cls(8).to(DEVICE), randn(3, 8)
        assert_close(*(torch.autograd.grad(y.sum(), norm.weight) for y in (norm(x), native(norm, x))))

    def test_for_an_input_passed_by_keyword(self):
        norm, residual = RMSNorm(8).to(DEVICE).requires_grad_(False), randn(3, 8).requires_grad_()
        norm(randn(3, 8), residual=residual)[1].sum().backward()
        assert residual.grad.eq(1).all()

    @pytest.mark.parametrize("cls", [RMSNorm, DoubledInBoth])
    def test_for_a_computed_weight(self, cls):
        parametrized, assigned, source = cls(8).to(DEVICE), cls(8).to(DEVICE), randn(8).requires_grad_()
        parametrize.register_parametrization(parametrized, "weight", nn.Tanh())
        del assigned.weight
        assigned.weight = source * 2
        assert parametrized(randn(3, 8)).requires_grad and assigned(randn(3, 8)).requires_grad

    @torch.no_grad()
    def test_under_function_transforms(self):
        layer, x = SiluAndMul(), randn(3, 8)
        assert_close(torch.func.jvp(layer, (x,), (x,)), torch.func.jvp(layer.forward_native, (x,), (x,)))
        assert_close(torch.vmap(layer)(x), layer(x))

    def test_through_the_cache(self):
        layer = Attention(2, 1, 16)
        inputs = [tensor.clone().requires_grad_() for tensor in packed_qkv(layer, 5)]
        paged = layer(*inputs, paged_batch(layer, [(0, 5)], torch.float32))
        dense = native(layer, *(tensor[None] for tensor in inputs))
        assert_close(*(torch.autograd.grad(out.square().sum(), inputs) for out in (paged, dense)))

    def test_frozen_layers_keep_their_kernels(self):
        assert DoubledInBoth(8).to(DEVICE).requires_grad_(False).choose(randn(3, 8)) == ("forward_cuda", None)

    def test_a_declared_backward_runs_and_is_not_inherited(self):
        class Declared(Everywhere):
            @kernel(backward=True)
            def forward_cuda(self, x):
                return "declared"

        x = randn(2).requires_grad_()
        assert Declared()(x) == "declared"
        assert op_with("cuda", base=Declared)()(x) == "native"


class TestInputsAreLeftAlone:
    @pytest.mark.parametrize("cls", [RMSNorm, GemmaRMSNorm])
    def test_fp32_inputs_on_the_reference_path(self, cls):
        inputs = [randn(3, 8) for _ in range(3)]
        kept = [tensor.clone() for tensor in inputs]
        for output in (*native(cls(8).to(DEVICE), *inputs), native(cls(8).to(DEVICE), inputs[0])):
            output.detach().zero_()
        assert all(map(torch.equal, inputs, kept))

    @pytest.mark.parametrize("cls", [RMSNorm, Doubled, DoubledInBoth])
    def test_out_is_returned_even_if_an_override_does_not_take_it(self, cls, kernels):
        norm, x, out = cls(8).to(DEVICE), randn(3, 8), randn(3, 8)
        assert norm(x, out=out) is out
        assert torch.equal(out, norm(x))

    def test_out_with_a_residual(self, kernels):
        norm, x, residual = RMSNorm(8).to(DEVICE), randn(3, 8), randn(3, 8)
        expected = norm(x, residual)
        normed, total = norm(x, residual, out=x)
        assert normed is x
        assert_close((normed, total), expected)

    def test_out_of_the_wrong_shape(self, kernels):
        with pytest.raises(ValueError, match="out has shape"):
            RMSNorm(8).to(DEVICE)(randn(1, 8), out=randn(3, 8))


class TestNoGlobalState:
    def test_a_layer_needs_no_engine_config_or_vendor_library(self):
        result = run_python(
            "import sys, torch; from modelzoo.layers import RMSNorm; RMSNorm(4)(torch.ones(4));"
            "print([m for m in ('transformers', 'hydra', 'triton', 'torch_npu', 'layers') if m in sys.modules])"
        )
        assert result.stdout == "[]\n", result.stderr

    def test_two_engines_interleave(self):
        engines = [modelzoo.Engine(noisy(modelzoo.from_config({**TINY, "head_dim": size}))) for size in (16, 32)]
        alone = [engine.generate([1, 2, 3], max_new_tokens=6)[0].token_ids for engine in engines]
        together = zip(*(engine.stream([1, 2, 3], max_new_tokens=6) for engine in engines), strict=True)
        assert [[chunk.token_ids[0] for chunk in chunks] for chunks in zip(*together, strict=True)] == alone


class TestCompile:
    @pytest.fixture(autouse=True)
    def fresh(self):
        torch.compiler.reset()

    @staticmethod
    def compiled(function):
        return torch.compile(function, fullgraph=True, backend="inductor" if DEVICE.type == "cuda" else "aot_eager")

    def test_every_layer(self, kernels):
        norms = [noisy(cls(64)).to(DEVICE) for cls in (RMSNorm, GemmaRMSNorm, Gemma3RMSNorm, LayerNorm, Doubled)]
        others = RotaryEmbedding(16), Attention(2, 1, 16), TokenAttention(2, 1, 16), SiluAndMul(), GeluAndMul()
        rope, attention, staged, silu, gelu = others

        def run(x):
            x, total = norms[0](x, x)
            for norm in norms[1:]:
                x = norm(x)
            q, k, v = x.unflatten(-1, (4, 16)).split([2, 1, 1], -2)
            q, k = rope(q, k, *rope.cos_sin(torch.arange(x.shape[1], device=x.device)))
            return total, silu(attention(q, k, v)), gelu(staged(q, k, v))

        x = randn(2, 5, 64)
        assert_close(self.compiled(run)(x), run(x))

    def test_paged_attention(self, kernels):
        layer = Attention(2, 1, 16)
        arguments = (*packed_qkv(layer, 6), paged_batch(layer, [(9, 1), (2, 5)], torch.float32))
        assert_close(self.compiled(layer)(*arguments), layer(*arguments))

    def test_a_model_at_changing_lengths(self, kernels):
        model = noisy(modelzoo.from_config(TINY))
        compiled = self.compiled(model)
        for length in (5, 9):
            ids = torch.randint(100, (2, length), device=DEVICE)
            torch.testing.assert_close(compiled(ids).logits, model(ids).logits, atol=1e-4, rtol=1e-4)

    @pytest.mark.parametrize("family", ["gemma2", "qwen2_moe"])
    @pytest.mark.parametrize("path", ["kernels", "native"])
    def test_a_training_step(self, family, path, request):
        if path == "kernels":
            request.getfixturevalue("triton_platform")
        elif DEVICE.type == "cuda":
            pytest.skip("the CPU run covers it")
        model, ids = noisy(modelzoo.from_config(fields_of(family))), torch.randint(100, (2, 6), device=DEVICE)
        losses = [
            run(ids, attention_mask=ids > 9, labels=ids, output_router_logits=True).loss
            for run in (self.compiled(model), model)
        ]
        gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in losses]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)

    def test_a_sliced_loss(self, monkeypatch):
        monkeypatch.setattr("modelzoo.layers.logits._LOGITS_PER_SLICE", 101)
        model, ids = noisy(modelzoo.from_config(TINY, device="cpu")), torch.randint(100, (2, 6))
        runs = torch.compile(model, fullgraph=True, backend="aot_eager"), model
        assert_close(*(torch.autograd.grad(run(ids, labels=ids).loss, model.lm_head.weight) for run in runs))

    def test_only_compiled_calls_go_through_the_dispatcher(self, kernels):
        def custom_operators(function):
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                function(randn(3, 8))
            return {event.name for event in profile.events() if event.name.startswith("modelzoo::")}

        norm = RMSNorm(8).to(DEVICE)
        assert custom_operators(norm) == set()
        assert custom_operators(self.compiled(norm)) == {"modelzoo::normalize"}


class TestSwitches:
    def test_the_context_manager_forces_native_in_its_thread_only(self):
        layer, elsewhere = Everywhere(), []
        with use_platform("native"), strict():
            assert layer(X) == "native"
            thread = threading.Thread(target=lambda: elsewhere.append(layer(X)))
            thread.start()
            thread.join()
        assert [layer(X), *elsewhere] == ["cpu", "cpu"]

    @pytest.mark.parametrize(
        ("environment", "expected"),
        [
            ({"MODELZOO_PLATFORM": "native"}, "('forward_native', None)"),
            ({"MODELZOO_PLATFORM": "cpu"}, "no soft cap"),
            ({"MODELZOO_STRICT": "1"}, "FallbackError"),
            ({"MODELZOO_PLATFORM": "npu"}, "it needs an Ascend device"),
            ({"MODELZOO_PLATFORM": "tpu"}, "Unknown platform 'tpu'"),
        ],
        ids=str,
    )
    def test_environment(self, environment, expected):
        result = forked_python(
            "-c",
            "import torch; from modelzoo.layers import Attention; x = torch.ones(1, 1, 1, 16);"
            "layer = Attention(1, 1, 16, soft_cap=1.0); layer(x, x, x); print(layer.choose(x, x, x))",
            **environment,
        )
        assert expected in result.stdout + result.stderr

    def test_strict_mode_names_the_reason(self, triton_platform):
        with strict():
            with pytest.raises(FallbackError, match=r"DoubledInBoth.*gradient"):
                DoubledInBoth(8).to(DEVICE)(randn(8))
            with pytest.raises(FallbackError, match="float64"):
                SiluAndMul()(randn(8, dtype=torch.float64))
            assert op_with("native")()(randn(8)) == "native"

    def test_without_triton_layers_fall_back(self, triton_platform, monkeypatch):
        monkeypatch.setattr("modelzoo.platforms.triton._INSTALLED", False)
        assert SiluAndMul().choose(randn(8)) == ("forward_native", "Triton is not installed")


class TestPlatforms:
    def test_the_best_one_present_is_current(self):
        assert isinstance(current_platform(), Platform)
        assert current_platform().name == DEVICE.type

    def test_a_plug_in_is_found_and_a_broken_one_is_skipped(self, tmp_path):
        (tmp_path / "acme.py").write_text(
            "from modelzoo.platforms.builtin import CpuPlatform\n"
            "class Acme(CpuPlatform):\n"
            "    name, methods = 'acme', ('forward_acme',)\n"
        )
        install_stub(tmp_path, "[modelzoo.platforms]\nacme = acme:Acme\nbad = absent:Thing\n")
        result = forked_python(
            "-c",
            f"import sys, torch; sys.path.append({str(tmp_path)!r}); from modelzoo.layers import RMSNorm\n"
            "class Norm(RMSNorm):\n"
            "    def forward_acme(self, x): return 'acme'\n"
            "with torch.no_grad(): print(Norm(1)(torch.ones(1)))",
        )
        assert result.stdout == "acme\n"
        assert "absent:Thing failed to load" in result.stderr
