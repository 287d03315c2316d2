"""Finding the files of a checkpoint or an adapter, in a folder or on the Hugging Face Hub."""

import json
import logging
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import tqdm

logger = logging.getLogger(__name__)

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS_INDEX = "model.safetensors.index.json"
#: The prefix of the folder to which a save moves the files that it replaces.
PREVIOUS = ".modelzoo-previous-"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOKENIZER_FILES = (
    *VOCABULARIES,
    "tokenizer_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)
_SMALL_FILES = (CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES)
#: For each kind of folder, in order of preference. Each may be sharded instead, under an index.
_WEIGHTS = {
    CONFIG: ("model.safetensors", "pytorch_model.bin"),
    ADAPTER_CONFIG: ("adapter_model.safetensors", "adapter_model.bin"),
}
_LFS_POINTER = b"version https://git-lfs"


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged, or does not fit the model."""


class _DownloadBar(tqdm):
    """Stays away when the files are already in the cache."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 1, "leave": False})


class Source:
    """A folder with a `config` file. From the Hub, the small files come at once and the weights only when asked for."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None, config: str = CONFIG) -> None:
        self.name = os.fspath(source)
        self.folder = Path(source).expanduser()
        self._config = config
        self._on_hub = not self.folder.is_dir()
        if self._on_hub:
            if self.folder.is_file():
                raise CheckpointError(f"'{self.name}' is a file. Give the folder that holds {config}, or a Hub id.")
            self.folder = self._download(list(_SMALL_FILES), revision)
        elif revision is not None:
            raise ValueError(f"revision applies to Hub ids, but '{self.name}' is a folder.")
        self.folder = self.folder.absolute()
        for file in self.folder.iterdir():
            if any(map(file.match, _SMALL_FILES)):  # An optional file would otherwise count as absent.
                _check_link(file)
        if not (self.folder / config).exists():
            raise CheckpointError(f"There is no {config} in '{self.name}'.{self._what_was_meant()}")
        if config == CONFIG and (self.folder / ADAPTER_CONFIG).exists():
            logger.warning("'%s' also holds an adapter, which is applied only if you pass it as adapter=.", self.name)

    def weight_files(self) -> list[Path]:
        for single in _WEIGHTS[self._config]:
            index = f"{single}.index.json"
            if not self._has(single) and not self._has(index):
                self._fetch([single, index])
            if self._has(single) or self._has(index):
                return self._present([single] if self._has(single) else _listed_shards(self.folder / index))
        names = " or ".join(_WEIGHTS[self._config])
        raise CheckpointError(f"'{self.name}' has no {names}.{self._if_on_hub()}")

    def has_code(self, reference: str) -> bool:
        """Whether the class that an `auto_map` names is beside the weights, or in another repository."""
        if "--" in reference:
            return True
        name = f"{reference.partition('.')[0]}.py"
        self._fetch([] if self._has(name) else [name])
        return self._has(name)

    def _has(self, name: str) -> bool:
        _check_link(self.folder / name)
        return (self.folder / name).is_file()

    def _present(self, names: list[str]) -> list[Path]:
        self._fetch([name for name in names if not self._has(name)])
        for name in names:
            if not self._has(name):
                raise CheckpointError(f"'{self.name}' has no {name}.{self._if_on_hub()}")
            check_not_pointer(self.folder / name)
        return [self.folder / name for name in names]

    def _if_on_hub(self) -> str:
        return " If the Hub has it, download it while online, with HF_HUB_OFFLINE unset." if self._on_hub else ""

    def _what_was_meant(self) -> str:
        for previous in self.folder.glob(f"{PREVIOUS}*/{self._config}"):
            return f" A save was killed while it replaced the files. Those that it had moved are in {previous.parent}."
        if (self.folder / ADAPTER_CONFIG).exists():
            base = read_json(self.folder / ADAPTER_CONFIG).get("base_model_name_or_path") or "its base model"
            return f" It is an adapter: load {base}, and pass this as adapter=."
        below = sorted(file for level in ("*", "snapshots/*") for file in self.folder.glob(f"{level}/{self._config}"))
        return f" Did you mean {below[-1].parent}?" if below else ""

    def _fetch(self, names: list[str]) -> None:
        if self._on_hub and names:
            # The snapshot's name is its commit. Without one file that is sure to exist, the Hub's client warns.
            self._download([self._config, *names], revision=self.folder.name)

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        download = partial(
            snapshot_download, self.name, revision=revision, allow_patterns=patterns, tqdm_class=_DownloadBar
        )
        try:
            return Path(download())
        except HFValidationError:
            raise CheckpointError(f"'{self.name}' is neither a folder nor a Hub id.") from None
        except Exception as error:  # Those of the HTTP and Xet clients share no base, and vary with the version.
            if type(error).__name__ == "ProxyError":  # The one lost connection after which it does not try the cache.
                with suppress(OSError):
                    return Path(download(local_files_only=True))
            if (incomplete := getattr(error, "snapshot_path", None)) is None:
                raise CheckpointError(f"'{self.name}' {_why_not_downloaded(error, self.name, revision)}") from error
            logger.warning("Using the part of '%s' that is in the cache. %s", self.name, error)
            return Path(incomplete)


def _why_not_downloaded(error: Exception, name: str, revision: str | None) -> str:
    if isinstance(error, GatedRepoError):
        return f"is gated: accept its terms at https://huggingface.co/{name}, then run `hf auth login` or set HF_TOKEN."
    if isinstance(error, RevisionNotFoundError):
        return f"has no revision '{revision}'."
    if isinstance(error, RepositoryNotFoundError):
        return "is neither a folder nor on the Hub. Check the spelling or, if it is private, run `hf auth login`."
    if isinstance(error.__cause__, OfflineModeIsEnabled):
        return "is neither a folder nor wholly in the cache, and HF_HUB_OFFLINE is set. Unset that to download it."
    cause = error.__cause__ or error
    reason = f"{type(cause).__name__}: {cause}".partition("\n")[0].strip(": ")
    return f"is not a folder, and could not be downloaded ({reason}). Check the name, the network and the disk."


def check_not_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise CheckpointError(f"{path} is only a pointer: run `git lfs pull` there.")


def _check_link(file: Path) -> None:
    if file.is_symlink() and not file.exists():
        raise CheckpointError(
            f"{file} is a link to {file.readlink()}, which is not there. Copy a folder out of the Hub's cache with "
            "`cp -rL`, which copies what its links point to."
        )


def _listed_shards(index: Path) -> list[str]:
    weight_map, suffix = read_json(index).get("weight_map"), index.suffixes[0]
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{index} has no weight_map.")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name or not name.endswith(suffix):
            raise CheckpointError(f"{index} lists {name!r}, which is no {suffix[1:]} file beside it.")
    return sorted(set(weight_map.values()))


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise CheckpointError(f"There is no {path.name} in {path.absolute().parent}.") from None
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object.")
    return content
