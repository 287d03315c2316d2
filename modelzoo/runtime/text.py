"""Turning new tokens into text, at once or token by token with the same result."""

import re
from collections.abc import Sequence
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._size = len(tokenizer)
        added = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._special = added.union(tokenizer.all_special_ids)
        # Some tokenizers drop the space that starts a text. Decoding after another token keeps it.
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(self.decode(self._anchor, continues=False))

    def decode(self, token_ids: Sequence[int], *, continues: bool) -> str:
        """`continues` says that the tokens follow other text, as opposed to starting a message."""
        # A model's vocabulary may be larger than its tokenizer's. Those ids have no text.
        ids = [token for token in token_ids if token < self._size]
        text = self._tokenizer.decode(
            self._anchor + ids if continues else ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text[self._anchor_length :] if continues else text

    def may_join_next(self, token_id: int) -> bool:
        """Whether text ending in this token can still change: a run of byte tokens is decoded as a whole."""
        if token_id >= self._size or token_id in self._special:
            return True
        return _BYTE_TOKEN.fullmatch(self._tokenizer.convert_ids_to_tokens(token_id) or "") is not None


class GrowingText:
    """One request's text, token by token, cut at the first stop string."""

    def __init__(self, detokenizer: Detokenizer, stop: Sequence[str], *, continues: bool) -> None:
        self.text = ""
        self.stopped = False
        self._detokenizer = detokenizer
        self._stop = stop
        self._longest_stop = max(map(len, stop), default=0)
        self._continues = continues
        self._settled = ""
        self._unsettled: list[int] = []
        self._released = 0

    def add(self, token_id: int) -> None:
        self._unsettled.append(token_id)
        self.text = self._settled + self._detokenizer.decode(self._unsettled, continues=self._continues)
        search_from = max(0, len(self._settled) - self._longest_stop)
        if matches := [index for stop in self._stop if (index := self.text.find(stop, search_from)) >= 0]:
            self.text, self.stopped = self.text[: min(matches)], True
        elif not self.text.endswith(_INCOMPLETE) and not self._detokenizer.may_join_next(token_id):
            self._settled, self._unsettled, self._continues = self.text, [], True

    def release(self, *, finished: bool) -> str:
        """The text, not yet released, that later tokens can neither change nor turn into a stop string."""
        end = len(self.text)
        if not finished:
            settled = self._settled
            starts = range(max(self._released, len(settled) - self._longest_stop), len(settled))
            end = next((i for i in starts if any(stop.startswith(settled[i:]) for stop in self._stop)), len(settled))
        piece, self._released = self.text[self._released : end], end
        return piece
