import random

import pytest
import torch

from modelzoo.layers import Attention, CacheWrite, PaddedBatch, PagedKVCache, RaggedBatch
from modelzoo.platforms import strict
from tests.support import DEVICE, ON_GPU, assert_close, native, packed_qkv, paged_batch, randn

pytestmark = pytest.mark.also_on_cpu

DECODE = [(0, 1), (15, 1), (16, 1), (150, 1)]
MIXED = [(70, 1), (3, 1), (0, 37), (45, 140), (9, 1), (130, 2)]


def check_paged(layer, spans, dtype, **layout):
    batch = paged_batch(layer, spans, dtype, **layout)
    q, k, v = packed_qkv(layer, len(batch.token_ids), dtype=dtype)
    stored = batch.cache[layer]
    before = stored.keys.clone(), stored.values.clone()
    actual = layer(q, k, v, batch)
    written = stored.keys, stored.values
    stored.keys, stored.values = before
    assert_close(actual, native(layer, q, k, v, batch))
    torch.testing.assert_close(written, (stored.keys, stored.values), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("spans", [DECODE, MIXED], ids=["decode", "mixed"])
@pytest.mark.parametrize(
    "shape",
    [(2, 2, 16), (6, 2, 64), (3, 1, 80), (2, 1, 128), (2, 1, 256), (1, 1, 18), (12, 1, 32), (16, 1, 16)],
    ids=lambda shape: str(shape),
)
def test_head_shapes(shape, spans, dtype):
    check_paged(Attention(*shape), spans, dtype)


def test_more_heads_in_a_group_than_one_tile_holds(dtype):
    check_paged(Attention(19, 1, 16), DECODE, dtype)


@pytest.mark.parametrize(
    "options",
    [
        {"sliding_window": 1},
        {"sliding_window": 4},
        {"sliding_window": 100},
        {"soft_cap": 1.0, "scale": 0.4},
        {"soft_cap": 50.0},
    ],
    ids=str,
)
def test_options(options, dtype):
    check_paged(Attention(2, 1, 32, **options), MIXED, dtype)


FRESH = [(5, 1), (20, 30), (0, 200), (0, 1), (0, 131)]


@pytest.mark.parametrize(
    ("head_dim", "options"),
    [(64, {}), (128, {"sliding_window": 150}), (256, {"soft_cap": 50.0}), (80, {}), (32, {"scale": -1.0})],
    ids=str,
)
def test_sequences_with_nothing_cached_read_the_steps_own_keys(hopper_tiles, head_dim, options, dtype):
    layer = Attention(4, 2, head_dim, **options)
    check_paged(layer, FRESH, dtype)
    q, k, v = packed_qkv(layer, 2, 140, dtype=dtype)
    assert_close(layer(q, k, v), native(layer, q, k, v))


def test_attention_sees_what_a_changed_cache_write_stored():
    layer = Attention(2, 1, 32)
    layer.cache_write.register_forward_pre_hook(lambda _, args: (args[0].round(), args[1].round(), *args[2:]))
    check_paged(layer, FRESH, torch.float32)


def test_attention_sees_what_a_cache_write_patched_onto_the_class_stored(monkeypatch):
    write = CacheWrite.forward_native
    monkeypatch.setattr(
        CacheWrite, "forward_native", lambda self, k, v, *rest: write(self, k.round(), v.round(), *rest)
    )
    with strict(False):
        check_paged(Attention(2, 1, 32), FRESH, torch.float32)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("soft_cap", [50.0, 1e5])
@pytest.mark.triton_only
def test_scores_far_from_the_cap(soft_cap):
    layer = Attention(1, 1, 16, soft_cap=soft_cap)
    for size in (0.1, 100):
        q, k, v = packed_qkv(layer, 1, 70, dtype=torch.float16)
        assert_close(layer(q * size, k * size, v), native(layer, q * size, k * size, v))


def test_window_wider_than_several_tiles(dtype):
    check_paged(Attention(1, 1, 32, sliding_window=300), [(700, 1), (290, 260)], dtype)


@pytest.mark.parametrize("block_size", [1, 7, 256])
def test_block_sizes(block_size, dtype):
    check_paged(Attention(2, 1, 32), MIXED, dtype, block_size=block_size)


@pytest.mark.parametrize(("spans", "pad_to"), [(DECODE[:3], 4), (DECODE[:1], 8), (MIXED[:3], 48), ([], None), ([], 2)])
def test_padding_rows_write_nothing_and_give_zeros(spans, pad_to, dtype):
    check_paged(Attention(2, 1, 32), spans, dtype, pad_to=pad_to)


def test_batch_large_enough_to_need_no_split(dtype):
    check_paged(Attention(8, 8, 16), [(index, 1) for index in range(150 if ON_GPU else 9)], dtype)


@pytest.mark.parametrize("options", [{}, {"sliding_window": 20, "soft_cap": 2.0}], ids=str)
@pytest.mark.parametrize("tokens", [(2, 150), (3, 1), (0, 4), (2, 0)])
@pytest.mark.triton_only
def test_dense(tokens, options, dtype):
    layer = Attention(2, 1, 40, **options)
    q, k, v = packed_qkv(layer, *tokens, dtype=dtype)
    assert_close(layer(q, k, v), native(layer, q, k, v))


@pytest.mark.parametrize("options", [{}, {"sliding_window": 20}], ids=str)
def test_dense_with_padding_and_documents(options, dtype):
    layer = Attention(2, 1, 32, **options)
    rows = [[-1] * 70 + [0] * 70, [0] * 5 + [-1] * 135, [0] * 30 + [1] * 100 + [2] * 10, [-1] * 140]
    batch = PaddedBatch(torch.tensor(rows, device=DEVICE, dtype=torch.int32))
    q, k, v = packed_qkv(layer, 4, 140, dtype=dtype)
    assert_close(layer(q, k, v, batch), native(layer, q, k, v, batch))


@pytest.mark.parametrize("seed", range(20 if ON_GPU else 4))
def test_random_batches(seed):
    rng = random.Random(seed)
    layer = Attention(2, 1, 32, sliding_window=rng.choice([None, 100]))
    longest = 3000 if ON_GPU else 200
    spans = [(rng.randrange(longest), rng.choice([1, 1, rng.randint(2, longest)])) for _ in range(rng.randint(1, 5))]
    check_paged(layer, spans, torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(32, 8, 128), (32, 8, 64), (8, 4, 256)], ids=str)
def test_long_contexts_at_published_shapes(shape, dtype):
    check_paged(Attention(*shape), [(8191, 1), (1024, 1), (0, 2048), (3000, 500)], dtype)


@pytest.mark.gpu
def test_slots_past_32_bit_offsets():
    layer = Attention(8, 8, 128)
    cache = PagedKVCache([layer], 2**17 + 8, 16, device=DEVICE, dtype=torch.bfloat16)
    batch = RaggedBatch(cache, 64, 1, 64)
    q, k, v = (randn(41, 8, 128, dtype=torch.bfloat16) for _ in range(3))
    outputs = []
    for rows in (slice(0, 40), slice(40, 41)):
        batch.clear()
        batch.insert_sequence([0] * len(q[rows]), [[2**17 + 7, 2**17 + 1, 2**17 + 3]], cached_length=rows.start)
        batch.finalize()
        outputs.append(layer(q[rows], k[rows], v[rows], batch))
    assert_close(torch.cat(outputs), native(layer, q[None], k[None], v[None])[0])
