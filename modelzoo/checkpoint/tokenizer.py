"""Loading a checkpoint's tokenizer."""

import weakref
from codecs import BOM_UTF8
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from modelzoo.checkpoint.source import TOKENIZER_FILES, VOCABULARIES, CheckpointError


def load_tokenizer(folder: Path, config: transformers.PreTrainedConfig) -> Any:
    """The folder's tokenizer, or None if it has none. Code that a checkpoint names is never run."""
    if not any((folder / name).exists() for name in VOCABULARIES):
        return None
    try:
        found = (file for pattern in TOKENIZER_FILES for file in folder.glob(pattern) if file.is_file())
        files = {file.relative_to(folder): file.read_bytes() for file in found}
        # transformers refuses a byte-order mark in JSON, and would put a chat template's into every prompt.
        if any(content.startswith(BOM_UTF8) for content in files.values()):
            return _from_unmarked_copies(files, config)
        return _from_folder(folder, config)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise CheckpointError(f"The tokenizer in {folder} could not be loaded: {error}") from error


def _from_folder(folder: Path, config: transformers.PreTrainedConfig) -> Any:
    return transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


def _from_unmarked_copies(files: dict[Path, bytes], config: transformers.PreTrainedConfig) -> Any:
    scratch = TemporaryDirectory()
    for name, content in files.items():
        (copy := scratch.name / name).parent.mkdir(exist_ok=True)
        copy.write_bytes(content.removeprefix(BOM_UTF8))
    tokenizer = _from_folder(Path(scratch.name), config)
    weakref.finalize(tokenizer, scratch.cleanup)  # Saving a SentencePiece tokenizer copies its file.
    return tokenizer


def byte_tokenizer() -> Any:
    """A token for each of the 256 bytes, for models with random weights. It needs no download."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)
