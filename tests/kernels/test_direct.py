"""Launches that skip Triton's lookup must notice everything that it would."""

import pytest
import torch

from modelzoo.layers import RMSNorm, RotaryEmbedding, SiluAndMul
from tests.support import assert_close, native, noisy, randn

pytestmark = pytest.mark.gpu


def check(layer, *inputs):
    for _ in range(3):
        assert_close(layer(*inputs), native(layer, *inputs))


def test_a_norm_follows_every_change_between_calls():
    norm = noisy(RMSNorm(64).cuda())
    x, wide = randn(4, 64), randn(4, 200)
    check(norm, x, x)
    for first in (x, x[:2], wide[:, :64], wide[:, 1:65], wide[:, :128:2], x.T.contiguous().T, x.half(), x[None], x[:0]):
        check(norm, first)
        check(norm, first, torch.randn_like(first))
        check(norm, torch.randn_like(first), first, first)
    norm.variance_epsilon = 3.0
    check(norm, x)
    norm.weight.data = randn(128)[::2]
    check(norm, x)
    check(norm.half(), x)


def test_repeated_calls_give_new_tensors_for_new_inputs():
    rope, activation = RotaryEmbedding(16), SiluAndMul()
    inputs = [(randn(3, 2, 16), randn(3, 1, 16), *rope.cos_sin(torch.randint(99, (3,)).cuda())) for _ in range(3)]
    results = [(rope(*each), activation(each[0])) for each in inputs]
    for each, (rotated, activated) in zip(inputs, results, strict=True):
        assert_close(rotated, native(rope, *each))
        assert_close(activated, native(activation, each[0]))


def test_a_weight_on_the_host_is_still_refused():
    norm, x = RMSNorm(64).cuda(), randn(1, 64)
    check(norm, x)
    for _ in range(2):
        with pytest.raises(ValueError, match="cpu tensor"):
            norm.cpu()(x)


def test_a_launch_goes_to_the_current_stream():
    norm, x = RMSNorm(64).cuda(), randn(1, 64)
    check(norm, x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = norm(x)
    x.normal_()
    graph.replay()
    assert_close(out, native(norm, x))
