"""Processes that start at once, since they are forked from one that has done the imports."""

import multiprocessing
import os
import re
import runpy
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # The usual check would keep a forked process from using CUDA.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.startup.warm"])


def forked_python(*arguments, cwd=".", path=None, **environment):
    """`python *arguments`, for a script, `-m` or `-c`. It imports modelzoo anew, but not the libraries under it."""
    arguments, paths = list(map(str, arguments)), [] if path is None else [str(path)]
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in ("out", "errors")]
        process = CONTEXT.Process(target=as_python, args=(arguments, cwd, paths, os.environ | environment, files))
        process.start()
        process.join()
        return CompletedProcess(arguments, process.exitcode, *(file.read_text() for file in files))


def as_python(arguments, cwd, paths, environment, files):
    for descriptor, file in enumerate(files, 1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT), descriptor)
    # Triton's own functions are interpreted or compiled from their definition on.
    is_switched = environment.get("TRITON_INTERPRET") != os.environ.get("TRITON_INTERPRET")
    again = re.compile(r"(modelzoo|triton(?!\._C))\b" if is_switched else r"modelzoo\b")
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    for name in list(filter(again.match, sys.modules)):
        del sys.modules[name]
    first, *rest = arguments
    sys.path[:0] = [os.getcwd() if first in ("-c", "-m") else str(Path(first).parent), *paths]
    sys.argv = rest if first in ("-c", "-m") else arguments
    if first == "-c":
        exec(rest[0], {"__name__": "__main__"})
    elif first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(first, run_name="__main__")
