"""The HIP and XPU methods, on the Triton kernels and over a stand-in for aiter."""

import sys
from types import SimpleNamespace

import pytest
import torch

import modelzoo
from modelzoo import Engine, layers
from modelzoo.conformance.layer_cases import LAYER_CASES
from modelzoo.platforms import strict, triton, use_platform
from modelzoo.platforms.builtin import BUILTIN_PLATFORMS, HipPlatform, XpuPlatform
from modelzoo.platforms.memory import host_memory
from tests.families import tiny_model
from tests.platforms.vendors import aiter_stand_in
from tests.support import DEVICE, assert_checks_pass, assert_close, native, noisy, posing_as, randn, token_logprobs

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def _without_gradients(monkeypatch):
    monkeypatch.setattr(triton, "_TARGETS_INTEL", True)
    monkeypatch.setitem(sys.modules, "aiter", aiter_stand_in)
    aiter_stand_in.calls.clear()
    with torch.no_grad():
        yield


@pytest.mark.parametrize("name", ["hip", "xpu"])
def test_every_layer_with_a_triton_kernel_runs_it(name):
    with use_platform(posing_as(name)):
        findings = assert_checks_pass([case.name for case in LAYER_CASES], torch.float16)
    others = {check: f.implementation for check, f in findings.items() if f.implementation != f"forward_{name}"}
    assert others == {
        **dict.fromkeys(("Embedding", "LogitsProcessor"), "forward_native"),
        **dict.fromkeys(("MLP", "GatedMLP", "TokenAttention", "MoE"), "the layers inside it"),
    }
    assert not aiter_stand_in.calls


@pytest.mark.parametrize("name", ["hip", "xpu"])
def test_blocks_are_fused(name):
    with use_platform(posing_as(name)):
        explanation = modelzoo.explain(tiny_model())
    assert not any(explanation.fusion_obstacles.values()) and not explanation.fallbacks


def test_what_each_platform_declares():
    backends = {platform.name: platform.distributed_backend for platform in BUILTIN_PLATFORMS}
    assert backends == {"cuda": "nccl", "hip": "nccl", "npu": "hccl", "xpu": "xccl", "cpu": "gloo"}
    assert [platform.name for platform in BUILTIN_PLATFORMS if platform.graph_recorder] == ["cuda", "hip", "cpu"]


@pytest.mark.parametrize(("missing", "reason"), [("_INSTALLED", "Triton is not"), ("_TARGETS_INTEL", "triton-xpu")])
def test_intel_runs_native_without_its_triton(missing, reason, monkeypatch):
    monkeypatch.setattr(triton, missing, False)
    with use_platform(posing_as("xpu")):
        assert_checks_pass(["llama, Engine"], torch.float32)
        explanation = modelzoo.explain(tiny_model())
    assert {choice.method for choice in explanation.layers if choice.layer != "Linear"} == {"forward_native"}
    assert all(reason in choice.reason for choice in explanation.fallbacks) and explanation.fallbacks


@pytest.mark.parametrize(("lanes", "warps"), [(64, [1, 4, 4, 8]), (32, [1, 4, 8, 16])])
def test_launches_keep_their_threads_in_wider_waves(lanes, warps):
    from modelzoo.platforms.triton.target import Target

    target = Target.amd(SimpleNamespace(multi_processor_count=304, warp_size=lanes))
    fitted = [target.fitted({"num_warps": count, "num_stages": 5}) for count in (1, 4, 8, 16)]
    assert fitted == [{"num_warps": count, "num_stages": 2} for count in warps]


@pytest.mark.parametrize(
    ("traits", "expected"), [({"is_integrated_gpu": False}, 70), ({"is_integrated_gpu": True}, 25), ({}, 25)], ids=str
)
def test_an_intel_gpu_that_cannot_report_its_free_memory(traits, expected, monkeypatch):
    def refuse(_):
        raise RuntimeError("The device doesn't support querying the available free memory.")

    monkeypatch.setattr(torch.xpu, "mem_get_info", refuse)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda _: SimpleNamespace(total_memory=100, **traits))
    monkeypatch.setattr(torch.xpu, "memory_allocated", lambda _: 30)
    monkeypatch.setattr(torch.xpu, "memory_reserved", lambda _: 35)
    monkeypatch.setattr(host_memory, "free_bytes", lambda: 20)
    assert XpuPlatform().free_memory(torch.device("xpu")) == expected


class TestAiter:
    @pytest.fixture(autouse=True)
    def _asked_for(self, monkeypatch):
        monkeypatch.setenv("MODELZOO_AITER", "1")
        with use_platform(posing_as("hip")), strict():
            yield

    @pytest.mark.parametrize(
        ("case", "operator"),
        [
            ("RMSNorm", "rmsnorm2d_fwd"),
            ("RMSNorm, Llama's rounding", "rmsnorm2d_fwd"),
            ("RMSNorm, residual", "rmsnorm2d_fwd_with_add"),
            ("LayerNorm", "layernorm2d_fwd"),
            ("RMSNorm, every option", None),
            ("RMSNorm, residual, backward", None),
            ("LayerNorm, backward", None),
            ("GemmaRMSNorm", None),
        ],
    )
    def test_it_takes_what_it_can_and_triton_the_rest(self, case, operator):
        assert assert_checks_pass([case], torch.float16)[case].implementation == "forward_hip"
        assert aiter_stand_in.calls == ({operator: 2} if operator else {})

    @pytest.mark.parametrize(
        ("shape", "dtype"), [((2, 8), torch.float32), ((1, 8200), torch.half), ((0, 8), torch.half)]
    )
    def test_inputs_beyond_its_fast_kernels(self, shape, dtype):
        norm, x = layers.RMSNorm(shape[1]).to(DEVICE, dtype), randn(*shape, dtype=dtype)
        assert_close(norm(x), native(norm, x))
        assert not aiter_stand_in.calls

    def test_strided_inputs_and_out(self):
        norm, x = noisy(layers.RMSNorm(8)).to(DEVICE).half(), randn(3, 2, 16, dtype=torch.half)[..., ::2]
        expected = native(norm, x, x)
        normed, total = norm(x, x, out=x)
        assert normed is x and aiter_stand_in.calls
        assert_close((normed, total), expected)

    @pytest.mark.parametrize(("family", "operator"), [("llama", "rmsnorm2d_fwd"), ("gpt2", "layernorm2d_fwd")])
    def test_in_fused_blocks(self, family, operator):
        model = tiny_model(family, torch.float16)
        (score,) = Engine(model).score([[1, 2, 3, 4]])
        assert aiter_stand_in.calls == {operator: 5}
        assert not any(modelzoo.explain(model).fusion_obstacles.values())
        with use_platform("native"):
            assert score.logprobs == pytest.approx(token_logprobs(model, [1, 2, 3, 4]), abs=2e-2)

    @pytest.mark.parametrize("library", [None, SimpleNamespace(aiter=print)], ids=["absent", "its namesake"])
    def test_without_the_library_it_warns_once(self, library, monkeypatch):
        monkeypatch.setitem(sys.modules, "aiter", library)
        norm, x = layers.RMSNorm(8).to(DEVICE).half(), randn(2, 8, dtype=torch.half)
        with pytest.warns(UserWarning, match="amd-aiter") as caught:
            for _ in range(2):
                assert_close(norm(x), native(norm, x))
        assert sum("aiter" in str(warning.message) for warning in caught) == 1

    def test_the_argument_overrides_the_environment(self):
        assert HipPlatform(use_aiter=False).aiter is None
