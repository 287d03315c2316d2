"""Loading a checkpoint's tokenizer."""

from pathlib import Path
from typing import Any

import transformers

from modelzoo.checkpoint.source import VOCABULARIES, CheckpointError


def load_tokenizer(folder: Path, config: transformers.PreTrainedConfig) -> Any:
    """The folder's tokenizer, or None if it has none. Code that a checkpoint names is never run."""
    if not any((folder / name).exists() for name in VOCABULARIES):
        return None
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise CheckpointError(f"The tokenizer in {folder} could not be loaded: {error}") from error
