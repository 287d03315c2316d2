import errno
import io
import json
import os
import signal
import sys
from contextlib import contextmanager
from functools import partial

import pytest

from modelzoo.cli.outputs import result_writer
from modelzoo.runtime.requests.results import Collector
from tests.cli.conftest import lines, write_lines

resource = pytest.importorskip("resource")


@pytest.mark.download
@pytest.mark.parametrize("to_file", [False, True])
@pytest.mark.parametrize("stop", [None, signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_job_keeps_what_had_finished(run, tmp_path, monkeypatch, request, to_file, stop):
    """The longer a prompt, the sooner it reaches the end of the context."""
    records = [{"id": f"{length}\ud83d", "prompt": [1] * length} for length in (250, 255, 253)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    out, add, on_disk = tmp_path / "out.jsonl", Collector.add, []
    finishing = 3 if stop is None else 2
    if stop is not None:  # A test run in the background may have inherited an ignored signal.
        usual = signal.default_int_handler if stop == signal.SIGINT else signal.SIG_DFL
        request.addfinalizer(partial(signal.signal, stop, signal.signal(stop, usual)))

    def interrupting(collector, request):
        if len(on_disk) == finishing:
            assert callable(signal.getsignal(stop))
            signal.raise_signal(stop)
        add(collector, request)
        on_disk.append(len(lines(out.read_text())) if to_file else 0)

    monkeypatch.setattr(Collector, "add", interrupting)
    options = ["--output", out.name] if to_file else []
    code, printed, errors = run("generate", "sampling.max_new_tokens=9", "--input", "in.jsonl", *options)
    assert (code, errors) == (0 if stop is None else 128 + stop, "")
    kept = lines(out.read_text() if to_file else printed)
    assert [record["id"] for record in kept] == [record["id"] for record in records[-finishing:]]
    assert not to_file or (on_disk == [1, 2, 3][:finishing] and len(list(tmp_path.iterdir())) == 2)


@contextmanager
def room_for(size):
    """No file may grow past this, as on a disk that fills up."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(("room", "kept"), [(5, []), (25, [1, 2])])
def test_a_failed_write_leaves_whole_lines_and_names_the_file(tmp_path, room, kept):
    out = tmp_path / "out.jsonl"
    with pytest.raises(Exception) as failure, room_for(room), result_writer(out) as write:
        for index in (2, 1, 0):
            write(index, {"id": index})
    assert [record["id"] for file in tmp_path.iterdir() for record in lines(file.read_text())] == kept
    assert "out.jsonl cannot be written: File too large" in str(failure.value)


def test_with_no_room_to_sort_the_results_stay(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    out = tmp_path / "out.jsonl"
    with pytest.raises(ValueError, match=r"out\.jsonl cannot be sorted: No space"), result_writer(out) as write:
        for index in (1, 0):
            write(index, {"id": index})
    assert list(tmp_path.iterdir()) == [out] and lines(out.read_text()) == [{"id": 1}, {"id": 0}]


def test_a_short_write_to_unbuffered_standard_output_is_noticed(tmp_path, monkeypatch):
    with io.TextIOWrapper((tmp_path / "out").open("wb", buffering=0)) as out:
        monkeypatch.setattr(sys, "stdout", out)
        with pytest.raises(ValueError, match="Standard output cannot be"), room_for(5), result_writer(None) as write:
            write(0, {"id": 0})


@pytest.mark.download
def test_a_stop_between_two_sets_of_options_keeps_the_first(run, tmp_path, monkeypatch):
    write_lines("in.jsonl", [{"prompt": text, "temperature": index % 2} for index, text in enumerate("abc")])
    add = Collector.add

    def interrupting(collector, request):
        if len(lines((tmp_path / "out.jsonl").read_text())) == 2:
            raise KeyboardInterrupt
        add(collector, request)

    monkeypatch.setattr(Collector, "add", interrupting)
    assert run("generate", "--input", "in.jsonl", "--output", "out.jsonl")[0] == 130
    assert [record["prompt"] for record in lines((tmp_path / "out.jsonl").read_text())] == ["a", "c"]
