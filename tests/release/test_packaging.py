"""The package is whole when installed, even from a clone where git has made text files of the three links."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

LINKED = ("configs", "layers", "platforms")


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def clone(folder, has_links):
    shutil.copytree(
        ROOT, folder, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    )
    for name in () if has_links else LINKED:
        (link := folder / "modelzoo" / name).unlink()
        link.write_text(f"../{name}")
    return folder


def install(*arguments):
    offline = "--no-deps", "--no-index", "--no-build-isolation", "--no-compile"
    run(sys.executable, "-m", "pip", "install", *offline, *arguments)


def files_in(folder):
    return {path.relative_to(folder) for pattern in ("*.py", "*.yaml", "py.typed") for path in folder.rglob(pattern)}


@pytest.mark.parametrize(("route", "has_links"), [("sdist", False), ("git", True)])
def test_an_installed_copy_generates(route, has_links, tmp_path):
    source, site, work = clone(tmp_path / "source", has_links), tmp_path / "site", tmp_path / "work"
    if route == "sdist":
        run(sys.executable, "-m", "build", "--no-isolation", source)  # Builds the wheel from the sdist.
        (requirement,) = (source / "dist").glob("*.whl")
    else:
        for arguments in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=a", "-c", "user.email=a@example.org", "commit", "-m", "a"],
        ):
            run("git", *arguments, cwd=source)
        requirement = f"git+{source.as_uri()}"
    install("--target", site, requirement)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "modelzoo", "torch_modelzoo"}
    linked = {name / file for name in LINKED for file in files_in(ROOT / name)}
    assert files_in(site / "modelzoo") == files_in(ROOT / "modelzoo") | linked

    work.mkdir()
    (work / "layers.py").write_text("raise SystemExit('shadowed')")
    path = os.pathsep.join((str(site), os.environ["PYTHONPATH"]))
    # Each copy would compile the kernels anew.
    options = {"cwd": work, "env": os.environ | {"PYTHONPATH": path, "MODELZOO_PLATFORM": "native"}}
    assert run(sys.executable, "-c", "import modelzoo.configs as c; print(c.__file__)", **options).startswith(str(site))
    settings = "model=tiny-llama", "sampling.max_new_tokens=3", "sampling.ignore_eos=true"
    run(site / "bin" / "modelzoo", "generate", *settings, "--prompt", "Hi", "--output", "out.jsonl", **options)
    assert len(json.loads((work / "out.jsonl").read_text())["token_ids"]) == 3


def test_an_editable_install_needs_no_links(tmp_path):
    source, site = clone(tmp_path / "source", has_links=False), tmp_path / "site"
    install("--target", site, "--editable", source)
    code = f"""
import site, sys
site.addsitedir({str(site)!r})
sys.path += {[path for path in sys.path if "-packages" in path]}
from importlib.util import find_spec
from modelzoo.cli.settings import compose_settings
print(compose_settings(["model=gpt2"], None)["model"]["source"])
print(*(find_spec("modelzoo." + name).origin for name in {LINKED}), sep="\\n")
"""
    printed = run(sys.executable, "-I", "-S", "-c", code)  # Out of reach of this environment's own copy.
    assert printed.splitlines() == ["openai-community/gpt2", *(str(source / name / "__init__.py") for name in LINKED)]
