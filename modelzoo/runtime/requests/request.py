"""A sequence on its way through the engine."""

from array import array
from dataclasses import dataclass, field
from typing import TypeVar

from modelzoo.runtime.requests.prompts import Tokens


@dataclass(eq=False, kw_only=True)
class Request:
    """A sequence as the scheduler sees it: each time all `length` tokens have run, it gains one, up to `max_length`."""

    #: While the device is still choosing the newest token, this is one shorter than `length`.
    tokens: Tokens
    length: int
    max_length: int
    prompt_length: int
    #: With a token's position, it decides the random number that draws the next.
    seed: int = 0
    #: Set to end it before `max_length`.
    stopped: bool = False
    #: How many of its tokens are in the cache, or will be once the steps already scheduled have run.
    computed: int = 0
    #: Its blocks need no attention until it has computed more tokens than this.
    provided: int = 0
    #: A table for each cache group. Arrays, which a step copies far faster than lists.
    blocks: "list[array[int]]" = field(default_factory=list)
    #: For each group, how many entries at the start of the table have left the window and are no longer its own.
    passed: list[int] = field(default_factory=list)
    #: The hashes of its first blocks, as far as they have been needed. None if nobody could use its blocks.
    hashes: list[bytes] | None = None
    #: What those hashes start from.
    salt: bytes | None = None
    #: How many of its blocks it has offered to others.
    offered: int = 0

    @property
    def needs_steps(self) -> bool:
        return self.length < self.max_length and not self.stopped

    @property
    def skippable(self) -> int:
        """How many of its first tokens may come from the cache, since their logits are not wanted."""
        return self.length - 1


R = TypeVar("R", bound=Request)
