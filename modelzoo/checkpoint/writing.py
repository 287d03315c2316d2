"""Writing a standard Hugging Face folder without endangering the checkpoint that is already there."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from torch import Tensor

from modelzoo.checkpoint.locking import locked
from modelzoo.checkpoint.source import CONFIG, PREVIOUS, WEIGHTS_INDEX

_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_STAGED = ".modelzoo-saving-"


def write_checkpoint(
    folder: Path, tensors: Mapping[str, Tensor], documents: Mapping[str, Mapping[str, Any]], max_shard_size: int | str
) -> None:
    """Write `tensors` and the JSON `documents`, by file name. Files in `folder` that are not a model's stay."""
    folder.mkdir(parents=True, exist_ok=True)
    split = split_state_dict_into_shards_factory(
        dict(tensors),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_size,
    )
    if split.is_sharded:
        documents = {**documents, WEIGHTS_INDEX: {"metadata": split.metadata, "weight_map": split.tensor_to_filename}}
    with locked(folder), _staging(folder) as staged:
        for name, document in documents.items():
            (staged / name).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
        for name, members in split.filename_to_tensors.items():
            save_file(
                _apart({key: tensors[key].cpu().contiguous() for key in members}), staged / name, {"format": "pt"}
            )
            shutil.copymode(staged / CONFIG, staged / name)  # safetensors ignores the umask.
        for file in staged.iterdir():  # A power cut must not find the old files gone and the new ones unwritten.
            with file.open("r+b") as written:
                os.fsync(written)
        _swap_in(staged, folder)


def _apart(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory."""
    firsts = {tensor.data_ptr(): name for name, tensor in tensors.items()}
    return {name: tensor if firsts[tensor.data_ptr()] == name else tensor.clone() for name, tensor in tensors.items()}


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    _remove(folder, _STAGED)  # A killed save's, which may be what fills the disk.
    with tempfile.TemporaryDirectory(prefix=_STAGED, dir=folder) as scratch:
        yield Path(scratch)


def _swap_in(staged: Path, folder: Path) -> None:
    """Replace the old files with the staged ones by renaming, and undo it all if that is interrupted."""
    new = list(staged.iterdir())
    old = [file for file in folder.iterdir() if _WEIGHT_FILE.fullmatch(file.name) or (staged / file.name).exists()]
    previous = Path(tempfile.mkdtemp(prefix=PREVIOUS, dir=folder))
    # The config leaves first and arrives last: even a killed process cannot leave a mixture that loads.
    moves = [(file, previous / file.name) for file in sorted(old, key=lambda file: file.name != CONFIG)]
    moves += [(file, folder / file.name) for file in sorted(new, key=lambda file: file.name == CONFIG)]
    try:
        for source, destination in moves:
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(moves):
            if not source.exists() and not source.is_symlink():
                destination.rename(source)
        previous.rmdir()
        raise
    _remove(folder, PREVIOUS)


def _remove(folder: Path, prefix: str) -> None:
    for leftover in folder.glob(f"{prefix}*"):
        shutil.rmtree(leftover, ignore_errors=True)  # On NFS, a file stays for as long as a reader has it open.
