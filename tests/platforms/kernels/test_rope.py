import pytest
import torch

from modelzoo.layers import RotaryEmbedding
from tests.support import DEVICE, assert_close, native, randn

pytestmark = pytest.mark.also_on_cpu


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("tokens", "heads", "head_dim", "rotary_dim"),
    [
        ((5,), (9, 3), 64, 64),
        ((2, 3), (3, 1), 80, 20),
        ((2,), (40, 40), 256, 130),
        ((1,), (1, 2), 2, 2),
        ((0,), (4, 2), 16, 16),
    ],
)
def test_strided_heads(tokens, heads, head_dim, rotary_dim, interleaved, dtype):
    rope = RotaryEmbedding(head_dim, rotary_dim=rotary_dim, interleaved=interleaved)
    packed = randn(*tokens, sum(heads) + 1, head_dim, dtype=dtype)
    kept = packed.clone()
    q, k, _ = packed.split([*heads, 1], dim=-2)
    angles = rope.cos_sin(torch.randint(5000, tokens, device=DEVICE))
    assert_close(rope(q, k, *angles), native(rope, q, k, *angles))
    assert torch.equal(packed, kept)


def test_positions_broadcast_over_a_transposed_batch(dtype):
    rope = RotaryEmbedding(32)
    q, k = randn(3, 4, 5, 32, dtype=dtype).transpose(1, 2), randn(3, 5, 32, 2, dtype=dtype).transpose(2, 3)
    angles = rope.cos_sin(torch.arange(5, device=DEVICE)[None])
    assert_close(rope(q, k, *angles), native(rope, q, k, *angles))
