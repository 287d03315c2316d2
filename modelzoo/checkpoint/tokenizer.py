"""Loading a checkpoint's tokenizer."""

import inspect
import weakref
from codecs import BOM_UTF8
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from modelzoo.checkpoint.sentencepiece import converted
from modelzoo.checkpoint.source import (
    CONFIG,
    TOKENIZER_FILES,
    VOCABULARIES,
    CheckpointError,
    check_not_pointer,
    read_json,
)

_PIPELINE, _SENTENCEPIECE, _MERGED_VOCABULARY = VOCABULARIES


def load_tokenizer(folder: Path, config: transformers.PreTrainedConfig | None = None) -> Any:
    """The folder's tokenizer, or None if it has none. Code that a checkpoint names is never run."""
    vocabulary = next((name for name in VOCABULARIES if (folder / name).exists()), None)
    if vocabulary is None:
        return None
    check_not_pointer(folder / vocabulary)
    try:
        files = [file for pattern in (CONFIG, *TOKENIZER_FILES) for file in folder.glob(pattern) if file.is_file()]
        # transformers refuses a byte-order mark in JSON, and would put a chat template's into every prompt.
        if vocabulary == _SENTENCEPIECE or any(map(_is_marked, files)):
            tokenizer = _from_copies(folder, files, vocabulary, config)
        else:
            tokenizer = _from_folder(folder, vocabulary, config)
        # A multimodal checkpoint may keep its template with the processor's files.
        tokenizer.chat_template = tokenizer.chat_template or _fields(folder, "chat_template.json").get("chat_template")
        return tokenizer
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise CheckpointError(f"The tokenizer in {folder} could not be loaded: {error}") from error


def _is_marked(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(BOM_UTF8)) == BOM_UTF8


def _fields(folder: Path, name: str) -> dict[str, Any]:
    return read_json(folder / name) if (folder / name).exists() else {}


def _from_copies(folder: Path, files: list[Path], vocabulary: str, config: transformers.PreTrainedConfig | None) -> Any:
    scratch = TemporaryDirectory()
    for file in files:
        (copy := scratch.name / file.relative_to(folder)).parent.mkdir(exist_ok=True)
        copy.write_bytes(file.read_bytes().removeprefix(BOM_UTF8))
    tokenizer = _from_folder(Path(scratch.name), vocabulary, config)
    tokenizer.name_or_path = str(folder)
    weakref.finalize(tokenizer, scratch.cleanup)  # Saving a SentencePiece tokenizer copies its file.
    return tokenizer


def _from_folder(folder: Path, vocabulary: str, config: transformers.PreTrainedConfig | None) -> Any:
    if vocabulary == _MERGED_VOCABULARY:  # Only its class knows how to split a text.
        return transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    options = _fields(folder, "tokenizer_config.json")
    roles: dict[str, str] = {}
    if vocabulary == _SENTENCEPIECE:
        pipeline, roles = converted(folder / _SENTENCEPIECE, options)
        pipeline.save(str(folder / _PIPELINE))
    # A family's tokenizer class would keep the file's vocabulary, but split and join texts by rules of its own.
    tokenizer = transformers.TokenizersBackend.from_pretrained(folder)
    _fill_in(tokenizer, _labelled_class(folder, options, config), roles)
    if vocabulary == _SENTENCEPIECE:
        tokenizer.add_bos_token = options.get("add_bos_token", True)
        tokenizer.add_eos_token = options.get("add_eos_token", False)
    return tokenizer


def _labelled_class(folder: Path, options: Mapping[str, Any], config: transformers.PreTrainedConfig | None) -> Any:
    fields = _fields(folder, CONFIG) if config is None else {"model_type": config.model_type, **vars(config)}
    if not (label := options.get("tokenizer_class") or fields.get("tokenizer_class")):
        from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

        label = TOKENIZER_MAPPING_NAMES.get(fields.get("model_type", "")) or ""
    label = label.removesuffix("Fast")
    return getattr(transformers, label, None) if label.endswith("Tokenizer") else None


def _fill_in(tokenizer: Any, labelled: Any, roles: Mapping[str, str]) -> None:
    """Files leave out what goes without saying for their class, as GPT-2's do its end token."""
    if labelled is not None:
        roles = {**{name: value.default for name, value in inspect.signature(labelled).parameters.items()}, **roles}
        if "padding_side" not in tokenizer.init_kwargs:
            tokenizer.padding_side = labelled.padding_side
    for role in tokenizer.SPECIAL_TOKENS_ATTRIBUTES:
        token = roles.get(role)
        is_there = isinstance(token, str) and tokenizer.backend_tokenizer.token_to_id(token) is not None
        if is_there and role not in tokenizer.init_kwargs:
            setattr(tokenizer, role, token)


def byte_tokenizer() -> Any:
    """A token for each of the 256 bytes, for models with random weights. It needs no download."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)
