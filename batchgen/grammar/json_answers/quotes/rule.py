"""Holds a string with `x-quote` to its cell while the model writes it.

The grammar has any string there, and so is the same for all rows. The places where the quote so far occurs
in the cell give the tokens that may follow.

A model that opens a string may be about to invent a value, and a quote forced on it would then be any word at
all. So where null is allowed too, that is the opening's way out.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from batchgen.grammar.answer import Cells, Closed
from batchgen.grammar.decoding.row_rule import Move, Moves, without_short_steps
from batchgen.grammar.decoding.vocabulary import Vocabulary, has_token
from batchgen.grammar.decoding.walk import Walk
from batchgen.grammar.detours import Rejoin
from batchgen.grammar.json_answers.places import Place, find_place
from batchgen.grammar.json_answers.punctuation import punctuate
from batchgen.grammar.json_answers.quotes.source import QuotedCell
from batchgen.grammar.json_answers.quotes.spans import quote_among
from batchgen.grammar.schema.shapes import Array, SchemaNode, Text, shape_admits

_CLOSER = re.compile(rb'(.*)"([\]},]*\s*)', re.S)
_REMEMBERED_CELLS = 16  # rows that share a cell are neighbours
_REMEMBERED_SPOTS = 4096
_NO_MOVES = Moves({}, is_complete=False)


class _Opener(NamedTuple):
    token: int
    shape: Text
    written: bytes  # what it has of the quote
    null: bytes | None  # what to write instead of it, for null


class _Spot(NamedTuple):
    """What an answer's place in the grammar says, whatever the row."""

    quote: Text | None  # the one that is being written
    openers: tuple[_Opener, ...] = ()


class QuoteRules:
    """Gives each row its rule, and keeps what they share."""

    def __init__(
        self, root: SchemaNode, vocabulary: Vocabulary, mend: Callable[[Closed, Cells], Closed | None]
    ) -> None:
        self.root = root
        self.vocabulary = vocabulary
        self.mend = mend
        self._source = lru_cache(_REMEMBERED_CELLS)(QuotedCell)
        self._spots: dict[bytes, _Spot] = {}
        self.first_moves = lru_cache(_REMEMBERED_CELLS)(lambda source, shape: self.moves(source, shape, b""))

    def __call__(self, cells: Cells) -> "QuoteRule":
        return QuoteRule(self, cells, {name: self._source(cell) for name, cell in cells.items()})

    def spot(self, walk: Walk) -> _Spot:
        text = walk.state.summary.text if walk.state.summary else walk.text
        if (spot := self._spots.get(text)) is None:
            if len(self._spots) >= _REMEMBERED_SPOTS:
                self._spots.clear()
            spot = self._spots[text] = self._find_spot(text, walk)
        return spot

    def moves(self, source: QuotedCell, shape: Text, written: bytes) -> Moves:
        """Inside a quote. A model seldom spells a line break as JSON does, so a space may stand for one."""
        data, starts_of = source.data, self.vocabulary.spellings.starts_of
        exact: dict[int, Move] = {}
        loose: dict[int, Move] = {}
        certain = []  # of each place, what comes before the quote can end there
        for start, first, last in source.windows(shape.strings, written):
            at = start + len(written)
            for piece, tokens in starts_of(data, at, last):
                for token in tokens:
                    exact[token] = Move(piece)
                if at + len(piece) >= first and at + len(piece) in source.ends:
                    exact.update(self._closers.get(piece, ()))
            if (after := source.gaps.get(at, last)) < last:
                following = b" " + data[after : min(last, after + self.vocabulary.spellings.longest)]
                for piece, tokens in starts_of(following, 0, len(following)):
                    loose.update(dict.fromkeys(tokens, Move(data[at:after] + piece[1:])))
                if rb"\n" in data[at:after]:
                    loose.update(dict.fromkeys(self._line_breaks, Move(data[at:after])))
            end = next(end for end in range(max(at, first), last + 1) if end in source.ends)
            certain.append(data[at:end])
        return without_short_steps(loose | exact, certain, self.vocabulary)

    def _find_spot(self, text: bytes, walk: Walk) -> _Spot:
        place = find_place(self.root, text)
        in_string = place is not None and place.begun.startswith('"')
        if place and in_string and (shape := quote_among(place.shapes)):
            return _Spot(shape)
        walk.mask()
        openers = []
        for piece, token in self._with_quote_marks:
            if piece.count(b'"') > in_string and has_token(walk.state.strict, token):
                for mark in re.finditer(b'"', piece):
                    inner = find_place(self.root, text + piece[: mark.end()])
                    if inner and inner.begun == '"' and (shape := quote_among(inner.shapes)):
                        null = piece[: mark.start()] + b"null" if _may_be_null(inner) else None
                        openers.append(_Opener(token, shape, piece[mark.end() :], null))
                        break
        return _Spot(None, tuple(openers))

    @cached_property
    def _with_quote_marks(self) -> list[tuple[bytes, int]]:
        return [(piece, token) for piece, token in self.vocabulary.spellings if b'"' in piece]

    @cached_property
    def _closers(self) -> dict[bytes, list[tuple[int, Move]]]:
        """The tokens that end a string, by what they have of it. The grammar may lack their punctuation."""
        found: dict[bytes, list[tuple[int, Move]]] = {}
        for piece, token in self._with_quote_marks:
            if match := _CLOSER.fullmatch(piece):
                found.setdefault(match[1], []).append((token, Move(match[1] + b'"', match[2])))
        return found

    @cached_property
    def _line_breaks(self) -> list[int]:
        return [token for _, tokens in self.vocabulary.spellings.starts_of(b"\n\n", 0, 2) for token in tokens]


@dataclass(frozen=True)
class QuoteRule:
    shared: QuoteRules
    cells: Cells
    sources: Mapping[str, QuotedCell]

    def moves(self, walk: Walk) -> Moves:
        shape, openers = self.shared.spot(walk)
        if shape:
            source, written = self.sources[str(shape.quote)], _open_string(walk.text)
            if written:
                return self.shared.moves(source, shape, written)
            return self.shared.first_moves(source, shape)
        if not openers:
            return _NO_MOVES
        taken, barred = {}, []
        for token, shape, written, null in openers:
            source = self.sources[str(shape.quote)]
            if written in source.data and any(source.windows(shape.strings, written)):
                # The model cannot unread the opening, and so reads the string's end.
                way_out = Rejoin(walk.text + null, added=b'"') if null else None
                taken[token] = Move(self.shared.vocabulary.piece(token), way_out=way_out)
            else:
                barred.append(token)
        return Moves(taken, is_complete=False, barred=barred)

    def rejoin(self, walk: Walk, piece: bytes, move: Move) -> Rejoin | None:
        if move.marks and not walk.fits(walk.text + piece):
            return punctuate(self.shared.root, walk.text + move.text, move.marks, walk.fits)
        return None if move.text + move.marks == piece else Rejoin(walk.text + move.text)

    def mend(self, closed: Closed) -> Closed | None:
        return self.shared.mend(closed, self.cells)


def _may_be_null(place: Place) -> bool:
    """Not in a list without repeats, where a second null might spoil the answer."""
    outer = (shape for container in place.containers for shape in container.shapes)
    is_unique = any(isinstance(shape, Array) and shape.unique for shape in outer)
    return not is_unique and any(shape_admits(shape, None) for shape in place.shapes)


def _open_string(text: bytes) -> bytes:
    """What follows the last quote mark that is not escaped. No backslash precedes one that opens a string."""
    at = text.rindex(b'"')
    while text[at - 1 : at] == b"\\":
        at = text.rindex(b'"', 0, at)
    return text[at + 1 :]
