import subprocess
import sys

import pytest
from hydra import compose, initialize_config_module

import modelzoo
from modelzoo.cli import main
from modelzoo.cli.settings import compose_settings
from modelzoo.runtime.requests.options import Options


class TestConfigFiles:
    @pytest.mark.parametrize(
        "saving", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}, {"encoding": "utf-16"}], ids=str
    )
    def test_as_people_save_them(self, tmp_path, saving):
        text = "model:\n  source: модели/小 (1)  # 注\n\n  parts:\n    '*.mlp': a.B\n"
        text += "engine:\nsampling:\n  stop: [。]\n  seed: 1\n"
        (file := tmp_path / "設定.yml").write_text(text, **{"encoding": "utf-8"} | saving)
        settings = compose_settings(["sampling.seed=2", "model.parts.norm=a.C"], file)
        expected = "model.source=модели/小 (1)", "model.parts.*.mlp=a.B", "model.parts.norm=a.C", "sampling.stop=['。']"
        assert settings == compose_settings([*expected, "sampling.seed=2"], None)
        assert settings["model"]["source"] == "модели/小 (1)"

    def test_presets_and_a_hydra_programs_own_groups(self, tmp_path):
        (file := tmp_path / "run.yaml").write_text("model: tiny-gpt2\nsampling: greedy\n")
        assert compose_settings([], file) == compose_settings(["model=tiny-gpt2", "sampling=greedy"], None)
        assert compose_settings(["model=gpt2"], file) == compose_settings(["model=gpt2", "sampling=greedy"], None)
        (tmp_path / "sampling").mkdir()
        (tmp_path / "sampling" / "hot.yaml").write_text("defaults: [schema, _self_]\ntemperature: 2\nseed: 5")
        file.write_text("defaults: [{model: gpt2}, {sampling: hot}, _self_]\nsampling: {seed: 6}\nhydra: {run: {}}")
        expected = "model=gpt2", "sampling.temperature=2", "sampling.seed=6"
        assert compose_settings([], file) == compose_settings(expected, None)


@pytest.mark.parametrize("command", [[], ["eval"], ["bench"]], ids=str)
def test_help_imports_nothing_heavy(command):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "modelzoo", *command, "--help"], capture_output=True, text=True
    )
    assert "usage: modelzoo" in result.stdout
    assert not [name for name in ("torch", "hydra", "numpy") if f" {name}\n" in result.stderr]


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"modelzoo {modelzoo.__version__}\n"


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("--model org/name", "model.source=org/name"),
        ("--model=gpt2", "Use model=gpt2"),
        ("--temperature 0.7", "sampling.temperature=0.7"),
        ("--max-tokens 5", "sampling.max_new_tokens=5"),
        ("--torch_dtype float16", "model.dtype=float16"),
        ("--do_sample", "sampling.temperature=1"),
        ("--system Hi", "chat --system"),
        ("org/name", "model.source=org/name"),
        ("model=org/name", "model.source=org/name"),
        ("model=~/модели", "model.source=~/модели"),
        ("model.name=a", "model.source="),
        ("top_p=0.5", "sampling.top_p=0.5"),
        ("prompt=Hi", "Use --prompt"),
        ("model=tiny-llama sampling.max_tokens=5", "sampling.max_new_tokens="),
        ("model=tiny-llama +sampling.max_tokens=5", "sampling.max_new_tokens="),
        ("model=tiny-llama sampling.temprature=1", "sampling.temperature="),
        ("model=tiny-llama engine.dtype=float16", "model.dtype="),
        ("--config hub.yaml", "model.source=org/name"),
        ("--config openai.yaml", "sampling.max_new_tokens="),
    ],
)
def test_a_habit_from_elsewhere_is_told_our_spelling(words, advice, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hub.yaml").write_text("model: org/name")
    (tmp_path / "openai.yaml").write_text("model: tiny-llama\nsampling: {max_tokens: 5}")
    with pytest.raises(SystemExit, match=r"[12]"):
        sys.exit(main(["generate", *words.split(), "--prompt", "a"]))
    assert advice in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.download
def test_the_sampling_group_suits_every_method(engine):
    with initialize_config_module("modelzoo.configs", version_base="1.3"):
        sampling = compose("config", ["sampling.max_new_tokens=4", "sampling.stop=[z,zz]"]).sampling
    assert "".join(engine.stream("a", **sampling)) == engine.generate("a", **sampling)[0].text
    assert set(sampling) == {"n", *Options.__annotations__}
