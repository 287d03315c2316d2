"""Checkpoints as they are found: older formats, cluttered folders, the Hub and its cache."""

import json
import os
import shutil
import sys
import threading
from functools import partial
from unittest import mock

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import modelzoo
from modelzoo.checkpoint import CheckpointError, source
from modelzoo.checkpoint.tokenizer import byte_tokenizer
from tests.checkpoint.hub import COMMIT, Hub
from tests.models.loading.test_adapters import EVERY_LINEAR, assert_same_logits, save_adapter
from tests.models.loading.test_checkpoints import edit_json, logits
from tests.support import reference


def pickle_weights(folder, shards=1, **options):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    files = ["pytorch_model.bin"] if shards == 1 else [f"pytorch_model-{index}.bin" for index in range(shards)]
    places = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        torch.save({name: tensors[name] for name in tensors if places[name] == file}, folder / file, **options)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


class TestPickles:
    @pytest.mark.parametrize("options", [{}, {"shards": 3}, {"_use_new_zipfile_serialization": False}], ids=str)
    def test_they_load(self, folder, tiny, options):
        assert torch.equal(logits(pickle_weights(folder, **options)), logits(tiny))

    def test_a_state_dict_of_every_family(self, checkpoint, tmp_path):
        shutil.copy(checkpoint / "config.json", tmp_path)
        torch.save(reference(checkpoint).state_dict(), tmp_path / "pytorch_model.bin")
        assert torch.equal(logits(tmp_path), logits(checkpoint))

    def test_code_in_one_is_not_run(self, folder):
        class Payload:
            def __reduce__(self):
                return os.mkdir, (str(folder / "ran"),)

        torch.save({"weight": Payload()}, pickle_weights(folder) / "pytorch_model.bin")
        with pytest.raises(CheckpointError, match="holds more than weights"):
            modelzoo.from_pretrained(folder)
        assert not (folder / "ran").exists()

    @pytest.mark.parametrize("zipped", [False, True])
    @pytest.mark.parametrize("kept", [0, 5, 200, 5000, -50])
    def test_a_truncated_one(self, folder, kept, zipped):
        file = pickle_weights(folder, _use_new_zipfile_serialization=zipped) / "pytorch_model.bin"
        file.write_bytes(file.read_bytes()[:kept])
        with pytest.raises(CheckpointError, match=r"pytorch_model\.bin is (truncated|damaged)"):
            modelzoo.from_pretrained(folder)

    def test_a_trainers_own_bundle(self, folder):
        torch.save({"model": {}, "step": 3}, pickle_weights(folder) / "pytorch_model.bin")
        with pytest.raises(CheckpointError, match="only a state dict"):
            modelzoo.from_pretrained(folder)


class TestFolders:
    def test_extra_files_are_left_alone(self, folder, tiny):
        save_file({"other": torch.ones(1)}, folder / "consolidated.safetensors")
        for name in ("pytorch_model.bin", "training_args.bin", "optimizer.pt", "._model.safetensors", ".DS_Store"):
            (folder / name).write_text("Not weights")
        (folder / "checkpoint-500").mkdir()
        (folder / "latest").symlink_to("nowhere")
        assert torch.equal(logits(folder), logits(tiny))

    def test_json_from_a_windows_editor(self, folder, tiny):
        for file in folder.glob("*.json"):
            file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
        assert torch.equal(logits(folder), logits(tiny))

    @pytest.mark.parametrize("pattern", ["*.json", "*.jinja"])
    def test_a_tokenizer_from_a_windows_editor(self, folder, tmp_path_factory, pattern):
        (clean := byte_tokenizer()).save_pretrained(folder)
        for file in folder.glob(pattern):
            file.write_text(file.read_text("utf-8"), encoding="utf-8-sig", newline="\r\n")
        tokenizer, chat = modelzoo.Engine.from_pretrained(folder).tokenizer, [{"role": "user", "content": "é"}]
        tokenizer.save_pretrained(saved := tmp_path_factory.mktemp("saved"))
        for loaded in (tokenizer, transformers.AutoTokenizer.from_pretrained(saved)):
            assert loaded.apply_chat_template(chat)["input_ids"] == clean.apply_chat_template(chat)["input_ids"]
        assert modelzoo.compare(modelzoo.from_pretrained(folder)).first is None

    def test_a_clone_without_git_lfs(self, folder):
        (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
        with pytest.raises(CheckpointError, match="git lfs pull"):
            modelzoo.from_pretrained(folder)

    @pytest.mark.parametrize("field", ["num_hidden_layers", "hidden_size", "vocab_size", "max_position_embeddings"])
    def test_sizes_beyond_the_limits(self, tiny, field):
        with pytest.raises(CheckpointError, match=f"{field} is 10,000,000,000, and the limit is"):
            modelzoo.from_config(tiny, overrides={field: 10**10})


class TestTheHub:
    @pytest.fixture
    def hub(self, tiny, tmp_path, monkeypatch):
        shutil.copytree(tiny, tmp_path / "hub" / "owner" / "tiny")
        with Hub(tmp_path / "hub") as hub:
            threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
            here = partial(source.snapshot_download, endpoint=hub.url, cache_dir=tmp_path / "cache", token=False)
            monkeypatch.setattr(source, "snapshot_download", here)
            monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
            yield hub
            hub.shutdown()

    @pytest.fixture
    def go_offline(self, monkeypatch):
        return lambda: monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def test_only_what_is_needed_is_downloaded(self, hub, tiny):
        for name in ("pytorch_model.bin", "consolidated.safetensors", "model.onnx"):
            (hub.root / "owner" / "tiny" / name).write_text("Large")
        assert torch.equal(logits(modelzoo.from_pretrained("owner/tiny")), logits(tiny))
        assert sorted(hub.downloaded) == ["config.json", "generation_config.json", "model.safetensors"]

    def test_pickled_shards_online_and_offline(self, hub, tiny, go_offline):
        pickle_weights(hub.root / "owner" / "tiny", shards=2)
        for _ in range(2):
            assert torch.equal(logits(modelzoo.from_pretrained("owner/tiny")), logits(tiny))
            go_offline()

    def test_an_adapter(self, hub, tiny):
        adapted = save_adapter(reference(tiny), hub.root / "owner" / "lora", **EVERY_LINEAR)
        assert_same_logits(modelzoo.from_pretrained("owner/tiny", adapter="owner/lora"), adapted)

    def test_links_into_the_cache(self, hub, tiny, tmp_path):
        model = modelzoo.from_pretrained("owner/tiny")
        snapshot = (repository := tmp_path / "cache" / "models--owner--tiny") / "snapshots" / COMMIT
        (tmp_path / "link").symlink_to(snapshot)
        assert (snapshot / "model.safetensors").is_symlink() and torch.equal(logits(tmp_path / "link"), logits(tiny))
        with pytest.raises(CheckpointError, match=f"Did you mean {snapshot}"):
            modelzoo.from_pretrained(repository)
        with pytest.raises(CheckpointError, match="cp -rL"):
            modelzoo.from_pretrained(shutil.copytree(snapshot, tmp_path / "copied", symlinks=True))

        (linked := tmp_path / "linked").mkdir()
        for file in snapshot.iterdir():
            (linked / file.name).symlink_to(file.resolve())
        model.lm_head.weight.data.zero_()
        model.save_pretrained(linked)
        assert not logits(linked).any() and torch.equal(logits(snapshot), logits(tiny))

    def test_offline(self, hub, tiny, go_offline):
        shutil.copytree(tiny, hub.root / "owner" / "partly")
        modelzoo.from_pretrained("owner/tiny")
        modelzoo.from_pretrained("owner/partly", device="meta")
        go_offline()
        assert torch.equal(logits(modelzoo.from_pretrained("owner/tiny")), logits(tiny))
        with pytest.raises(CheckpointError, match="HF_HUB_OFFLINE"):
            modelzoo.from_pretrained("owner/partly")
        with pytest.raises(CheckpointError, match="nor wholly in the cache, and HF_HUB_OFFLINE is set"):
            modelzoo.from_pretrained("owner/other")

    def test_refusals_say_what_to_do(self, hub):
        with pytest.raises(CheckpointError, match="Check the spelling or, if it is private"):
            modelzoo.from_pretrained("owner/tyni")
        with pytest.raises(CheckpointError, match="has no revision 'v9'"):
            modelzoo.from_pretrained("owner/tiny", revision="v9")
        hub.gated.add("owner/tiny")
        with pytest.raises(
            CheckpointError, match=r"is gated: accept its terms at .*owner/tiny, then run `hf auth login`"
        ):
            modelzoo.from_pretrained("owner/tiny")

    @pytest.fixture
    def fail_with(self, monkeypatch):
        """Makes the Hub's HTTP client, whichever that is, raise its error of this name."""
        client = huggingface_hub.get_session()
        library = sys.modules[type(client).__module__.partition(".")[0]]
        return lambda name: monkeypatch.setattr(client, "send", mock.Mock(side_effect=getattr(library, name)("why")))

    @pytest.mark.parametrize("name", ["ProxyError", "TooManyRedirects", "DecodingError", "InvalidURL"])
    def test_the_http_clients_errors(self, hub, fail_with, name):
        fail_with(name)
        with pytest.raises(CheckpointError, match=rf"'owner/tiny' .* could not be downloaded \({name}: why\)"):
            modelzoo.from_pretrained("owner/tiny")

    def test_the_cache_serves_when_a_proxy_refuses(self, hub, tiny, fail_with):
        modelzoo.from_pretrained("owner/tiny")
        fail_with("ProxyError")
        assert torch.equal(logits(modelzoo.from_pretrained("owner/tiny")), logits(tiny))

    def test_a_repository_with_its_own_code(self, hub):
        repository = hub.root / "owner" / "tiny"
        (repository / "own.py").write_text("raise SystemExit")
        edit_json(repository / "config.json", auto_map={"AutoModelForCausalLM": "own.LlamaForCausalLM"})
        with pytest.raises(CheckpointError, match="its own code"):
            modelzoo.from_pretrained("owner/tiny")
        assert "model.safetensors" not in hub.downloaded
