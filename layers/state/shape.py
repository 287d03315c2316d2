"""The sizes that a step is padded to, so that one graph serves many steps."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

#: Among decoding sequences, the counts that a mixed step's graph serves go in steps of so many.
_SEQUENCES = 16


class StepShape(NamedTuple):
    """Bounds that stand in for a step's lengths wherever a launch depends on them."""

    tokens: int
    sequences: int
    #: So many rows at the front attend as single queries. They cover all the sequences that decode.
    decodes: int
    #: The sequences from this one on attend as prompts, and none has more than `longest` new tokens.
    first_prompt: int
    longest: int
    #: Whether the prompts have nothing cached.
    are_fresh: bool

    @property
    def is_decode(self) -> bool:
        return self.first_prompt == self.sequences

    @classmethod
    def of_decode(cls, rows: int) -> "StepShape":
        return cls(rows, rows, rows, rows, 1, False)

    @classmethod
    def of_prompts(
        cls, spans: Sequence[tuple[int, int]], padded: Callable[[int], int | None], max_tokens: int, max_sequences: int
    ) -> "StepShape | None":
        """For each sequence's cached and new tokens. `padded` rounds a count of tokens up, if a graph is worthwhile."""
        decodes = next(index for index, (_, new) in enumerate(spans) if new > 1)
        sequences = min(_rounded_up(len(spans)) if decodes else _power_of_two(len(spans)), max_sequences)
        # Rows for tokens are told from rows for sequences by their number.
        tokens = padded(max(sum(new for _, new in spans), sequences + 1))
        if tokens is None or (tokens := min(tokens, max_tokens)) <= sequences:
            return None
        longest = min(_power_of_two(max(new for _, new in spans)), tokens) if len(spans) > 1 else tokens
        are_fresh = not any(cached for cached, _ in spans[decodes:])
        first_prompt = decodes // _SEQUENCES * _SEQUENCES
        return cls(tokens, sequences, min(_rounded_up(decodes), tokens), first_prompt, longest, are_fresh)


def _rounded_up(count: int) -> int:
    return -(-count // _SEQUENCES) * _SEQUENCES


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
