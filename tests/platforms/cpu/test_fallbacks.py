"""The kernels read raw memory, so whatever that would miss runs native."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from modelzoo.layers import GatedMLP, LayerNorm, Linear, RMSNorm, SiluAndMul
from tests.support import assert_close, native, noisy


@pytest.fixture
def layers():
    """With a call behind them, which a later one might repeat."""
    layers = torch.nn.Sequential(noisy(RMSNorm(16)), GatedMLP(16, 24))
    layers(torch.randn(2, 16))
    return layers


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace",
    [
        lambda layers, x: torch.jit.trace(layers, x),
        lambda layers, x: make_fx(layers)(x),
        lambda layers, x: torch.export.export(layers, (x,)).module(),
        lambda layers, x: torch.compile(layers, backend="eager", fullgraph=True),
    ],
    ids=["jit", "make_fx", "export", "compile"],
)
def test_tracers_see_the_arithmetic(layers, trace):
    traced, x = trace(layers, torch.randn(2, 16)), torch.randn(2, 16)
    assert_close(traced(x), native(layers, x))


def test_modes_see_it_too(layers):
    with FlopCounterMode(display=False) as counter:
        layers(torch.randn(2, 16))
    assert counter.get_total_flops() == 2 * 2 * 3 * 16 * 24
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert layers(torch.empty(2, 16)).shape == (2, 16)


def test_autocast(layers):
    x = torch.randn(2, 16)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(layers(x), native(layers, x))


def test_a_view_whose_memory_holds_other_values(layers):
    x = torch.randn(2, 16, dtype=torch.complex64).conj().imag
    assert x.is_neg()
    assert_close(layers(x), native(layers, x))


def test_a_tensor_subclass_keeps_its_behaviour():
    class Tagged(torch.Tensor):
        pass

    assert type(SiluAndMul()(torch.randn(2, 8).as_subclass(Tagged))) is Tagged


@pytest.mark.parametrize("layer", [RMSNorm(16), LayerNorm(16), Linear(16, 4)], ids=str)
def test_weights_with_no_memory_are_not_read(layer):
    assert "not a plain one" in layer.to("meta").choose(torch.randn(2, 16))[1]


def test_a_transposed_weight_and_a_wrong_width():
    layer, x = Linear(16, 16), torch.randn(2, 16)
    layer.weight.data = layer.weight.data.T
    assert_close(layer(x), native(layer, x))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        Linear(15, 4)(x)
