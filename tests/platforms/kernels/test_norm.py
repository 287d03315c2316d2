import pytest
import torch

from modelzoo.layers import Gemma3RMSNorm, GemmaRMSNorm, LayerNorm, RMSNorm
from tests.support import DEVICE, assert_close, native, noisy, randn

pytestmark = pytest.mark.also_on_cpu

NORMS = [RMSNorm, GemmaRMSNorm, Gemma3RMSNorm, LayerNorm]


def built(cls, width, dtype, **options):
    return noisy(cls(width, **options)).to(DEVICE, dtype)


@pytest.mark.parametrize("cls", NORMS)
@pytest.mark.parametrize("shape", [(1,), (77,), (3, 5, 130), (2, 4096), (2, 20001), (0, 64), (2, 0, 64)])
def test_shapes(cls, shape, dtype):
    norm, x = built(cls, shape[-1], dtype), randn(*shape, dtype=dtype) + 0.5
    assert_close(norm(x), native(norm, x))


@pytest.mark.parametrize("cls", NORMS)
def test_strided_inputs_give_the_bits_of_a_dense_copy(cls, dtype):
    norm, packed = built(cls, 32, dtype), randn(3, 5, 7, 32, dtype=dtype)
    views = [packed[:, :, :4], packed[0, :, 2:5], packed.transpose(1, 2), packed[:, :1].expand(3, 4, 7, 32)]
    for x in (*views, randn(32, 6, dtype=dtype).T, randn(6, 64, dtype=dtype)[:, ::2], packed[:, 0, 0]):
        assert torch.equal(norm(x), norm(x.contiguous()))
        assert_close(norm(x), native(norm, x))


@pytest.mark.parametrize("cls", [RMSNorm, GemmaRMSNorm])
@pytest.mark.parametrize("shape", [(5, 77), (2, 3, 64), (0, 77), (2, 20001)])
@pytest.mark.parametrize("terms", [2, 3])
def test_residual(cls, shape, terms, dtype):
    norm = built(cls, shape[-1], dtype)
    inputs = randn(*shape[:-1], terms, shape[-1], dtype=dtype).unbind(-2)
    kept = [tensor.clone() for tensor in inputs]
    (normed, total), expected = norm(*inputs), native(norm, *inputs)
    assert_close(normed, expected[0])
    assert torch.equal(total, expected[1])
    assert all(map(torch.equal, inputs, kept))


@pytest.mark.parametrize(
    "options",
    [
        {"var_hidden_size": 33},
        {"cast_x_before_out_mul": True},
        {"fp32_residual": True},
        {"has_weight": False},
        {"weight_dtype": torch.float32, "cast_x_before_out_mul": True},
        {"override_orig_dtype": torch.float16},
        {"override_orig_dtype": torch.float32, "fp32_residual": True, "var_hidden_size": 1, "eps": 0.5},
    ],
    ids=str,
)
def test_every_option(options, dtype):
    norm = noisy(RMSNorm(77, **{"weight_dtype": dtype, **options})).to(DEVICE)
    x, residual = randn(9, 77, dtype=dtype), randn(9, 77, dtype=torch.float32 if norm.fp32_residual else dtype)
    assert_close(norm(x), native(norm, x))
    assert_close(norm(x, residual, x), native(norm, x, residual, x))


@pytest.mark.parametrize("round_first", [False, True])
def test_rounding_order_is_the_references(round_first):
    norm, x = built(RMSNorm, 512, torch.float16, cast_x_before_out_mul=round_first), randn(8, 512, dtype=torch.float16)
    # The other order differs in about a quarter of the values.
    assert (norm(x) != native(norm, x)).float().mean() < 0.01


def test_sum_order():
    x, residual, addition = (torch.full((1, 8), value, device=DEVICE) for value in (1e8, -1e8, 1.0))
    assert RMSNorm(8).to(DEVICE)(x, residual, addition)[1].eq(1).all()


@pytest.mark.parametrize("options", [{"bias": False}, {"elementwise_affine": False}], ids=str)
def test_layer_norm_options(options, dtype):
    norm, x = built(LayerNorm, 77, dtype, **options), randn(4, 77, dtype=dtype) + 3
    assert_close(norm(x), native(norm, x))


@pytest.mark.parametrize("cls", NORMS)
@pytest.mark.parametrize("width", [40, 20001])
def test_out(cls, width, dtype):
    norm, x = built(cls, width, dtype), randn(3, width, dtype=dtype)
    expected = norm(x)
    for out in (torch.empty_like(x), randn(width, 3, dtype=dtype).T, x):
        assert norm(x, out=out) is out
        assert torch.equal(out, expected)


@pytest.mark.gpu
def test_offsets_past_32_bits():
    norm = built(RMSNorm, 256, torch.bfloat16)
    x = torch.empty(2**23 + 5, 256, dtype=torch.bfloat16, device=DEVICE).normal_()
    assert_close(norm(x)[-9:], native(norm, x[-9:]))


def test_a_bias_of_another_shape_never_reaches_the_kernel():
    norm = LayerNorm(8).to(DEVICE)
    norm.bias = torch.nn.Parameter(randn(1))
    assert norm.choose(randn(2, 8)) == ("forward_native", "the bias is not one value per feature")
