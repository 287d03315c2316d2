"""Under the real launcher, on loopback. Its ranks use the CPU, since NCCL needs a device for each."""

import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

from modelzoo.checkpoint.tokenizer import byte_tokenizer
from modelzoo.cli import main
from tests.families import tiny_model
from tests.processes import forked_python
from tests.support import ROOT, run_python

SETTINGS = ["model.device=cpu", "sampling.max_new_tokens=6", "sampling.temperature=1", "sampling.seed=3"]


def launchers(arguments, machines=1, stdin="", forked=False):
    """The output of two ranks, started by one `torchrun` on each of so many pretended machines.

    With `forked`, the ranks share the launcher's imports, and do not end as a Python of their own would.
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", f"--nnodes={machines}", f"--nproc-per-node={2 // machines}"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    if forked:
        script = find_spec(f"{arguments[1]}.__main__").origin if arguments[0] == "-m" else Path(arguments[0]).resolve()
        arguments = "--start-method=fork", "--run-path", script, *arguments[2 if arguments[0] == "-m" else 1 :]

    def launch(node):
        command = [*torchrun, f"--node-rank={node}", *map(str, arguments)]
        if forked:
            result = forked_python(*command, **environment)
            return result.returncode, result.stdout, result.stderr
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen([sys.executable, *command], env=os.environ | environment, text=True, **pipes)
        try:
            out, errors = process.communicate(stdin, timeout=300)
        finally:
            process.terminate()
        return process.returncode, out, errors

    with ThreadPoolExecutor(machines) as pool:
        statuses, out, errors = zip(*pool.map(launch, range(machines)), strict=True)
    return max(statuses), "".join(out), "".join(errors)


@pytest.fixture
def settings(tmp_path):
    tiny_model(vocab_size=256).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    return [f"model.source={tmp_path}", *SETTINGS]


def test_one_rank_reads_standard_input_and_one_prints(settings, capsys):
    status, out, errors = launchers(["-m", "modelzoo", "generate", *settings], stdin="Some text\n")
    assert main(["generate", *settings, "--prompt", "Some text"]) == 0
    assert (status, out) == (0, capsys.readouterr().out), errors


def test_two_machines_write_one_file_and_never_overwrite_it(settings, tmp_path):
    arguments = ["score", *settings, "--prompt", "First", "--prompt", "Second", "--output"]
    command = ["-m", "modelzoo", *arguments, tmp_path / "split"]
    status, out, errors = launchers([*command, "model.tensor_parallel=2"], 2, forked=True)
    assert (status, out) == (0, ""), errors
    assert main([*arguments, str(tmp_path / "whole")]) == 0
    split, whole = ([json.loads(line)["total"] for line in (tmp_path / name).open()] for name in ("split", "whole"))
    assert split == pytest.approx(whole, abs=1e-4)

    status, _, errors = launchers(command, 2, forked=True)
    assert status and len(re.findall("modelzoo: error: .* already exists", errors)) == 2


def test_the_example():
    status, out, errors = launchers([ROOT / "examples" / "tensor_parallel.py"], forked=True)
    assert status == 0, errors
    first, last = map(float, re.fullmatch(r"Loss: (\S+) to (\S+)\nContinuation: \[4, 5, 6, 7\]\n", out).groups())
    assert last < first / 10


def test_the_host_group_is_gone_before_python_shuts_down():
    """Its threads take the GIL to free tensors, which by then would abort the process."""
    code = """
import atexit, os, weakref
atexit.register(lambda: os._exit(0 if host() is None else 1))
import torch
from modelzoo.platforms import ranks
group, _ = ranks.join(1, torch.device("cpu"))
host = weakref.ref(ranks.collectives.host_group(group))
"""
    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "GLOO_SOCKET_IFNAME": "lo"}
    result = run_python(code, **alone)
    assert result.returncode == 0, result.stderr
