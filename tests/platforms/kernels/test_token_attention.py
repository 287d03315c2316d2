import pytest
import torch

from modelzoo.layers import Attention, PaddedBatch, SlotTable, TokenAttention
from modelzoo.layers.attention import staged as token_attention
from tests.support import DEVICE, assert_close, native, packed_qkv, paged_batch, randn


class TestSeventeenLongSequences:
    """Each stage alone, against a dense computation in fp64."""

    SEQUENCES, LENGTH, HEADS, HEAD_DIM = 17, 1025, 12, 128

    @pytest.fixture(autouse=True)
    def setup(self):
        self.layer = TokenAttention(self.HEADS, self.HEADS, self.HEAD_DIM)
        self.slots = torch.randperm(self.SEQUENCES * self.LENGTH, device=DEVICE).view(self.SEQUENCES, self.LENGTH)
        self.table = SlotTable.for_decode(self.slots, torch.full((self.SEQUENCES,), self.LENGTH, device=DEVICE))
        self.cache = (0.1 + 10 * randn(self.slots.numel(), self.HEADS, self.HEAD_DIM)).half()
        self.scores = (0.4 + 0.2 * randn(self.HEADS, self.slots.numel())).half()
        self.probabilities = self.scores.double().unflatten(1, self.slots.shape).softmax(-1)

    def assert_within(self, actual, expected):
        torch.testing.assert_close(actual.double(), expected, atol=1e-2, rtol=0)

    def test_scores(self):
        q = randn(self.SEQUENCES, self.HEADS, self.HEAD_DIM, dtype=torch.float16)
        expected = torch.einsum("shd,sthd->hst", q.double(), self.cache[self.slots].double()) * self.HEAD_DIM**-0.5
        for scores in (self.layer.scores, lambda *args: native(self.layer.scores, *args)):
            self.assert_within(scores(q, self.cache, self.table), expected.flatten(1))

    def test_probabilities(self):
        actual = self.layer.probabilities(self.scores, self.table)
        torch.testing.assert_close(actual.double(), self.probabilities.flatten(1), atol=0, rtol=1e-5)

    def test_weighted_values(self):
        probabilities = self.probabilities.half()
        expected = torch.einsum("hst,sthd->shd", probabilities.double(), self.cache[self.slots].double())
        for weighted in (self.layer.weighted_values, lambda *args: native(self.layer.weighted_values, *args)):
            self.assert_within(weighted(probabilities.flatten(1), self.cache, self.table), expected)


@pytest.mark.parametrize("lengths", [[1, 77, 0, 1100], []])
@pytest.mark.parametrize("shape", [(6, 2, 80), (1, 1, 16), (2, 1, 256)], ids=str)
def test_each_stage_on_odd_strided_and_empty_inputs(shape, lengths, dtype):
    layer = TokenAttention(*shape, soft_cap=3.0)
    q = packed_qkv(layer, len(lengths), dtype=dtype)[0]
    _, keys, values = packed_qkv(layer, 1200, dtype=dtype)
    slots = torch.randint(1200, (len(lengths), 1100), device=DEVICE)
    table = SlotTable.for_decode(slots, torch.tensor(lengths, device=DEVICE))
    scores = native(layer.scores, q, keys, table)
    assert_close(layer.scores(q, keys, table), scores)
    probabilities = native(layer.probabilities, scores, table)
    assert_close(layer.probabilities(scores, table), probabilities)
    assert_close(
        layer.weighted_values(probabilities, values, table), native(layer.weighted_values, probabilities, values, table)
    )


def test_scores_of_minus_infinity_get_no_weight():
    layer = TokenAttention(1, 1, 16)
    table = SlotTable.for_decode(torch.arange(3, device=DEVICE)[None], torch.tensor([3], device=DEVICE))
    scores = torch.tensor([[-torch.inf, 2.0, 2.0]], device=DEVICE)
    assert layer.probabilities(scores, table).tolist() == [[0.0, 0.5, 0.5]]


@pytest.mark.parametrize("options", [{}, {"sliding_window": 5, "soft_cap": 1.0}], ids=str)
def test_the_whole_layer_equals_attention(options, dtype, monkeypatch):
    monkeypatch.setattr(token_attention, "_COLUMNS_PER_SLICE", 60)
    layer, plain = TokenAttention(2, 1, 16, **options), Attention(2, 1, 16, **options)
    batch = paged_batch(layer, [(20, 1), (0, 9), (7, 6)], dtype, pad_to=18)
    q, k, v = packed_qkv(layer, 18, dtype=dtype)
    assert_close(layer(q, k, v, batch), native(Attention.forward_native, layer, q, k, v, batch))

    rows = [[-1] * 3 + [0] * 6, [0] * 2 + [-1] * 7, [0] * 2 + [1] * 7, [0, -1] * 4 + [0]]
    q, k, v = packed_qkv(layer, 4, 9, dtype=dtype)
    for padded in (None, PaddedBatch(torch.tensor(rows, device=DEVICE))):
        assert_close(layer(q, k, v, padded), native(plain, q, k, v, padded))
