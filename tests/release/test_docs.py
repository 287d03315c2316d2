import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from modelzoo.cli import main
from tests.models.parallel.test_torchrun import launchers
from tests.support import ROOT, SMOLLM2

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TORCHRUN = "torchrun --nproc-per-node 2"


def blocks_of(page, checkpoint=SMOLLM2):
    """The language and the code of each, but for those that show output."""
    text = page.read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", checkpoint)
    text = text.replace("model=smollm2-135m", f"model.source={checkpoint}") if Path(checkpoint).is_dir() else text
    return [
        block for block in re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE) if block[0] != "text"
    ]


def run_on_two_ranks(arguments):
    status, out, errors = launchers(arguments, forked=True)
    assert status == 0 and out, errors


def run_command(line):
    program, *arguments = shlex.split(line, comments=True)
    if line.startswith(TORCHRUN):
        run_on_two_ranks(arguments[2:])
    elif program in ("modelzoo", "scripts/modelzoo"):  # In this process, which has done the imports.
        assert main(arguments) == line.endswith("# fails"), line
    elif program != "scripts/test":  # That is what runs this.
        subprocess.run(line, shell=True, check=True)


@pytest.mark.download
@pytest.mark.parametrize("page", list(filter(blocks_of, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch, capsys, request, two_layers, quick_ceilings):
    if page.name == "evaluation.md":
        request.getfixturevalue("only_local_tasks")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    namespace = {"__name__": "__main__"}
    shown = re.findall("^They first part .*", page.read_text(), re.MULTILINE)
    is_whole = shown or page.name in ("README.md", "checkpoints.md")
    for language, code in blocks_of(page, SMOLLM2 if is_whole else two_layers):
        if file := re.match(r"# (\S+\.\w+)\n", code):
            Path(file[1]).write_text(code)
        elif code.startswith(f"# {TORCHRUN}"):
            Path("ranks.py").write_text(code)
            run_on_two_ranks(["ranks.py"])
        elif language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        else:
            assert language == "sh"
            for line in code.splitlines():
                run_command(line)
    out = capsys.readouterr().out
    assert all(line in out for line in shown)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor
