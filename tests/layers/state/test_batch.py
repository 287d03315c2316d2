import pytest
import torch

from modelzoo.layers import Attention, PagedKVCache, RaggedBatch
from modelzoo.platforms import use_platform
from modelzoo.platforms.builtin import CpuPlatform
from tests.support import DEVICE

FULL, WINDOWED = Attention(1, 1, 16), Attention(1, 1, 16, sliding_window=4)


def new_batch(device=DEVICE):
    return RaggedBatch(
        PagedKVCache([FULL, WINDOWED], 10, 4, device=device), max_tokens=8, max_sequences=3, max_length=12
    )


def test_layout():
    batch = new_batch()
    batch.insert_sequence([7], [[3, 1], [5, 6]], cached_length=4, prompt_length=2)
    batch.insert_sequence([8, 9, 10], [[9, 0], [2, 4]], cached_length=2, prompt_length=11)
    batch.finalize(pad_to=6)
    assert batch.token_ids.tolist() == [7, 8, 9, 10, 0, 0]
    assert batch.token_to_sequence.tolist() == [0, 1, 1, 1, -1, -1]
    assert batch.positions.tolist() == [4, 2, 3, 4, 0, 0]
    assert batch.rope_lengths[:4].tolist() == [5, 11, 11, 11]
    assert batch.slots.tolist() == [[4, 38, 39, 0, -1, -1], [24, 10, 11, 16, -1, -1]]
    assert [t.tolist() for t in (batch.starts, batch.new_lengths, batch.cached_lengths)] == [
        [0, 1, 0],
        [1, 3, 0],
        [4, 2, 0],
    ]
    assert batch.block_tables[:, :2, :2].tolist() == [[[3, 1], [9, 0]], [[5, 6], [2, 4]]]
    assert (batch.num_tokens, batch.num_sequences, batch.num_decodes, batch.max_new_length) == (4, 2, 1, 3)
    assert (batch.cache[FULL].group, batch.cache[WINDOWED].group) == (0, 1)


def test_addresses_depend_only_on_the_padded_size():
    batch, addresses = new_batch(), []
    for count, pad_to in ((2, 3), (1, 8), (3, 3)):
        batch.clear()
        for index in range(count):
            batch.insert_sequence([1], [[index]] * 2)
        batch.finalize(pad_to)
        addresses.append([t.data_ptr() for t in (batch.token_ids, batch.slots, batch.new_lengths, batch.block_tables)])
    assert addresses[0] == addresses[2]


@pytest.mark.parametrize(
    ("tokens", "blocks", "cached_length", "message"),
    [
        ([1] * 7, [[0, 1]] * 2, 0, "max_tokens of 8"),
        ([1], [[0, 1, 2, 3]] * 2, 12, "max_length of 12"),
        ([1], [[0]] * 2, 4, "2 blocks"),
        ([1], [0, 1], 0, "each of 2 cache groups"),
        ([], [[0]] * 2, 0, "at least one new token"),
    ],
)
def test_a_refused_sequence_leaves_the_batch_as_it_was(tokens, blocks, cached_length, message):
    batch = new_batch()
    batch.insert_sequence([5, 6], [[9]] * 2)
    with pytest.raises(ValueError, match=message):
        batch.insert_sequence(tokens, blocks, cached_length=cached_length)
    batch.finalize()
    assert (batch.token_ids.tolist(), batch.num_sequences) == ([5, 6], 1)


def test_too_many_sequences_and_blocks_outside_the_cache():
    batch = new_batch()
    for block in (0, 1, 10):
        batch.insert_sequence([1], [[block]] * 2)
    with pytest.raises(ValueError, match="max_sequences of 3"):
        batch.insert_sequence([1], [[3]] * 2)
    with pytest.raises(ValueError, match="outside the cache"):
        batch.finalize()


def test_the_platform_prepares_each_step_once():
    class Preparing(CpuPlatform):
        def prepare_step(self, batch):
            return [span.length for span in batch.sequences]

    with use_platform(Preparing()):
        batch = new_batch("cpu")
        batch.insert_sequence([1, 2], [[0, 1]] * 2, cached_length=3)
        batch.finalize()
    assert batch.platform_data == [5]


def test_growing_the_cache_keeps_its_contents():
    cache = PagedKVCache([FULL], 2, 4)
    kept = cache[FULL].values.normal_().clone()
    cache.grow(5)
    assert len(cache[FULL].keys) == 20
    assert torch.equal(cache[FULL].values[:8], kept)


@pytest.mark.gpu
def test_the_host_neither_waits_nor_rewrites_a_buffer_in_flight():
    batch, seen = new_batch(), []
    for token in range(8):
        if token == 2:
            torch.cuda.synchronize()
            torch.cuda._sleep(1 << 30)
            slept = torch.cuda.Event()
            slept.record()
        batch.clear()
        batch.insert_sequence([token], [[token, 9]] * 2, cached_length=4)
        batch.finalize()
        seen.append((batch.token_ids.clone(), batch.block_tables[1, 0, :1].clone()))
        if token == 3:
            assert batch.num_tokens == 1
            assert not slept.query()
    assert [(int(ids), int(block)) for ids, block in seen] == [(token, token) for token in range(8)]
