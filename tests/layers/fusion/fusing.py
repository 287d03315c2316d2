"""What the tests of fusion share."""

import pytest
import torch

from modelzoo import Engine, explain
from modelzoo.layers.fusion.step import Fusion
from modelzoo.platforms import use_platform
from tests.support import (
    ON_GPU,
    TOLERANCE,
    assert_follows,
    cache_tensors,
    decode_batch,
    native,
)

on_each_kernel_set = pytest.mark.parametrize("fused", ["triton"] if ON_GPU else ["triton", "cpu"], indirect=True)


@pytest.fixture(autouse=True)
def fused(request, monkeypatch):
    """The name of each call that a step has made of the fused kernels, which by default are the device's own."""
    if getattr(request, "param", None) == "triton":
        request.getfixturevalue("triton_platform")
    calls, create = [], Fusion.__init__

    class Noting:
        def __init__(self, kernels):
            self.kernels = kernels

        def __getattr__(self, name):
            member = getattr(self.kernels, name)
            return (
                (lambda *args, **kwargs: calls.append(name) or member(*args, **kwargs)) if callable(member) else member
            )

    def noting(fusion, *args):
        create(fusion, *args)
        fusion.kernels = fusion.kernels and Noting(fusion.kernels)

    monkeypatch.setattr(Fusion, "__init__", noting)
    with torch.no_grad():
        yield calls


def run_fused(model, batch):
    return Fusion(model, model.device).run(batch, returns_only_logits=True)


def obstacles(model):
    return {name: reason for name, reason in explain(model).fusion_obstacles.items() if reason}


def step(model, cached_lengths, *, fuse, pad_to=None, block_size=16):
    """The logits and the cache after one decode step, fused or on the reference path."""
    torch.manual_seed(1)
    batch = decode_batch(model, cached_lengths, pad_to, block_size)
    logits = (run_fused(model, batch) if fuse else native(model, batch.token_ids, batch=batch)).logits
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
