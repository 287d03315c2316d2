import pytest
import torch

from modelzoo.layers import Attention, PaddedBatch, PagedKVCache, RaggedBatch, TokenAttention
from tests.support import DEVICE, assert_close, native, packed_qkv, paged_batch


def by_definition(layer, q, k, v):
    """One sequence, a query and a head at a time."""
    out = torch.empty_like(q)
    for position in range(len(q)):
        seen = slice(max(0, position + 1 - (layer.sliding_window or len(q))), position + 1)
        for head in range(layer.num_heads):
            kv_head = head // (layer.num_heads // layer.num_kv_heads)
            scores = k[seen, kv_head] @ q[position, head] * layer.scale
            if layer.soft_cap:
                scores = layer.soft_cap * torch.tanh(scores / layer.soft_cap)
            out[position, head] = scores.softmax(0) @ v[seen, kv_head]
    return out


@pytest.fixture(params=["native", "default", "triton"])
def call(request):
    if request.param == "triton":
        request.getfixturevalue("kernels")
    return native if request.param == "native" else lambda layer, *args: layer(*args)


@pytest.mark.parametrize("cls", [Attention, TokenAttention])
@pytest.mark.parametrize("options", [{}, {"sliding_window": 4}, {"soft_cap": 1.0, "scale": 0.7}], ids=str)
@pytest.mark.parametrize("chunks", [[14], [5, 6, 3], [3] + [1] * 11], ids=["whole", "chunked", "decoded"])
def test_every_way_through_a_sequence_follows_the_definition(cls, options, chunks, call):
    layer = cls(4, 2, 16, **options)
    q, k, v = packed_qkv(layer, 14)
    expected = by_definition(layer, q, k, v)
    assert_close(call(layer, q[None], k[None], v[None])[0], expected)

    cache = PagedKVCache([layer], 6, 4, device=DEVICE)
    cache[layer].keys.fill_(torch.nan)
    cache[layer].values.fill_(torch.nan)
    batch, done = RaggedBatch(cache, 16, 1, 16), 0
    for size in chunks:
        batch.clear()
        batch.insert_sequence([0] * size, [[4, 0, 3, 1]], cached_length=done)
        batch.finalize()
        rows, done = slice(done, done + size), done + size
        assert_close(call(layer, q[rows], k[rows], v[rows], batch), expected[rows])


def test_padding_rows_leave_the_last_slot_alone(call):
    layer = Attention(2, 1, 16)
    batch = paged_batch(layer, [(0, 3)], torch.float32, pad_to=4)
    call(layer, *packed_qkv(layer, 4), batch)
    assert batch.cache[layer].keys.isfinite().all(-1).sum() == 3


@pytest.mark.parametrize("cls", [Attention, TokenAttention])
def test_gradients_with_padding_are_finite_and_the_references(cls, triton_platform):
    layer, plain = cls(4, 2, 16, sliding_window=3), Attention(4, 2, 16, sliding_window=3)
    inputs = [tensor.clone().requires_grad_() for tensor in packed_qkv(layer, 2, 6)]
    batch = PaddedBatch(torch.tensor([[-1, -1, 0, 0, 0, 0], [0, 0, 1, 1, 1, -1]], device=DEVICE))
    outputs = layer(*inputs, batch), native(plain, *inputs, batch)
    assert_close(*(torch.autograd.grad(out.square().sum(), inputs) for out in outputs))


@pytest.mark.parametrize("cls", [Attention, TokenAttention])
def test_dropout_applies_in_training_only(cls, kernels):
    layer = cls(2, 1, 16, dropout=0.5)
    inputs = packed_qkv(layer, 1, 9)
    assert not torch.equal(layer(*inputs), layer(*inputs))
    assert_close(layer.eval()(*inputs), cls(2, 1, 16)(*inputs))


def test_bad_inputs(call):
    layer = Attention(2, 1, 16)
    q, k, v = packed_qkv(layer, 3)
    batch = paged_batch(layer, [(0, 3)], torch.float32)
    with pytest.raises(ValueError, match="With no RaggedBatch"):
        call(layer, q, k, v)
    with pytest.raises(ValueError, match=r"k must have shape \(3, 1, 16\)"):
        call(layer, q, k[:2], v, batch)
    with pytest.raises(ValueError, match="not among the layers"):
        call(Attention(2, 1, 16), q, k, v, batch)
    batch.clear()
    with pytest.raises(ValueError, match="finalize"):
        call(layer, q, k, v, batch)
    with pytest.raises(ValueError, match="multiple of num_kv_heads"):
        Attention(3, 2, 16)


@pytest.mark.parametrize("window", [None, 5])
def test_the_native_path_takes_a_long_prompt_in_slices(window, monkeypatch):
    layer = Attention(2, 1, 16, sliding_window=window, soft_cap=2.0)
    calls = [(*packed_qkv(layer, 24), paged_batch(layer, [(9, 23), (3, 1)], torch.float32)), packed_qkv(layer, 2, 17)]
    whole = [native(layer, *arguments) for arguments in calls]
    sizes, softmax = [], torch.Tensor.softmax
    monkeypatch.setattr("modelzoo.layers.attention.dense._SCORES_PER_SLICE", 300)
    monkeypatch.setattr(
        torch.Tensor, "softmax", lambda scores, dim: sizes.append(scores.numel()) or softmax(scores, dim)
    )
    for arguments, expected in zip(calls, whole, strict=True):
        assert_close(native(layer, *arguments), expected)
    assert max(sizes) <= 300
