"""How an answer leaves its grammar for the length of one value, and comes back.

A mask alone turns what cannot be written into some other value: 97.7 under `integer` becomes 977. So where
that may happen, the model is offered more tokens than the grammar has. Once it takes one, a detour lets it
finish the value, and gives the grammar either that value or the nearest valid one.

Nothing here knows of tokens, only of their bytes, which are called pieces. The empty piece is the end of the
model's turn. `row` is the text of the row's own prompt.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from batchgen.grammar.adjustments import Adjustment

ANY_TEXT = "(?s:.*)"


class Offer(NamedTuple):
    """The tokens that start a match of `regex`, or go on with one that has the bytes `begun`."""

    regex: str
    may_end: bool = False  # and those that end the model's turn
    begun: bytes = b""


class Fits(Protocol):
    def __call__(self, text: bytes, *, whole: bool = False) -> bool:
        """Whether the grammar has an answer that starts with `text`, or one that is `text`."""


@dataclass(frozen=True)
class Rejoin:
    """The end of a detour.

    The model reads on from what it wrote, but for its last token, which loses `dropped` bytes at its end
    and gains `added`.
    """

    text: bytes  # the answer so far, in the grammar
    adjustments: tuple[Adjustment, ...] = ()
    is_whole: bool = False
    dropped: int = 0
    added: bytes = b""


class Detour(Protocol):
    """It never changes, so a draft of the answer can share it."""

    @property
    def offer(self) -> Offer: ...

    @property
    def label(self) -> bytes:
        """What it adds to the answer so far, as far as a choice among listed values is concerned."""

    @property
    def respelled(self) -> bytes | None:
        """What the model is to read in place of its last piece, if that would mislead it."""

    def take(self, piece: bytes, fits: Fits) -> "Detour | Rejoin": ...

    def cut(self, fits: Fits) -> Rejoin:
        """End it without the model, whose budget is spent."""


class Leeway(Protocol):
    """What the model may do at one place, beyond what the grammar allows. `before` is the answer so far."""

    @property
    def offer(self) -> Offer | None:
        """The same for every row."""

    def pieces(self, before: bytes, row: str, fits: Fits) -> Collection[bytes]:
        """Further ways to go on, for this row alone. The first token of each is offered."""

    def holds(self, forced: bytes) -> bool:
        """Whether to ask the model although the grammar has only this piece."""

    def doubts(self, piece: bytes, before: bytes, row: str) -> bool:
        """Whether a piece that the grammar allows needs a detour too."""

    def leave(self, piece: bytes, before: bytes, row: str, fits: Fits) -> Detour | Rejoin: ...


def common_length(one: bytes, other: bytes) -> int:
    """Of the start that they share."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))


class Stuck(Exception):
    """The grammar cannot go on with this answer."""
