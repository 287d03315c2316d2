"""Running a test's function on several ranks, over loopback. With a GPU, they all share it."""

import os
import tempfile
from collections import Counter
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

from tests.processes import CONTEXT


def as_rank(rank, size, folder, backend, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group(backend, f"file://{folder}/meeting", timedelta(seconds=120), size, rank)
    function(*args)
    dist.destroy_process_group()


def on_ranks(size, function, *args, backend="gloo"):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            as_rank, (size, folder, backend, function, args), size, start_method=CONTEXT.get_start_method()
        )


@contextmanager
def noting(note):
    try:
        yield
    except BaseException as error:
        error.add_note(f"In: {note}")
        raise


@contextmanager
def counted_sums():
    counts, all_reduce = Counter(), dist.all_reduce

    def counting(*args, **kwargs):
        counts["sums"] += 1
        return all_reduce(*args, **kwargs)

    with mock.patch.object(dist, "all_reduce", counting):
        yield counts


def assert_same_on_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    assert all(other == value for other in values)
