"""aiter's fused sum, residual and norm, over a stand-in and on ranks that meet on loopback."""

import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import modelzoo
from modelzoo import Engine, layers
from modelzoo.platforms import use_platform
from tests.families import fields_of
from tests.models.parallel.ranks import counted_sums, on_ranks
from tests.platforms.vendors import aiter_stand_in as stand_in
from tests.support import DEVICE, assert_close, native, noisy, posing_as, randn, save_checkpoint, token_logprobs

pytest.importorskip("triton")

#: How often aiter's operator ran, and how often the ordinary sum.
FUSED, PLAIN = (1, 0), (0, 1)


def with_aiter():
    sys.modules["aiter"] = sys.modules["aiter.dist.device_communicators.custom_all_reduce"] = stand_in
    stand_in.calls.clear()
    return use_platform(type(posing_as("hip"))(use_aiter=True))


def built(cls=layers.RMSNorm, width=512, **options):
    return noisy(cls(width, group=dist.group.WORLD, **options)).to(DEVICE).half()


@torch.no_grad()
def route_of(norm):
    # Quarters, whose sum is exact in any order.
    shares = (4 * randn(dist.get_world_size(), 4, norm.hidden_size, dtype=torch.half)).round() / 4
    residual = randn(4, norm.hidden_size, dtype=torch.half)
    with with_aiter(), counted_sums() as counts:
        actual = norm.forward_with_allreduce_fusion(shares[dist.get_rank()], residual)
    assert_close(actual, native(norm, shares.sum(0), residual))
    return stand_in.calls["custom_fused_ar_rms"], counts["sums"]


@torch.no_grad()
def what_it_takes(folder):
    hooked = built()
    hooked.register_forward_hook(lambda _, __, out: (out[0] * 2, out[1]))
    assert route_of(built()) == route_of(built(cast_x_before_out_mul=True)) == FUSED
    assert route_of(hooked) == route_of(built(layers.GemmaRMSNorm)) == route_of(built(var_hidden_size=4)) == PLAIN
    assert route_of(built(width=64)) == route_of(built(width=896)) == PLAIN

    with with_aiter(), counted_sums() as counts:
        (score,) = Engine.from_pretrained(folder, dtype=torch.half, tensor_parallel=2).score([[1, 2, 3, 4]])
    assert (stand_in.calls["custom_fused_ar_rms"], counts["sums"]) == (3, 2)
    assert score.logprobs == pytest.approx(token_logprobs(modelzoo.from_pretrained(folder), [1, 2, 3, 4]), abs=3e-2)


def test_it_takes_plain_norms_of_whole_kibibytes(tmp_path):
    on_ranks(2, what_it_takes, save_checkpoint(tmp_path, fields_of("llama", hidden_size=512, head_dim=16), std=0.02))


def small_buffers():
    assert route_of(built()) == FUSED
    assert stand_in.EarlyAllreduce.allocated <= 128 << 20
    with mock.patch.object(torch.Tensor, "nbytes", 1 << 30):
        assert route_of(built()) == PLAIN


def test_its_buffers_are_small_and_larger_messages_are_summed_as_usual():
    on_ranks(2, small_buffers)


def early_release():
    stand_in.CustomAllreduce = stand_in.EarlyAllreduce
    assert route_of(built()) == FUSED


def test_a_release_with_no_choice_of_kernel():
    on_ranks(2, early_release)


def six_ranks():
    assert route_of(built()) == PLAIN


def test_six_ranks_are_summed_as_usual():
    on_ranks(6, six_ranks)
