import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

from modelzoo.layers import RotaryEmbedding
from tests.support import ROPE_SCHEMES, TINY


@pytest.mark.parametrize("length", [20, 200])
@pytest.mark.parametrize("scheme", ROPE_SCHEMES)
def test_schemes_match_transformers(scheme, length):
    settings = {**ROPE_SCHEMES[scheme], "rope_theta": 500.0}
    config = transformers.LlamaConfig(**{**TINY, "max_position_embeddings": 64}, rope_parameters=dict(settings))
    rope = RotaryEmbedding(16, 500.0, scaling={**settings, "max_position_embeddings": 64})
    q, k, positions = torch.randn(1, length, 4, 16), torch.randn(1, length, 2, 16), torch.arange(length)[None]
    expected = apply_rotary_pos_emb(q, k, *LlamaRotaryEmbedding(config)(q, positions), unsqueeze_dim=2)
    torch.testing.assert_close(rope(q, k, *rope.cos_sin(positions)), expected, atol=1e-4, rtol=0)


def test_interleaved_and_partial_rotation_is_a_complex_product():
    rope, q = RotaryEmbedding(10, rotary_dim=6, interleaved=True), torch.randn(5, 2, 10)
    angles = torch.arange(5.0)[:, None, None] * 10000 ** -(torch.arange(3) / 3)
    turned = torch.view_as_complex(q[..., :6].reshape(5, 2, 3, 2).contiguous()) * torch.exp(1j * angles)
    expected = torch.cat((torch.view_as_real(turned).flatten(-2), q[..., 6:]), -1)
    torch.testing.assert_close(rope(q, q, *rope.cos_sin(torch.arange(5)))[0], expected)


def test_angles_stay_fp32_after_a_cast_and_under_autocast():
    positions = torch.tensor([256, 257, 100_001])
    expected = RotaryEmbedding(64).cos_sin(positions)
    with torch.autocast("cpu", torch.bfloat16):
        actual = RotaryEmbedding(64).to(torch.bfloat16).cos_sin(positions)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_changing_the_base_takes_effect():
    rope, positions = RotaryEmbedding(8), torch.arange(5)
    rope.base = 50.0
    torch.testing.assert_close(rope.cos_sin(positions), RotaryEmbedding(8, 50.0).cos_sin(positions))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scaling": {"rope_type": "su"}}, "Unknown RoPE scheme 'su'"),
        ({"scaling": {"factor": 2.0}}, "no 'rope_type'"),
        ({"scaling": {"type": "linear"}}, "needs 'factor'"),
        ({"scaling": {**ROPE_SCHEMES["longrope"], "long_factor": [1.0]}}, "8 values"),
        ({"rotary_dim": 7}, "even"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ValueError, match=message):
        RotaryEmbedding(16, **options)
