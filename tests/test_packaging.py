"""The package works when installed outside the checkout, where the three links must have become real folders."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.download
@pytest.mark.skipif("HF_HUB_OFFLINE" in os.environ, reason="the build fetches setuptools")
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_generates(route, tmp_path):
    source, site, work = (tmp_path / name for name in ("source", "site", "work"))
    shutil.copytree(
        ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build")
    )
    if route == "wheel":
        run(sys.executable, "-m", "build", source)  # Builds the wheel from the sdist.
        (requirement,) = (source / "dist").glob("*.whl")
    else:
        for arguments in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=a", "-c", "user.email=a@example.org", "commit", "-m", "a"],
        ):
            run("git", *arguments, cwd=source)
        requirement = f"git+{source.as_uri()}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "modelzoo", "torch_modelzoo"}
    assert (site / "modelzoo" / "py.typed").exists()
    assert (site / "modelzoo" / "platforms" / "cpu" / "kernels.py").exists()

    work.mkdir()
    (work / "layers.py").write_text("raise SystemExit('shadowed')")
    options = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(site)}}
    if route == "git":  # Each copy would compile the kernels anew.
        options["env"]["MODELZOO_PLATFORM"] = "native"
    assert run(sys.executable, "-c", "import modelzoo.configs as c; print(c.__file__)", **options).startswith(str(site))
    settings = "model=tiny-llama", "sampling.max_new_tokens=3", "sampling.ignore_eos=true"
    run(site / "bin" / "modelzoo", "generate", *settings, "--prompt", "Hi", "--output", "out.jsonl", **options)
    assert len(json.loads((work / "out.jsonl").read_text())["token_ids"]) == 3
