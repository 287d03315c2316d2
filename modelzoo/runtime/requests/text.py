"""Turning new tokens into text, at once or token by token with the same result."""

import codecs
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from tokenizers.pre_tokenizers import ByteLevel

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_INVALID = "\N{REPLACEMENT CHARACTER}"
#: An unfinished character has at most so many bytes, and so lies in as many tokens.
_LONGEST_UNFINISHED = 3
# Byte-level vocabularies spell printable bytes as themselves, and the others, in order, from U+0100 on.
_ALPHABET = sorted(ByteLevel.alphabet())
_BYTE_OF = dict(zip(_ALPHABET, sorted(range(256), key=lambda byte: chr(byte) not in _ALPHABET), strict=True))


class Detokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._size = len(tokenizer)
        added = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._special = added.union(tokenizer.all_special_ids)
        self._is_byte_level = tokenizer.convert_tokens_to_string(["Ã©"]) == "é"
        # Some tokenizers drop the space that starts a text. Decoding after another token keeps it.
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(self._decode([*self._anchor], continues=False))

    def decode(
        self, token_ids: Sequence[int], *, continues: bool, lead: Sequence[int] = (), skip_special_tokens: bool = True
    ) -> str:
        """The whole characters of the tokens: one that they leave unfinished belongs to whatever follows.

        `continues` says that they follow other text, as opposed to starting a message. `lead` is that text's `lead_of`.
        """
        ids = [*lead, *(token for token in token_ids if self.is_shown(token, skip_special_tokens))]
        text = self._whole_characters(ids, continues)
        return text[len(self._whole_characters([*lead], continues)) :] if lead else text

    def is_shown(self, token_id: int, skip_special_tokens: bool) -> bool:
        # A model's vocabulary may be larger than its tokenizer's. Those ids have no text.
        return token_id < self._size and not (skip_special_tokens and token_id in self._special)

    def marker(self, token_id: int) -> str:
        """A special token's text, or nothing."""
        return self._tokenizer.convert_ids_to_tokens(token_id) if token_id in self._special else ""

    def lead_of(self, token_ids: Sequence[int]) -> list[int]:
        """The last few tokens if they end within a character, or else none."""
        last = [token for token in token_ids[-_LONGEST_UNFINISHED:] if token < self._size]
        return last if self._unfinished_bytes(last) else []

    def _whole_characters(self, ids: list[int], continues: bool) -> str:
        if _INVALID not in (text := self._decode(ids, continues)):
            return text
        unfinished = self._unfinished_bytes(ids[-_LONGEST_UNFINISHED:])
        if self._is_byte_level:
            return text.removesuffix(_INVALID) if unfinished else text
        # With byte fallback, one stray byte would spoil every character in its run of byte tokens.
        ids = ids[: len(ids) - unfinished]
        characters = b"".join(map(self._bytes_of, ids)).decode(errors="surrogateescape")
        ends = accumulate(len(character.encode(errors="surrogateescape")) for character in characters)
        strays = [end for character, end in zip(characters, ends, strict=True) if "\udc80" <= character <= "\udcff"]
        runs = zip([0, *strays], [*strays, len(ids) + 1], strict=True)
        return _INVALID.join(self._decode(ids[start : end - 1], continues or start > 0) for start, end in runs)

    def _decode(self, ids: list[int], continues: bool) -> str:
        text = self._tokenizer.decode(self._anchor + ids if continues else ids, clean_up_tokenization_spaces=False)
        return text[self._anchor_length :] if continues else text

    def _unfinished_bytes(self, ids: list[int]) -> int:
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        decoder.decode(b"".join(map(self._bytes_of, ids)))
        return len(decoder.getstate()[0])

    def _bytes_of(self, token_id: int) -> bytes:
        """A space stands for a token that is sure to be whole characters."""
        token = self._tokenizer.convert_ids_to_tokens(token_id) or ""
        if self._is_byte_level:
            return bytes(map(_BYTE_OF.__getitem__, token)) if _BYTE_OF.keys() >= set(token) else b" "
        return bytes.fromhex(byte[1]) if (byte := _BYTE_TOKEN.fullmatch(token)) else b" "


class GrowingText:
    """One request's text, token by token, cut at the first stop string. Skipped special tokens count for those."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        stop: Sequence[str],
        *,
        continues: bool,
        lead: Sequence[int] = (),
        skip_special_tokens: bool = True,
    ) -> None:
        self.text = ""
        self.stopped = False
        self._detokenizer = detokenizer
        self._stop = stop
        self._longest_stop = max(map(len, stop), default=0)
        self._continues, self._lead, self._skips = continues, lead, skip_special_tokens
        self._settled = ""
        self._unsettled: list[int] = []
        #: The special tokens that the text leaves out, each after its place there.
        self._markers: list[tuple[int, str]] = []
        self._released = 0

    def add(self, token_id: int, *, is_stop_token: bool = False) -> None:
        detokenizer, start = self._detokenizer, max(0, len(self._settled) - self._longest_stop)
        if detokenizer.is_shown(token_id, self._skips) and not is_stop_token:
            self._unsettled.append(token_id)
            self.text = self._settled + detokenizer.decode(
                self._unsettled, continues=self._continues, lead=self._lead, skip_special_tokens=self._skips
            )
            if not detokenizer.lead_of([*self._lead, *self._unsettled]):
                self._settled, self._unsettled, self._continues, self._lead = self.text, [], True, ()
        elif self._stop:
            self._markers = [each for each in self._markers if each[0] >= start]
            self._markers.append((len(self.text), detokenizer.marker(token_id)))
        found = [
            places[at] for text, places in self._readings(start) for stop in self._stop if (at := text.find(stop)) >= 0
        ]
        if found:
            self.text, self.stopped = self.text[: min(found)], True

    def release(self, *, finished: bool) -> str:
        """The text, not yet released, that later tokens can neither change nor turn into a stop string."""
        end = len(self.text)
        if not finished:
            for text, places in self._readings(max(self._released, end - self._longest_stop)):
                opening = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stop))
                end = min(end, next((places[at] for at in opening), end))
        piece, self._released = self.text[self._released : end], max(end, self._released)
        return piece

    def _readings(self, start: int) -> Iterator[tuple[str, Sequence[int]]]:
        """The text from `start`, as it is shown and with its markers, and each character's place in the former."""
        places = range(start, len(self.text))
        yield self.text[start:], places
        if markers := [each for each in self._markers if each[0] >= start]:
            characters = list(zip(places, self.text[start:], strict=True))
            for place, marker in reversed(markers):
                characters[place - start : place - start] = [(place, character) for character in marker]
            yield "".join(character for _, character in characters), [place for place, _ in characters]
