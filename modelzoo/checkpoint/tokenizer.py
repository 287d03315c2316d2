"""Loading a checkpoint's tokenizer."""

import weakref
from codecs import BOM_UTF8
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from modelzoo.checkpoint.source import CONFIG, TOKENIZER_FILES, VOCABULARIES, CheckpointError


def load_tokenizer(folder: Path, config: transformers.PreTrainedConfig | None = None) -> Any:
    """The folder's tokenizer, or None if it has none. Code that a checkpoint names is never run."""
    if not any((folder / name).exists() for name in VOCABULARIES):
        return None
    try:
        patterns = (CONFIG, *TOKENIZER_FILES) if config is None else TOKENIZER_FILES
        files = [file for pattern in patterns for file in folder.glob(pattern) if file.is_file()]
        # transformers refuses a byte-order mark in JSON, and would put a chat template's into every prompt.
        if any(map(_is_marked, files)):
            return _from_unmarked_copies(folder, files, config)
        return _from_folder(folder, config)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise CheckpointError(f"The tokenizer in {folder} could not be loaded: {error}") from error


def _is_marked(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(BOM_UTF8)) == BOM_UTF8


def _from_folder(folder: Path, config: transformers.PreTrainedConfig | None) -> Any:
    return transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


def _from_unmarked_copies(folder: Path, files: list[Path], config: transformers.PreTrainedConfig | None) -> Any:
    scratch = TemporaryDirectory()
    for file in files:
        (copy := scratch.name / file.relative_to(folder)).parent.mkdir(exist_ok=True)
        copy.write_bytes(file.read_bytes().removeprefix(BOM_UTF8))
    tokenizer = _from_folder(Path(scratch.name), config)
    tokenizer.name_or_path = str(folder)
    weakref.finalize(tokenizer, scratch.cleanup)  # Saving a SentencePiece tokenizer copies its file.
    return tokenizer


def byte_tokenizer() -> Any:
    """A token for each of the 256 bytes, for models with random weights. It needs no download."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)
