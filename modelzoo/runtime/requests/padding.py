"""Padding in rectangles of token ids. The engine packs its prompts, and would read it as text."""

from collections.abc import Mapping, Sequence
from itertools import compress, takewhile
from numbers import Integral
from typing import Any

from modelzoo.runtime.requests.options import listed


def without_padding(encoding: Mapping[str, Any]) -> list[Any]:
    """The rows of a tokenizer's output, with only the tokens that its mask keeps."""
    rows = _rows(encoding["input_ids"])
    if encoding.get("attention_mask") is None:
        return rows
    masks = _rows(encoding["attention_mask"])
    if list(map(len, masks)) != list(map(len, rows)) or any(
        mask.count(0) + mask.count(1) < len(mask) for mask in masks
    ):
        raise ValueError("attention_mask must have the shape of input_ids, with 1 for a token and 0 for padding.")
    return [list(compress(row, mask)) if 0 in mask else row for row, mask in zip(rows, masks, strict=True)]


class PaddingDetector:
    """Finds padding that has no mask. The end token often serves as padding, so one alone proves little."""

    def __init__(self, tokenizer: Any, generation_config: Mapping[str, Any]) -> None:
        def ids(kind: str) -> set[Any]:
            name = f"{kind}_token_id"
            return {getattr(tokenizer, name, None), *listed(generation_config.get(name))} - {None}

        self._ids = ids("pad") | ids("eos") | ids("unk")
        self._only_padding = ids("pad") - ids("eos") - ids("bos") - ids("unk")
        #: What a user's own copy of the tokenizer most likely pads with.
        self._usual = ids("pad") or {getattr(tokenizer, "eos_token_id", None)}

    def padded_row(self, rows: Sequence[Any], *, is_array: bool) -> int | None:
        """The first row with padding at an edge, if the rows are a rectangle. An array has to be one."""
        if not rows or not all(isinstance(row, list | tuple) and len(row) == len(rows[0]) > 0 for row in rows):
            return None
        for step in (1, -1):
            edges = [row[0 if step == 1 else -1] for row in rows]
            if not all(isinstance(token, Integral) for token in edges):
                return None
            is_uneven = len(set(edges)) > 1
            for index, (row, token) in enumerate(zip(rows, edges, strict=True)):
                if token in self._ids:
                    run = len(list(takewhile(token.__eq__, row[::step])))
                    suffices = token in self._only_padding or (is_array and token in self._usual)
                    if run < len(row) and (run > 1 or (suffices and is_uneven)):
                        return index
        return None


def _rows(values: Any) -> list[Any]:
    rows = [row.tolist() if hasattr(row, "tolist") else row for row in listed(values)]
    return rows if not rows or hasattr(rows[0], "__len__") else [rows]
