"""Saves and loads that meet in one folder. Each test stops one of them at a chosen step, and lets the other in."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import pytest
import torch

import modelzoo
from modelzoo.checkpoint import CheckpointError, reading
from tests.families import tiny_model
from tests.models.loading.test_checkpoints import logits

SHARDS = {"max_shard_size": "60KB"}


@pytest.fixture
def models(tmp_path):
    """The first of them is in the folder."""
    models = [tiny_model(rms_norm_eps=eps) for eps in (0.1, 0.2, 0.3)]
    models[0].save_pretrained(tmp_path, **SHARDS)
    return models


def hidden_files(folder):
    return [file.name for file in folder.glob(".*")]


@pytest.fixture
def meeting(monkeypatch):
    """Runs `first`. Before its nth rename, `second` starts, and runs until it ends or has to wait for the lock."""

    def meet(first, second, nth):
        rename, acquire, main = Path.rename, filelock.FileLock._acquire, threading.current_thread()
        settled, renames, futures = threading.Event(), [], []

        def noting_waits(lock):
            acquire(lock)
            if not lock.is_locked:
                settled.set()

        def pausing(*args):
            if threading.current_thread() is main:
                renames.append(args)
                if len(renames) == nth:
                    futures.append(pool.submit(second))
                    futures[0].add_done_callback(lambda _: settled.set())
                    assert settled.wait(120)
            return rename(*args)

        monkeypatch.setattr(Path, "rename", pausing)
        monkeypatch.setattr(filelock.FileLock, "_acquire", noting_waits)
        with ThreadPoolExecutor(1) as pool:
            first()
        return futures[0].result()

    return meet


@pytest.mark.parametrize("nth", [1, 3, 9, 11])
def test_two_saves_both_succeed_and_the_later_stays_whole(models, tmp_path, meeting, nth):
    meeting(*(lambda model=model: model.save_pretrained(tmp_path, **SHARDS) for model in models[1:]), nth)
    assert torch.equal(logits(tmp_path), logits(models[2]))
    assert not hidden_files(tmp_path)


@pytest.mark.parametrize("nth", [2, 11])
def test_a_load_waits_for_a_save_that_is_replacing_files(models, tmp_path, meeting, nth):
    loaded = meeting(
        lambda: models[1].save_pretrained(tmp_path, **SHARDS), lambda: modelzoo.from_pretrained(tmp_path), nth
    )
    assert torch.equal(logits(loaded), logits(models[1]))
    assert not hidden_files(tmp_path)


@pytest.fixture
def save_during_load(models, tmp_path, monkeypatch):
    def arrange(shards_read, **options):
        opened, calls, count = reading._opened, [], len(list(tmp_path.glob("*.safetensors")))

        def saving_first(file):
            calls.append(file)
            if len(calls) == count + shards_read + 1:  # Each is opened once before, for its header.
                models[1].save_pretrained(tmp_path, **options)
            return opened(file)

        monkeypatch.setattr(reading, "_opened", saving_first)

    return arrange


@pytest.mark.parametrize(("shards_read", "options"), [(0, SHARDS), (2, SHARDS), (2, {})])
def test_a_load_that_a_save_overtakes_starts_again(models, tmp_path, save_during_load, shards_read, options):
    save_during_load(shards_read, **options)
    assert torch.equal(logits(tmp_path), logits(models[1]))
    assert not hidden_files(tmp_path)


def test_a_reader_that_may_not_write_is_told(tmp_path, save_during_load, monkeypatch):
    save_during_load(2, **SHARDS)
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(CheckpointError, match="Load it again"):
        modelzoo.from_pretrained(tmp_path)


def test_a_killed_save_blocks_nothing_and_is_cleared_away(models, tmp_path):
    code = (
        "import os, pathlib, sys, torch\n"
        "from modelzoo.checkpoint.writing import write_checkpoint\n"
        "rename = pathlib.Path.rename\n"
        "pathlib.Path.rename = lambda *args: (rename(*args), os._exit(9))\n"
        "write_checkpoint(pathlib.Path(sys.argv[1]), {'a': torch.ones(1)}, {'config.json': {}}, '1GB')"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode == 9
    with pytest.raises(CheckpointError, match=r"A save was killed .* are in .*previous"):
        modelzoo.from_pretrained(tmp_path)
    models[1].save_pretrained(tmp_path)
    assert torch.equal(logits(tmp_path), logits(models[1]))
    assert not hidden_files(tmp_path)
