import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import modelzoo
from modelzoo.checkpoint import CheckpointError, writing
from tests.support import TINY, ids_tensor, noisy, reference, save_tiny_llama

K_PROJ = "model.layers.1.self_attn.k_proj.weight"


def edit_tensors(folder, changes):
    tensors = {**load_file(folder / "model.safetensors"), **changes}
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, folder / "edited")
    (folder / "edited").replace(folder / "model.safetensors")


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@torch.no_grad()
def logits(model):
    model = modelzoo.from_pretrained(model) if isinstance(model, Path) else model
    return model(ids_tensor([5, 9, 2, 77])).logits


class TestLoading:
    def test_shards_equal_a_single_file(self, tiny, tmp_path):
        sharded = save_tiny_llama(tmp_path, {"max_shard_size": "8KB"})
        assert len(list(sharded.glob("*.safetensors"))) > 5
        assert torch.equal(logits(sharded), logits(tiny))

    def test_dtype_is_the_configs_or_else_the_tensors(self, folder):
        edit_tensors(folder, {name: t.half() for name, t in load_file(folder / "model.safetensors").items()})
        edit_json(folder / "config.json", dtype="bfloat16")
        assert modelzoo.from_pretrained(folder).dtype == torch.bfloat16
        assert modelzoo.from_pretrained(folder, dtype=torch.float32).dtype == torch.float32
        edit_json(folder / "config.json", dtype=None)
        assert modelzoo.from_pretrained(folder).dtype == torch.float16

    def test_nothing_is_drawn_at_random(self, tiny):
        state = torch.get_rng_state()
        modelzoo.from_pretrained(tiny, device="cpu")
        assert torch.equal(torch.get_rng_state(), state)

    def test_meta_needs_no_weights(self, folder):
        (folder / "model.safetensors").unlink()
        assert modelzoo.from_pretrained(folder, device="meta").device.type == "meta"

    def test_saved_rotary_buffers_are_ignored(self, folder, tiny):
        names = ("inv_freq", "cos_cached", "sin_cached")
        edit_tensors(folder, {f"model.layers.0.self_attn.rotary_emb.{name}": torch.randn(8) for name in names})
        assert torch.equal(logits(folder), logits(tiny))

    @pytest.mark.parametrize("stored", ["embedding", "head", "both"])
    def test_tied_embeddings(self, tmp_path, stored):
        folder = save_tiny_llama(tmp_path, tie_word_embeddings=True)
        expected, matrix = logits(folder), load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
        head, embedding = (None if stored == other else matrix for other in ("embedding", "head"))
        edit_tensors(folder, {"lm_head.weight": head, "model.embed_tokens.weight": embedding})
        model = modelzoo.from_pretrained(folder)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert torch.equal(logits(model), expected)

    def test_a_stored_head_that_differs_is_not_tied_away(self, folder, tiny):
        edit_json(folder / "config.json", tie_word_embeddings=True)
        assert torch.equal(logits(folder), logits(tiny))

    def test_tensors_that_an_override_drops_are_reported(self, tiny, caplog):
        model = modelzoo.from_pretrained(tiny, overrides={"num_hidden_layers": 1})
        modelzoo.from_pretrained(tiny, overrides={"tie_word_embeddings": True})
        assert len(model.model.layers) == 1
        assert "model.layers.1.input_layernorm.weight" in caplog.text
        assert "lm_head.weight" in caplog.text

    def test_an_override_can_lift_a_refusal(self, folder, tiny):
        edit_json(folder / "config.json", hidden_act="mystery")
        assert torch.equal(logits(modelzoo.from_pretrained(folder, overrides={"hidden_act": "silu"})), logits(tiny))

    @pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
    def test_peak_memory_is_the_model_and_one_shard(self, tmp_path):
        fields = {**TINY, "hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 12}
        modelzoo.from_config(fields).save_pretrained(tmp_path, max_shard_size="32MB")
        sizes = [file.stat().st_size for file in tmp_path.glob("*.safetensors")]
        code = (
            "import re, sys, modelzoo\n"
            "peak = lambda: 1024 * int(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])\n"
            "modelzoo.from_pretrained(sys.argv[1], device='meta'); before = peak()\n"
            "modelzoo.from_pretrained(sys.argv[1], device='cpu'); print(peak() - before)"
        )
        growth = int(subprocess.check_output([sys.executable, "-c", code, tmp_path]))
        assert 0.9 * sum(sizes) < growth < sum(sizes) + max(sizes) + 16e6  # The rest is code paged in on first use.


class TestBadCheckpoints:
    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({K_PROJ: None}, f"missing 1 .*{K_PROJ}"),
            ({"lm_head.weight": None}, "missing 1 .*lm_head.weight"),
            ({"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}, "extra .*q_proj.bias"),
            ({K_PROJ: torch.ones(1, 48)}, rf"{K_PROJ} is \[1, 48\], not \[32, 48\]"),
            ({K_PROJ: torch.ones(32, 48, dtype=torch.int8)}, "Quantized .* I8"),
            ({K_PROJ: torch.ones(32, 48).to(torch.float8_e4m3fn)}, "Quantized .* F8_E4M3"),
        ],
    )
    def test_tensors(self, folder, changes, message):
        edit_tensors(folder, changes)
        with pytest.raises(CheckpointError, match=message):
            modelzoo.from_pretrained(folder)

    def test_an_override_excuses_only_what_it_drops(self, folder):
        edit_tensors(folder, {"stray": torch.ones(1)})
        with pytest.raises(CheckpointError, match=r"extra .*: stray\."):
            modelzoo.from_pretrained(folder, overrides={"num_hidden_layers": 1})

    @pytest.mark.parametrize("kept", [0, 5, 200, -1])
    def test_a_truncated_file(self, folder, kept):
        file = folder / "model.safetensors"
        file.write_bytes(file.read_bytes()[:kept])
        with pytest.raises(CheckpointError, match=r"model\.safetensors is truncated"):
            modelzoo.from_pretrained(folder)

    def test_a_missing_shard_and_one_outside_the_folder(self, tmp_path):
        folder = save_tiny_llama(tmp_path, {"max_shard_size": "50KB"})
        shard = next(folder.glob("model-00002-*"))
        shard.unlink()
        with pytest.raises(CheckpointError, match=f"has no {shard.name}"):
            modelzoo.from_pretrained(folder)
        edit_json(folder / "model.safetensors.index.json", weight_map={"x": "../model.safetensors"})
        with pytest.raises(CheckpointError, match="no safetensors file beside it"):
            modelzoo.from_pretrained(folder)

    def test_code_that_a_checkpoint_names_is_not_run(self, folder):
        (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
        auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
        edit_json(folder / "config.json", auto_map=auto_map)
        (folder / "tokenizer.json").write_text("{}")
        (folder / "tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": ["custom.Tokenizer", null]}}')
        with pytest.raises(CheckpointError, match="tokenizer"):
            modelzoo.Engine.from_pretrained(folder)
        edit_json(folder / "config.json", modelzoo_parts={"model.norm": "custom.Norm"})
        with pytest.raises(CheckpointError, match="custom parts"):
            modelzoo.from_pretrained(folder)
        assert not (folder / "ran").exists()

    def test_sources_that_are_not_checkpoints(self, folder):
        with pytest.raises(CheckpointError, match="neither a folder nor a Hub id"):
            modelzoo.from_pretrained(folder / "absent")
        with pytest.raises(CheckpointError, match="is a file"):
            modelzoo.from_pretrained(folder / "config.json")
        with pytest.raises(CheckpointError, match=r"no config\.json"):
            modelzoo.from_pretrained(folder.parent)
        (folder / "config.json").write_text("{")
        with pytest.raises(CheckpointError, match="not valid JSON"):
            modelzoo.from_pretrained(folder)


class TestSaving:
    @pytest.mark.parametrize("tied", [False, True])
    @pytest.mark.parametrize("max_shard_size", ["5GB", "20KB"])
    def test_transformers_loads_what_is_saved(self, tmp_path, tied, max_shard_size):
        fields = {**TINY, "tie_word_embeddings": tied, "attention_bias": True}
        model = noisy(modelzoo.from_config(fields, overrides={"rope_theta": 50.0}))
        model.save_pretrained(tmp_path, max_shard_size=max_shard_size)
        assert torch.equal(logits(tmp_path), logits(model))
        torch.testing.assert_close(logits(reference(tmp_path)), logits(model), atol=1e-4, rtol=0)

    def test_saving_over_a_checkpoint_replaces_its_weights_and_nothing_else(self, folder):
        (folder / "notes.txt").write_text("mine")
        model = noisy(modelzoo.from_pretrained(folder))
        model.save_pretrained(folder, max_shard_size="20KB")
        assert torch.equal(logits(folder), logits(model))
        model.save_pretrained(folder)
        names = {"config.json", "generation_config.json", "model.safetensors", "notes.txt"}
        assert {file.name for file in folder.iterdir()} == names

    @pytest.mark.parametrize(
        ("owner", "function", "fails_at"), [(writing, "save_file", 2), *((Path, "rename", n) for n in (1, 3, 5))]
    )
    def test_an_interrupted_save_leaves_the_old_checkpoint(self, folder, monkeypatch, owner, function, fails_at):
        before = {file.name: file.read_bytes() for file in folder.iterdir()}
        original, calls = getattr(owner, function), []

        def interrupted(*args):
            calls.append(args)
            if len(calls) == fails_at:
                raise KeyboardInterrupt
            return original(*args)

        monkeypatch.setattr(owner, function, interrupted)
        with pytest.raises(KeyboardInterrupt):
            noisy(modelzoo.from_pretrained(folder)).save_pretrained(folder, max_shard_size="20KB")
        assert {file.name: file.read_bytes() for file in folder.iterdir()} == before

    @pytest.mark.parametrize(
        "change",
        [
            lambda decoder: decoder.layers.pop(1),
            lambda decoder: setattr(decoder.rotary_emb, "base", 5.0),
            lambda decoder: setattr(decoder.layers[0].self_attn.attn, "sliding_window", 3),
        ],
    )
    def test_a_model_that_has_outgrown_its_config_is_refused(self, tiny, tmp_path, change):
        model = modelzoo.from_pretrained(tiny)
        change(model.model)
        with pytest.raises(ValueError, match="no longer fits its config"):
            model.save_pretrained(tmp_path)

    def test_assigning_a_state_dict_keeps_the_tie(self, tmp_path):
        source, model = (modelzoo.from_config({**TINY, "tie_word_embeddings": True}, device=d) for d in (None, "meta"))
        model.load_state_dict(source.state_dict(), assign=True)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        model.train().save_pretrained(tmp_path)
        assert torch.equal(logits(tmp_path), logits(source))
