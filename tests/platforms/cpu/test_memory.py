"""The kernels keep their own scratch memory, and leave the process's allocator alone."""

import os
import platform

import pytest
import torch

from modelzoo.layers import RMSNorm
from modelzoo.platforms.cpu.memory import Pool
from tests.support import run_python


def test_a_block_is_used_again_only_when_every_view_of_it_is_gone():
    pool = Pool(limit=2048)
    view = pool.take((16, 16), torch.float32)[3]
    other = pool.take((256,), torch.float32)
    assert other.data_ptr() != (address := view.untyped_storage().data_ptr())
    assert pool.take((256,), torch.float32) is None
    del view
    assert pool.take((1000,), torch.uint8).data_ptr() == address


def test_large_results_that_are_kept_stay_apart():
    norm = RMSNorm(512)
    results = [norm(torch.full((128, 512), sign)) for sign in (1.0, -1.0, 1.0)]
    assert [round(float(result.mean())) for result in results] == [1, -1, 1]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it asks glibc")
def test_the_allocator_maps_a_large_block_by_itself_as_before(monkeypatch):
    for name in [name for name in os.environ if name.startswith("MALLOC_")]:
        monkeypatch.delenv(name)
    code = """
import ctypes, numba, torch
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
def is_mapped():
    return bool(ctypes.c_size_t.from_address(libc.malloc(24 << 20) - 8).value & 2)  # A flag in the block's header.
before = is_mapped()
import modelzoo.platforms.cpu.kernels
print(before, is_mapped())
"""
    assert run_python(code).stdout == "True True\n"
