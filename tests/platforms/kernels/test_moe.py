import pytest
import torch

from modelzoo.layers import Experts, MoE, TopKRouter
from tests.support import DEVICE, ON_GPU, assert_close, assert_same_gradients, native, randn

pytestmark = pytest.mark.also_on_cpu


def routed(tokens, experts, top_k):
    return randn(tokens, top_k).sigmoid(), randn(tokens, experts).topk(top_k).indices


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(9, 60, 4), (3, 128, 8), (2, 3, 3), (1, 1, 1), (0, 8, 2)])
def test_router(tokens, experts, top_k, renormalize, dtype):
    router, logits = TopKRouter(top_k, renormalize), randn(tokens, experts + 1, dtype=dtype)[:, 1:]
    assert_close(router(logits), native(router, logits))
    assert_same_gradients(router, logits)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_router_ties_and_nan():
    weights, chosen = TopKRouter(2)(torch.tensor([[0, 1, 1, 1, 0], [torch.nan] * 5], device=DEVICE))
    assert chosen.tolist() == [[1, 2], [0, 1]]
    assert weights[1].isnan().all()


# These reach the kernel for a few pairs, and the grouped one with each of its tilings. The interpreter has one.
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"), [(1, 4, 3), (2, 17, 2), (9, 5, 2), (50, 6, 2), *[(400, 3, 2)] * ON_GPU, (0, 4, 2)]
)
@pytest.mark.parametrize(("hidden", "width", "activation"), [(72, 40, "silu"), (33, 131, "gelu_new")])
def test_experts(tokens, experts, top_k, hidden, width, activation, dtype):
    layer = Experts(experts, hidden, width, activation).to(DEVICE, dtype)
    x, (weights, chosen) = randn(tokens, hidden + 8, dtype=dtype)[:, 8:], routed(tokens, experts, top_k)
    assert_close(layer(x, weights, chosen), native(layer, x, weights, chosen))
    if tokens:
        assert_same_gradients(layer, x, weights, extra=[chosen])


@pytest.mark.parametrize(("hidden", "width"), [(72, 136), (33, 40)])
def test_many_rows_through_the_copy_engine(hopper_tiles, hidden, width, dtype):
    layer, x = Experts(3, hidden, width).to(DEVICE, dtype), randn(230, hidden, dtype=dtype)
    # The experts' last tiles have 102, 65 and 37 rows, on both sides of half a tile.
    weights, chosen = randn(230, 2).sigmoid(), torch.tensor([[0, 1]] * 193 + [[2, 0]] * 37, device=DEVICE)
    assert_close(layer(x, weights, chosen), native(layer, x, weights, chosen))
    assert_same_gradients(layer, x, weights, extra=[chosen])


@pytest.mark.parametrize("tokens", [1, 520])
def test_dropped_repeated_and_unused_choices(tokens):
    layer, x = Experts(5, 16, 16).to(DEVICE), randn(tokens, 16)
    weights, chosen = randn(tokens, 4), torch.tensor([3, -1, 3, 5], device=DEVICE).expand(tokens, 4)
    assert_close(layer(x, weights, chosen), layer(x, weights[:, [0]] + weights[:, [2]], chosen[:, :1]))
    assert_close(layer(x, weights, chosen), native(layer, x, weights, chosen))
    assert_same_gradients(layer, x, weights, extra=[chosen])


def test_the_whole_layer_and_its_second_gradient():
    layer, x = MoE(24, 16, 4, 2, renormalize=True, shared_intermediate_size=8).to(DEVICE), randn(2, 3, 24)
    assert_close(layer(x), native(layer, x))
    assert_same_gradients(layer, x, order=2)


@pytest.mark.triton_only
def test_under_autocast():
    layer, x, choices = Experts(4, 32, 16).to(DEVICE), randn(9, 32), routed(9, 4, 2)
    with torch.autocast(DEVICE.type, torch.float16):
        assert_close(layer(x, *choices), native(layer, x, *choices), torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 3, 64, 2048])
def test_a_published_shape_never_waits_for_the_device(tokens):
    with DEVICE:
        layer = MoE(2048, 1408, 60, 4, shared_intermediate_size=5632).bfloat16()
    x = randn(tokens, 2048, dtype=torch.bfloat16)
    expected = native(layer, x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = layer(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(actual, expected)


@pytest.mark.gpu
def test_stacks_past_32_bit_offsets():
    with DEVICE:
        layer = Experts(66, 4096, 4096).bfloat16()
    for tokens in (1, 40):
        inputs = randn(tokens, 4096, dtype=torch.bfloat16), randn(tokens, 1), torch.full((tokens, 1), 65, device=DEVICE)
        assert_close(layer(*inputs), native(layer, *inputs))
