import runpy
import shutil
import tomllib
from pathlib import Path

import hydra
import pytest
import torch
import transformers

import modelzoo
import modelzoo.configs
from modelzoo.cli import main
from modelzoo.conformance.families import FAMILY_OPTIONS
from tests.processes import forked_python
from tests.release.test_docs import blocks_of
from tests.support import (
    DEVICE,
    ROOT,
    SMOLLM2,
    TINY,
    assert_follows,
    ids_tensor,
    install_stub,
    noisy,
    random_prompts,
    reference,
)

EXAMPLES = ROOT / "examples"
PRESETS = sorted(file.stem for file in (Path(modelzoo.configs.__file__).parent / "model").glob("*.yaml"))


def run(*arguments, **options):
    result = forked_python(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def composed(*overrides):
    with hydra.initialize_config_module("modelzoo.configs", version_base="1.3"):
        return hydra.compose("config", list(overrides))


def test_custom_norm(capsys):
    runpy.run_path(EXAMPLES / "custom_norm.py", run_name="__main__")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["model.norm", "GatedNorm", "forward_cpu"] in rows
    assert rows[-1] == ["forward_cpu", "agrees", "with", "forward_native"]


@pytest.fixture
def granite(tmp_path):
    multipliers = {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
    }
    config = transformers.GraniteConfig(**{**TINY, "model_type": "granite"}, **multipliers)
    noisy(transformers.GraniteForCausalLM(config)).save_pretrained(tmp_path / "granite")
    return tmp_path / "granite"


def test_new_family(granite, tmp_path):
    assert len((EXAMPLES / "new_family.py").read_text().splitlines()) < 60
    runpy.run_path(EXAMPLES / "new_family.py", run_name="__main__")
    engine, prompts = modelzoo.Engine.from_pretrained(granite), random_prompts(3, 9)
    engine.model.save_pretrained(tmp_path / "saved")
    assert_follows(reference(tmp_path / "saved"), prompts, engine.generate(prompts, max_new_tokens=6))


def test_a_family_is_found_by_import_or_by_entry_point(granite, tmp_path):
    command = "-m", "modelzoo", "explain", f"model.source={granite}"
    assert "Fallbacks: none" in run(*command, "--import", "new_family", cwd=EXAMPLES)
    (documented,) = (code for language, code in blocks_of(ROOT / "docs" / "custom-models.md") if language == "toml")
    ((group, entries),) = tomllib.loads(documented)["project"]["entry-points"].items()
    install_stub(tmp_path, f"[{group}]\ngranite = {entries['granite']}\n")
    (tmp_path / "my_package").mkdir()
    shutil.copy(EXAMPLES / "new_family.py", tmp_path / "my_package" / "granite.py")
    assert "Fallbacks: none" in run(*command, path=tmp_path)


def test_own_module():
    model = noisy(runpy.run_path(EXAMPLES / "own_module.py", run_name="__main__")["OneBlock"]()).to(DEVICE)
    engine, prompts = modelzoo.Engine(model, max_batch_tokens=8), random_prompts(1, 11, 4)
    for prompt, result in zip(prompts, engine.generate(prompts, max_new_tokens=6), strict=True):
        best = model(ids_tensor(prompt + result.token_ids))[0, len(prompt) - 1 : -1].log_softmax(-1).max(-1)
        assert result.token_ids == best.indices.tolist()
        assert engine.score(prompt, [result.token_ids])[0].logprobs == pytest.approx(best.values.tolist(), abs=1e-4)
    with pytest.raises(ValueError, match="outside the vocabulary of 256"):
        engine.generate([256])
    with pytest.raises(TypeError, match="no modelzoo Attention layer"):
        modelzoo.Engine(torch.nn.Embedding(4, 4))


def test_sweep(tmp_path):
    overrides = "model=tiny-llama,tiny-mixtral", "sampling.temperature=0,1", "+model.overrides.num_hidden_layers=1"
    lines = run(EXAMPLES / "sweep" / "sweep.py", "--multirun", *overrides, cwd=tmp_path).splitlines()
    results = dict(line.split(": ") for line in lines if " at temperature " in line)
    assert list(results) == [f"{name} at temperature {t}" for name in ("llama", "mixtral") for t in (0.0, 1.0)]
    assert len(set(results.values())) == 4


@pytest.mark.download
def test_finetune(tmp_path):
    assert run(EXAMPLES / "finetune.py", tmp_path, SMOLLM2).endswith("model zoo is a llama named Ada.\n")


def test_each_family_has_a_tiny_preset_that_runs_with_no_download(capsys):
    tiny = [name for name in PRESETS if name.startswith("tiny-")]
    assert {hydra.utils.instantiate(composed(f"model={name}").model).config.model_type for name in tiny} == set(
        FAMILY_OPTIONS
    )
    for name in tiny:
        assert main(["score", f"model={name}", "--prompt", "é!"]) == 0
        assert '"token_ids": [102, 0]' in capsys.readouterr().out


@pytest.mark.parametrize("name", PRESETS)
def test_a_typo_fails_in_every_preset(name):
    assert composed(f"model={name}", "model.dtype=float32").model.dtype == "float32"
    with pytest.raises(hydra.errors.ConfigCompositionException, match="dtpye"):
        composed(f"model={name}", "model.dtpye=float32")
