import pytest
import torch
import torch.nn.functional as F

from modelzoo.layers.activation import activate
from modelzoo.layers.activation import gated as gated_activation
from modelzoo.platforms import batch_invariant, current_platform
from modelzoo.platforms.fused import Epilogue, Norm
from tests.support import ON_GPU, assert_close, randn

pytestmark = pytest.mark.also_on_cpu


def normed(x, norm):
    x = x - x.mean(-1, keepdim=True) * norm.center
    x = F.rms_norm(x, x.shape[-1:], norm.weight.float() + norm.weight_offset, norm.eps)
    return x if norm.bias is None else x + norm.bias


def expected(x, weight, bias=None, norm=None, activation=None, gated=False, soft_cap=None, gate=None, residual=None):
    x = x.float() if norm is None else normed(x.float(), norm)
    y = F.linear(x, weight.float(), None if bias is None else bias.float())
    if activation is not None:
        y = (gated_activation if gated else activate)(y, activation)
    y = y if soft_cap is None else soft_cap * torch.tanh(y / soft_cap)
    y = y if gate is None else y * gate.sigmoid()
    return y if residual is None else y + residual


def matmul(x, weight, bias=None, norm=None, **epilogue):
    return current_platform().fused_kernels().matmul(x, weight, bias, norm, Epilogue(**epilogue))


def check(x, weight, **options):
    actual = matmul(x, weight, **options)
    truth = expected(x, weight, **options)
    # Rounding the normed input is an error in proportion to a whole row, not to each output.
    scale = truth.abs().max().clamp(min=1)
    assert actual.dtype == x.dtype
    assert_close(actual.float() / scale, truth / scale, x.dtype)


@pytest.mark.parametrize("rows", [1, 3, 32, 33, 129])
@pytest.mark.parametrize("variant", ["qkv", "gated", "layer norm", "shared expert", "down", "head"])
def test_each_beginning_and_ending(dtype, rows, variant):
    inputs, outputs = 300, 22

    def new(*shape):
        return randn(*shape, dtype=dtype)

    options = {
        "qkv": {"norm": Norm(new(inputs), 0.5), "bias": new(outputs)},
        "gated": {"norm": Norm(new(inputs), 1e-6, 1.0), "bias": new(outputs), "activation": "silu", "gated": True},
        "layer norm": {"norm": Norm(new(inputs), 1e-5, center=True, bias=new(inputs)), "activation": "gelu_tanh"},
        "shared expert": {"gate": randn(rows, 1), "residual": new(rows, outputs)},
        "down": {"residual": new(rows, outputs)},
        "head": {"soft_cap": 1.5},
    }[variant]
    check(new(rows, inputs) + 1, new(outputs, inputs) / inputs**0.5, **options)


@pytest.mark.triton_only
@pytest.mark.parametrize("rows", [2, 8])
def test_a_few_rows_meet_intels_smallest_dot(rows):
    check(randn(rows, 64, dtype=torch.half), randn(20, 64, dtype=torch.half))


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (7, 3), (2304, 5), (14336, 17)])
def test_odd_and_long_shapes(rows, inputs, outputs):
    x, weight = randn(rows, inputs, dtype=torch.float16), randn(outputs, inputs, dtype=torch.float16)
    check(x, weight, norm=Norm(randn(inputs) / inputs**0.5, 1e-6))


def test_large_activations_do_not_overflow_before_the_norm():
    for rows in (1, 2):
        x = torch.full_like(randn(rows, 64, dtype=torch.float16), 6e4)
        check(x, randn(8, 64, dtype=torch.float16), norm=Norm(randn(64, dtype=torch.float16) + 5, 1e-6))


@pytest.mark.parametrize("rows", [1, 8, 16, 32])
def test_a_matrix_with_enough_lines_for_the_widest_tiles(rows):
    inputs = 1000 if ON_GPU else 16
    weight = randn(9001 if ON_GPU or rows == 32 else 40, inputs, dtype=torch.float16) / inputs**0.5
    check(randn(rows, inputs, dtype=torch.float16), weight)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 2])
def test_a_matrix_of_more_than_two_to_the_31_values(rows):
    weight = torch.zeros(1 << 18 | 3, 1 << 13, dtype=torch.bfloat16, device="cuda")
    weight[-1] = 1
    out = current_platform().fused_kernels().matmul(weight.new_ones(rows, 1 << 13), weight)
    assert out[:, -1].tolist() == [1 << 13] * rows and not out[:, :-1].any()


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(250, 72, 128), (1130, 200, 248), (256, 70, 128), (256, 64, 250)]
)
def test_many_gated_rows(hopper_tiles, rows, inputs, outputs):
    """The last two shapes are not aligned for the copy engine."""
    x, weight = randn(rows, inputs, dtype=torch.float16), randn(2 * outputs, inputs, dtype=torch.float16)
    check(x, weight / inputs**0.5, activation="gelu_tanh", gated=True)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(0, 8, 8), (1, 264, 24), (70, 70, 33), (250, 72, 300)])
def test_batch_invariant_products(hopper_tiles, rows, inputs, outputs):
    x, weight, bias = (randn(*shape, dtype=torch.float16) for shape in ((rows, inputs), (outputs, inputs), (outputs,)))
    with batch_invariant():
        out = current_platform().fused_kernels().matmul(x, weight, bias)
    assert_close(out, torch.addmm(bias.float(), x.float(), weight.float().T).half())


def test_the_residual_is_left_alone_unless_it_is_given_up():
    x, weight, residual = randn(40, 8), randn(4, 8), randn(40, 4)
    before = residual.clone()
    kept = matmul(x, weight, residual=residual)
    assert torch.equal(residual, before)
    assert_close(matmul(x, weight, residual=residual, consumes_residual=True), kept)


def test_mismatched_shapes_are_refused():
    for options in ({"bias": randn(3)}, {"residual": randn(1, 5)}, {"norm": Norm(randn(7), 1e-6)}):
        with pytest.raises(ValueError, match=r"needs|The norm has width 7"):
            matmul(randn(1, 8), randn(4, 8), **options)
    with pytest.raises(ValueError, match="needs"):
        matmul(randn(1, 8), randn(4, 9))
