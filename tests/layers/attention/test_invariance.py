"""Lone layers, and the PyTorch operators between them, give a row the same bits in any batch."""

import pytest
import torch
import torch.nn.functional as F

from modelzoo import layers
from modelzoo.layers.logits import Logprobs
from modelzoo.platforms import batch_invariant
from tests.support import DEVICE, TOLERANCE, noisy, randn, threads

WIDTH = 1000
ROWS = (slice(0, 1), slice(7, 8), slice(3, 6), slice(1, 18), slice(5, 70), slice(2, 299))
LAYERS = {
    "RMSNorm": lambda: layers.RMSNorm(WIDTH),
    "GemmaRMSNorm": lambda: layers.GemmaRMSNorm(WIDTH),
    "LayerNorm": lambda: layers.LayerNorm(WIDTH),
    "Linear": lambda: layers.Linear(WIDTH, 4096),
    "Linear, odd": lambda: layers.Linear(WIDTH, 333),
    "nn.Linear": lambda: torch.nn.Linear(WIDTH, 1, bias=False),
    "GatedMLP": lambda: layers.GatedMLP(WIDTH, 75, "gelu_tanh"),
    "MLP": lambda: layers.MLP(WIDTH, 75),
    "MoE": lambda: layers.MoE(WIDTH, 40, 12, 3, shared_intermediate_size=24),
}
FUNCTIONS = {
    "logprobs": lambda x: Logprobs()(x)[0],
    "mean": lambda x: x.mean(-1, keepdim=True),
    "sum": lambda x: torch.sum(x, dim=1),
    "matmul": lambda x: x @ torch.linspace(-1, 1, 5 * WIDTH, device=DEVICE).view(WIDTH, 5).to(x.dtype),
    "elementwise": lambda x: F.silu(F.gelu(x[:, :1] * 3)).sigmoid() ** 1.7,
    "in place": lambda x: [y := x[:, :3] * 2, F.silu(y, inplace=True)][0],
    "unrouted": lambda x: (x[:, :1].float() * 9).cos().tanh().exp().sin().erf(),
}


def assert_rows_alike(function, x):
    with torch.no_grad(), threads(3):
        ordinary = function(x).float()
        with batch_invariant():
            whole = function(x)
            for rows in ROWS:
                assert torch.equal(function(x[rows]), whole[rows]), rows
                assert torch.equal(function(x[rows].clone()), whole[rows]), rows
    # A row or two may choose other experts.
    assert (whole - ordinary).abs().median() <= 2 * TOLERANCE[x.dtype] * ordinary.abs().mean()


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("name", [*LAYERS, *FUNCTIONS])
def test_any_rows_of_a_batch(name, dtype):
    function = FUNCTIONS.get(name) or noisy(LAYERS[name](), 0.02).to(DEVICE, dtype)
    assert_rows_alike(function, randn(300, WIDTH + 1, dtype=dtype)[:, 1:])


@pytest.mark.parametrize("inputs", [64, 72, 128, 256])
def test_a_bias_where_one_tile_may_span_all_the_inputs(inputs):
    layer = noisy(layers.Linear(inputs, 16384)).to(DEVICE, torch.bfloat16)
    assert_rows_alike(layer, randn(300, inputs, dtype=torch.bfloat16))


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize(("heads", "head_dim", "window"), [(7, 64, None), (2, 128, 70), (1, 80, None), (20, 256, 9)])
@torch.no_grad()
def test_attention_with_no_cache(heads, head_dim, window, dtype):
    layer = layers.Attention(2 * heads, 2, head_dim, sliding_window=window)
    q, k, v = randn(3, 150, 2 * heads + 4, head_dim, dtype=dtype).split([2 * heads, 2, 2], 2)
    with batch_invariant():
        whole = layer(q, k, v)
        for length in (1, 64, 97):
            assert torch.equal(layer(*(x[1:2, :length] for x in (q, k, v))), whole[1:2, :length])
    torch.testing.assert_close(whole, layer(q, k, v), atol=2 * TOLERANCE[dtype], rtol=2 * TOLERANCE[dtype])


def test_other_uses_of_the_operators_are_left_alone():
    x, whole = randn(3, 4), torch.arange(12, device=DEVICE).view(3, 4)
    calls = (x.sum, lambda: x.mean(0), lambda: x.sum((0, 1)), lambda: whole.sum(-1), lambda: x.double() @ x.T.double())
    expected = [call() for call in calls]
    with batch_invariant():
        torch.testing.assert_close([call() for call in calls], expected, atol=0, rtol=0)
        with pytest.raises(RuntimeError, match="type"):
            F.linear(x, x.half())
