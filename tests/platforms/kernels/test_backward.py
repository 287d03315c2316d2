import pytest
import torch

from modelzoo.layers import (
    Attention,
    GeluAndMul,
    Gemma3RMSNorm,
    GemmaRMSNorm,
    LayerNorm,
    PaddedBatch,
    RMSNorm,
    RotaryEmbedding,
    SiluAndMul,
)
from modelzoo.layers.logits import Logprobs
from modelzoo.platforms import strict
from tests.support import DEVICE, assert_same_gradients, noisy, packed_qkv, randn


@pytest.mark.parametrize("cls", [RMSNorm, GemmaRMSNorm, Gemma3RMSNorm, LayerNorm])
@pytest.mark.parametrize("shape", [(77,), (300, 5, 13), (3, 4096), (0, 8)])
def test_norms(cls, shape, dtype):
    strided = randn(*shape[:-1], 2, shape[-1], dtype=dtype)[..., 0, :]
    assert_same_gradients(noisy(cls(shape[-1])).to(DEVICE, dtype), strided)


@pytest.mark.parametrize("terms", [2, 3])
@pytest.mark.parametrize(
    "options",
    [{"cast_x_before_out_mul": True}, {"var_hidden_size": 9, "fp32_residual": True}, {"has_weight": False}],
    ids=str,
)
def test_residual_norms(options, terms, dtype):
    assert_same_gradients(noisy(RMSNorm(77, **options)).to(DEVICE, dtype), *randn(terms, 5, 77, dtype=dtype))


@pytest.mark.parametrize("layer", [SiluAndMul(), GeluAndMul(), GeluAndMul("tanh")], ids=str)
@pytest.mark.parametrize("rows", [0, 3])
def test_activations(layer, rows, dtype):
    assert_same_gradients(layer, 2 * randn(rows, 2100, dtype=dtype)[:, 2:])


@pytest.mark.parametrize("options", [{}, {"interleaved": True, "rotary_dim": 12}], ids=str)
def test_rope(options, dtype):
    rope = RotaryEmbedding(40, **options)
    q, k = randn(2, 5, 4, 40, dtype=dtype).split([3, 1], -2)
    assert_same_gradients(rope, q, k, extra=rope.cos_sin(torch.arange(5, device=DEVICE)[None]))


@pytest.mark.parametrize("rows", [0, 4])
def test_logprobs(rows, dtype):
    for targets in (None, torch.randint(5001, (rows,), device=DEVICE)):
        assert_same_gradients(Logprobs(), 4 * randn(rows, 5001, dtype=dtype), extra=[targets])


@pytest.mark.parametrize(
    ("shape", "options"),
    [((4, 2, 40), {}), ((2, 1, 128), {"sliding_window": 70}), ((2, 2, 256), {"soft_cap": 1.0, "sliding_window": 3})],
    ids=str,
)
@pytest.mark.parametrize("padded", [False, True])
def test_attention(shape, options, padded, dtype):
    layer, rows = Attention(*shape, **options), [[-1] * 70 + [0] * 80, [0] * 30 + [1] * 110 + [-1] * 10]
    batch = PaddedBatch(torch.tensor(rows, device=DEVICE, dtype=torch.int32)) if padded else None
    assert_same_gradients(layer, *packed_qkv(layer, 2, 150, dtype=dtype), extra=[batch])


def test_gradients_of_gradients():
    x, rope, attention = randn(3, 16), RotaryEmbedding(16), Attention(2, 1, 16, soft_cap=2.0)
    for layer, inputs, extra in (
        (RMSNorm(16), (x, x + 1), ()),
        (LayerNorm(16), (x,), ()),
        (GeluAndMul(), (x,), ()),
        (Logprobs(), (x,), ()),
        (attention, packed_qkv(attention, 1, 5), ()),
    ):
        assert_same_gradients(noisy(layer).to(DEVICE), *inputs, extra=extra, order=2)
    with torch.enable_grad():
        q = x[:, None].requires_grad_()
        rotated, _ = rope(q, q, *rope.cos_sin(torch.arange(3, device=DEVICE)))
        (first,) = torch.autograd.grad(rotated.square().sum(), q, create_graph=True)
        torch.testing.assert_close(torch.autograd.grad(first.sum(), q)[0], torch.full_like(q, 2))


def test_what_the_backward_kernels_lack_runs_native():
    rope, wide = RotaryEmbedding(8), RMSNorm(20000).to(DEVICE)
    with strict(False):
        assert_same_gradients(rope, randn(3, 1, 8), randn(3, 1, 8), randn(3, 4), randn(3, 4))
        assert_same_gradients(wide, randn(2, 20000))
