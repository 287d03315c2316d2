"""Launches that skip the layer's Python, or Triton's lookup, must notice everything that those would."""

import functools
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from modelzoo.layers import RMSNorm, RotaryEmbedding, SiluAndMul, TopKRouter
from modelzoo.platforms import strict
from tests.support import DEVICE, assert_close, native, noisy, randn

pytestmark = pytest.mark.also_on_cpu


def check(layer, *inputs):
    for _ in range(3):
        assert_close(layer(*inputs), native(layer, *inputs))


def test_a_norm_follows_every_change_between_calls():
    norm = noisy(RMSNorm(64).to(DEVICE))
    x, wide = randn(4, 64), randn(4, 200)
    check(norm, x, x)
    for first in (x, x[:2], wide[:, :64], wide[:, 1:65], wide[:, :128:2], x.T.contiguous().T, x.half(), x[None], x[:0]):
        check(norm, first)
        check(norm, first, torch.randn_like(first))
        check(norm, torch.randn_like(first), first, first)
    norm.variance_epsilon = 3.0
    check(norm, x)
    norm.weight.data = randn(128)[::2]
    check(norm, x)
    check(norm.half(), x)


def test_a_subclass_that_computes_its_weight_is_not_repeated():
    class Doubled(RMSNorm):
        weight = property(lambda self: 2 * self._parameters["weight"])

    norm, x = noisy(RMSNorm(64).to(DEVICE)), randn(4, 64)
    check(norm, x)
    norm.__class__ = Doubled
    check(norm, x)


def test_a_forward_native_patched_onto_the_class_runs(monkeypatch):
    layer, x, original = SiluAndMul(), randn(2, 8), SiluAndMul.forward_native
    check(layer, x)
    monkeypatch.setattr(SiluAndMul, "forward_native", functools.wraps(original)(lambda *args: -original(*args)))
    with strict(False):
        check(layer, x)


def test_a_trace_holds_the_layers_work():
    norm, x = noisy(RMSNorm(64).to(DEVICE)), randn(4, 64)
    check(norm, x)
    with strict(False):
        traced = make_fx(norm)(x)
    assert_close(traced(x := randn(4, 64)), native(norm, x))


def test_a_router_follows_its_settings():
    router, logits = TopKRouter(2), randn(3, 8)
    for router.top_k, router.renormalize in ((2, False), (3, False), (3, True)):
        check(router, logits)


def test_repeated_calls_give_new_tensors_for_new_inputs():
    rope, activation = RotaryEmbedding(16), SiluAndMul()
    inputs = [(randn(3, 2, 16), randn(3, 1, 16), *rope.cos_sin(torch.randint(99, (3,)).to(DEVICE))) for _ in range(3)]
    results = [(rope(*each), activation(each[0])) for each in inputs]
    for each, (rotated, activated) in zip(inputs, results, strict=True):
        assert_close(rotated, native(rope, *each))
        assert_close(activated, native(activation, each[0]))


@pytest.mark.triton_only
def test_a_function_is_launched_only_while_its_kernel_is_loaded(monkeypatch):
    from modelzoo.platforms.triton import direct

    loaded, launched = weakref.WeakSet(), []

    class Compiled:
        function = packed_metadata = None
        run = staticmethod(lambda *_: launched.append(len(loaded)))

    class Kernel(SimpleNamespace):
        def __getitem__(self, grid):
            return lambda _: loaded.add(built := Compiled()) or built

    monkeypatch.setattr(direct, "_compiled", {})
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    for _ in range(2):
        direct.launch_directly(Kernel(fn=print, arg_names=["x"]), (1,), (torch.zeros(1),), {})
    assert launched == [1]


@pytest.mark.gpu
def test_launches_outlive_tritons_own_cache():
    from modelzoo.platforms.triton import norm as kernels

    norm, x = RMSNorm(64).cuda(), randn(1, 64)
    check(norm, x)
    for kernel in vars(kernels).values():
        getattr(kernel, "device_caches", {}).clear()
    gc.collect()
    check(norm, x)


@pytest.mark.gpu
def test_a_weight_on_the_host_is_still_refused():
    norm, x = RMSNorm(64).cuda(), randn(1, 64)
    check(norm, x)
    for _ in range(2):
        with pytest.raises(ValueError, match="cpu tensor"):
            norm.cpu()(x)


@pytest.mark.gpu
def test_a_launch_goes_to_the_current_stream():
    norm, x = RMSNorm(64).cuda(), randn(1, 64)
    check(norm, x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = norm(x)
    x.normal_()
    graph.replay()
    assert_close(out, native(norm, x))
