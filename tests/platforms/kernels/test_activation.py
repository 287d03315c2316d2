import pytest
import torch

from modelzoo.layers import GeluAndMul, SiluAndMul
from tests.support import DEVICE, assert_close, native, randn

pytestmark = pytest.mark.also_on_cpu

ACTIVATIONS = pytest.mark.parametrize("layer", [SiluAndMul(), GeluAndMul(), GeluAndMul("tanh")], ids=str)


@ACTIVATIONS
@pytest.mark.parametrize("shape", [(2,), (3, 154), (2, 3, 2 * 2051), (0, 64)])
def test_shapes(layer, shape, dtype):
    x = 2 * randn(*shape, dtype=dtype)
    assert_close(layer(x), native(layer, x))


@ACTIVATIONS
def test_strided(layer, dtype):
    for x in (randn(5, 100, dtype=dtype)[:, 3:69], randn(66, 5, dtype=dtype).T):
        assert_close(layer(x), native(layer, x))


@ACTIVATIONS
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_extreme_gates(layer):
    x = torch.tensor([[-1e4, -100, 0, 100, 1e4, 1, 1, 1, 1, 1]], device=DEVICE)
    assert_close(layer(x), native(layer, x))


@pytest.mark.gpu
def test_offsets_past_32_bits():
    x = torch.empty(2**18 + 3, 8192, dtype=torch.bfloat16, device=DEVICE).normal_()
    assert_close(SiluAndMul()(x)[-5:], native(SiluAndMul(), x[-5:]))
