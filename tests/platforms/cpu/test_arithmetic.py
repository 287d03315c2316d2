"""The conversions and functions that the CPU kernels build from integer and fp32 instructions."""

import pytest
import torch
import torch.nn.functional as F

from modelzoo.layers import Attention, Linear, PagedKVCache, RaggedBatch
from modelzoo.platforms import cpu, strict
from modelzoo.platforms.cpu import tall_matmul
from modelzoo.platforms.cpu.outer_product import outer_product
from modelzoo.platforms.fused import Epilogue
from tests.support import assert_close, native

SIXTEEN_BITS = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def converted(x, dtype):
    return cpu.kernels.finished(x, Epilogue(), dtype=dtype)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


def assert_same_values(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)
    assert torch.equal(actual.nan_to_num().signbit(), expected.nan_to_num().signbit())


@SIXTEEN_BITS
def test_every_16_bit_value_widens_exactly(dtype):
    assert_same_values(converted(every_value(dtype), torch.float32), every_value(dtype).float())


@SIXTEEN_BITS
def test_narrowing_rounds_as_pytorch_does(dtype):
    exact = every_value(dtype).double()
    ties = ((exact[1:] + exact[:-1]) / 2).float()
    anything = torch.randint(-(2**31), 2**31, (100_003,), dtype=torch.int32).view(torch.float32)
    x = torch.cat((exact.float(), ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties), anything))
    x = torch.cat((x, torch.tensor([65519.99, 65520.0, 3.4e38])))
    assert_same_values(converted(x, dtype), x.to(dtype))


@pytest.mark.parametrize(
    ("activation", "cap", "truth"),
    [
        ("silu", None, F.silu),
        ("gelu", None, F.gelu),
        ("gelu_tanh", None, lambda x: F.gelu(x, approximate="tanh")),
        (None, 1.0, torch.tanh),
        (None, 1e5, lambda x: 1e5 * torch.tanh(x / 1e5)),
    ],
)
def test_functions_are_as_good_as_fp32(activation, cap, truth):
    x = torch.cat((torch.linspace(-100, 100, 200_001), torch.tensor([-3e38, 3e38, torch.nan])))
    actual = cpu.kernels.finished(x, Epilogue(activation, soft_cap=cap))
    torch.testing.assert_close(actual.double(), truth(x.double()), atol=5e-7, rtol=1e-6, equal_nan=True)


@SIXTEEN_BITS
@pytest.mark.parametrize("features", [(), ("avx512_bf16",), ("amx_bf16", "amx_fp16")], ids=str)
@pytest.mark.parametrize("rows", [1, 9, 29, 32, 129])
def test_each_kind_of_processor_gets_the_same_product(monkeypatch, dtype, features, rows):
    monkeypatch.setattr(cpu, "has_feature", features.__contains__)
    monkeypatch.setattr(tall_matmul, "_MIN_LINES", 0)
    layer, x = Linear(70, 100, dtype=dtype), torch.randn(1, rows, 70).to(dtype)
    with strict():
        assert_close(layer(x), native(layer, x))


@SIXTEEN_BITS
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 1, 1), (16, 0, 3), (33, 31, 5), (129, 512, 96), (300, 1100, 205), (40, 8, 0)]
)
def test_outer_products_are_exact_on_small_integers(dtype, rows, inputs, outputs):
    """Sizes on either side of a tile, a chunk, a block and a group. An infinity stays in its own row or column."""
    x, weight = (torch.randint(1, 9, (count, inputs)).to(dtype) for count in (rows, outputs))
    x[-1:, -1:] = weight[-1:, :1] = torch.inf
    assert torch.equal(outer_product(x, weight), x.float() @ weight.float().T)


@pytest.mark.parametrize("has_amx", [False, True])
def test_a_long_prompt_after_a_cached_one(monkeypatch, has_amx):
    monkeypatch.setattr(cpu, "has_feature", lambda _: has_amx)
    layer = Attention(4, 2, 16, sliding_window=300)
    batch = RaggedBatch(PagedKVCache([layer], 40, 16, device="cpu", dtype=torch.bfloat16), 600, 1, 640)
    batch.insert_sequence([0] * 600, [range(40)], cached_length=40)
    batch.finalize()
    batch.cache[layer].keys.normal_(), batch.cache[layer].values.normal_()
    q, k, v = torch.randn(600, 8, 16).bfloat16().split([4, 2, 2], 1)
    assert_close(layer(q, k, v, batch), native(layer, q, k, v, batch))
