"""What one row's own cells allow of its answer, within the grammar that all rows share."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from batchgen.grammar.answer import Cells, Closed
from batchgen.grammar.decoding.vocabulary import Vocabulary
from batchgen.grammar.decoding.walk import Walk
from batchgen.grammar.detours import Rejoin, common_length

NOTHING_FITS = "the row has no words to quote that are of a length that the schema allows"


class Move(NamedTuple):
    """What a token stands for."""

    text: bytes
    marks: bytes = b""  # punctuation after it, which the grammar may not have
    way_out: Rejoin | None = None  # in its place, should the model then want nothing that the rule allows


class Moves(NamedTuple):
    by_token: Mapping[int, Move]
    is_complete: bool = True  # or else the grammar's other tokens are allowed too
    barred: Sequence[int] = ()  # but for these


class RowRule(Protocol):
    """It never changes, so a draft of the answer can share it."""

    def moves(self, walk: Walk) -> Moves: ...

    def rejoin(self, walk: Walk, piece: bytes, move: Move) -> Rejoin | None:
        """The answer after the move. None when that just adds the token's own piece."""

    def mend(self, closed: Closed) -> Closed | None:
        """The nearest answer that the row allows, if it allows any."""


RowRules = Callable[[Cells], RowRule]


def without_short_steps(moves: Mapping[int, Move], endings: Sequence[bytes], vocabulary: Vocabulary) -> Moves:
    """One of `endings` follows. What they all start with comes in the tokenizer's split, with no choice."""
    first, last = min(endings, default=b""), max(endings, default=b"")
    tokens = vocabulary.encode(first[: common_length(first, last)])
    if not tokens or tokens[0] not in moves:
        return Moves(moves)
    least = len(vocabulary.piece(tokens[0]))
    return Moves({t: move for t, move in moves.items() if t == tokens[0] or len(move.text) > least})
