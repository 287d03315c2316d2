"""What the tests of fused plans share. Importing `fused` runs a module's tests on each set of kernels."""

import functools

import pytest
import torch

from modelzoo import Engine
from modelzoo.platforms import current_platform, use_platform
from modelzoo.runtime import fusion
from tests.support import (
    ON_GPU,
    TOLERANCE,
    assert_follows,
    cache_tensors,
    decode_batch,
    native,
)


@pytest.fixture(autouse=True, params=["triton"] if ON_GPU else ["triton", "cpu"])
def fused(request, monkeypatch):
    """The index of each block that has run fused."""
    if request.param == "triton":
        request.getfixturevalue("triton_platform")
    indices, run_block = set(), fusion.run_block

    def noting(kernels, block, *args):
        indices.add(block.layer_index)
        return run_block(kernels, block, *args)

    monkeypatch.setattr(fusion, "run_block", noting)
    with torch.no_grad():
        yield indices


def step(model, cached_lengths, *, fuse, pad_to=None, block_size=16):
    """The logits and the cache after one decode step, fused or on the reference path."""
    torch.manual_seed(1)
    batch = decode_batch(model, cached_lengths, pad_to, block_size)
    if fuse:
        batch.plans = fusion.plans_for(model, current_platform())
    logits = (model if fuse else functools.partial(native, model))(batch.token_ids, batch=batch).logits
    assert logits.isfinite().all() and not batch.counters.any()
    return [logits[: len(cached_lengths)], *cache_tensors(model, batch)]


def assert_same_step(model, cached_lengths=(5,), **layout):
    results = (step(model, cached_lengths, fuse=fuse, **layout) for fuse in (True, False))
    for actual, expected in zip(*results, strict=True):
        assert torch.equal(actual.isnan(), expected.isnan())
        actual, expected = actual.float().nan_to_num(), expected.float().nan_to_num()
        assert (actual - expected).norm() <= 3 * TOLERANCE[model.dtype] * expected.norm()


def check(model, engine=None, count=4):
    results = (engine or Engine(model)).generate([[1, 2]], max_new_tokens=count)
    with use_platform("native"):
        assert_follows(model, [[1, 2]], results)
