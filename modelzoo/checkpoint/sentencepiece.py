"""A `tokenizer.json` for a checkpoint that has only SentencePiece's `tokenizer.model`.

transformers' own conversion varies with its version and with the tokenizer's label. Some lose the leading space.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

_SPACE = "▁"


def converted(file: Path, options: Mapping[str, Any]) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and its special tokens by role. `options` are those of `tokenizer_config.json`."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    proto = ModelProto.FromString(file.read_bytes())
    trainer, kinds = proto.trainer_spec, ModelProto.SentencePiece
    for index, token in options.get("added_tokens_decoder", {}).items():
        if int(index) < len(proto.pieces):  # Fine-tunes rename spare pieces.
            proto.pieces[int(index)].piece = token["content"]

    tokenizer = Tokenizer(_model(proto))
    _handle_spaces(tokenizer, proto, options)
    markers = [piece.piece for piece in proto.pieces if piece.type in (kinds.CONTROL, kinds.UNKNOWN)]
    tokenizer.add_special_tokens([AddedToken(marker, normalized=False) for marker in markers])
    roles = {f"{role}_token": getattr(trainer, f"{role}_id") for role in ("bos", "eos", "unk", "pad")}
    return tokenizer, {role: proto.pieces[index].piece for role, index in roles.items() if index >= 0}


def _model(proto: Any) -> models.Model:
    trainer, pieces = proto.trainer_spec, proto.pieces
    if trainer.model_type == trainer.UNIGRAM:
        return models.Unigram([(piece.piece, piece.score) for piece in pieces], trainer.unk_id, trainer.byte_fallback)
    # SentencePiece joins the pair whose result has the best score, however that result is cut in two.
    scores = {piece.piece: piece.score for piece in pieces if piece.type == piece.NORMAL}
    cuts = ((text[:at], text[at:]) for text in sorted(scores, key=lambda t: -scores[t]) for at in range(1, len(text)))
    return models.BPE(
        {piece.piece: index for index, piece in enumerate(pieces)},
        [(left, right) for left, right in cuts if left in scores and right in scores],
        unk_token=pieces[trainer.unk_id].piece,
        fuse_unk=True,
        byte_fallback=trainer.byte_fallback,
        ignore_merges=bool(_kept_whole(proto)),  # No merge leads to those.
    )


def _handle_spaces(tokenizer: Tokenizer, proto: Any, options: Mapping[str, Any]) -> None:
    spec = proto.normalizer_spec
    cleaning: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    splitting: list[Any] = []
    joining: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if spec.remove_extra_whitespaces:
        cleaning.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix and options.get("add_prefix_space") is not False:
        joining.append(decoders.Strip(" ", left=1))
        if options.get("legacy") is False:  # No space after a special token.
            splitting.append(pre_tokenizers.Metaspace(_SPACE, prepend_scheme="first", split=False))
        else:
            cleaning.append(normalizers.Prepend(_SPACE))
    if whole := _kept_whole(proto):
        splitting.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, whole))), "isolated"))
    tokenizer.normalizer = normalizers.Sequence([*cleaning, normalizers.Replace(" ", _SPACE)])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splitting)
    tokenizer.decoder = decoders.Sequence(joining)


def _kept_whole(proto: Any) -> list[str]:
    """The pieces that are found in a text before anything is merged, longest first."""
    return sorted((piece.piece for piece in proto.pieces if piece.type == piece.USER_DEFINED), key=len, reverse=True)
