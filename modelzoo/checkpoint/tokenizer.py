"""Loading a checkpoint's tokenizer."""

from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from modelzoo.checkpoint.source import VOCABULARIES, CheckpointError


def load_tokenizer(folder: Path, config: transformers.PreTrainedConfig) -> Any:
    """The folder's tokenizer, or None if it has none. Code that a checkpoint names is never run."""
    if not any((folder / name).exists() for name in VOCABULARIES):
        return None
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise CheckpointError(f"The tokenizer in {folder} could not be loaded: {error}") from error


def byte_tokenizer() -> Any:
    """A token for each of the 256 bytes, for models with random weights. It needs no download."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)
