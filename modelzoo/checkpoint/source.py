"""Finding a checkpoint's files, in a folder or on the Hugging Face Hub."""

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils.tqdm import tqdm

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TOKENIZER_EXTRAS = (
    "tokenizer_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
)


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged, or does not fit the model."""


class _DownloadBar(tqdm):
    """Stays away when the files are already in the cache."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 1, "leave": False})


class Source:
    """A checkpoint folder. From the Hub, the small files come at once and the weights only when asked for."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(source)
        self.folder = Path(source).expanduser()
        self._on_hub = not self.folder.is_dir()
        if self._on_hub:
            if self.folder.is_file():
                raise CheckpointError(f"'{self.name}' is a file. Give the folder that holds {CONFIG}, or a Hub id.")
            small_files = [CONFIG, GENERATION_CONFIG, WEIGHTS_INDEX, *VOCABULARIES, *_TOKENIZER_EXTRAS]
            self.folder = self._download(small_files, revision)
        elif revision is not None:
            raise ValueError(f"revision applies to Hub ids, but '{self.name}' is a folder.")
        self.folder = self.folder.absolute()

    def weight_files(self) -> list[Path]:
        # Like transformers, prefer the single file. From the Hub, its absence only means "not downloaded yet".
        names = [WEIGHTS]
        if (self.folder / WEIGHTS_INDEX).exists() and not (self.folder / WEIGHTS).exists():
            names = listed_shards(self.folder)
        if self._on_hub and not all((self.folder / name).exists() for name in names):
            self._download(names, revision=self.folder.name)  # The snapshot's name is its commit.
        for name in names:
            if not (self.folder / name).is_file():
                pickled = any(self.folder.glob("pytorch_model*.bin"))
                hint = " Pickled pytorch_model.bin files are not read: convert them to safetensors." if pickled else ""
                raise CheckpointError(f"The checkpoint '{self.name}' has no {name}.{hint}")
        return [self.folder / name for name in names]

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        try:
            return Path(
                snapshot_download(self.name, revision=revision, allow_patterns=patterns, tqdm_class=_DownloadBar)
            )
        except HFValidationError:
            raise CheckpointError(f"'{self.name}' is neither a folder nor a Hub id.") from None
        except GatedRepoError as error:
            raise CheckpointError(f"'{self.name}' is gated: accept its terms, then run `hf auth login`.") from error
        except RevisionNotFoundError as error:
            raise CheckpointError(f"'{self.name}' has no revision '{revision}'.") from error
        except (RepositoryNotFoundError, OSError) as error:
            raise CheckpointError(f"'{self.name}' is not a folder, and the Hub did not provide it: {error}") from error


def listed_shards(folder: Path) -> list[str]:
    """The file names in a folder's weight index."""
    weight_map = read_json(folder / WEIGHTS_INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{folder / WEIGHTS_INDEX} has no weight_map.")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name or not name.endswith(".safetensors"):
            raise CheckpointError(f"{folder / WEIGHTS_INDEX} lists {name!r}, which is no safetensors file beside it.")
    return sorted(set(weight_map.values()))


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise CheckpointError(f"There is no {path.name} in {path.parent}.") from None
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object.")
    return content
