"""Leeway under a regular expression.

A pattern decides how a value starts and what separates its parts. But the model is not led off a run of
digits, or off a word that it is copying from the row, without a mark.
"""

import math
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from string import punctuation

from batchgen.grammar.adjustments import Adjustment, shortened
from batchgen.grammar.answer import split_last_character
from batchgen.grammar.copying import word_endings
from batchgen.grammar.detours import ANY_TEXT, Fits, Offer, Rejoin, Stuck
from batchgen.grammar.regex.patterns import Chars, Concat, Either, Regex
from batchgen.grammar.schema.nearest import fitting_start, nearest_string
from batchgen.grammar.schema.strings import Strings

SMALL_RANGE = 12  # this many values in a row, such as 0 to 10 or the months, are a choice among them
MORE_DIGITS = "[0-9]{1,2}"  # a tokenizer may have a thousand tokens of three digits
_LONGEST_WORD = 80
_SEPARATORS = f" T\t\n{punctuation}".replace('"', "").encode()  # T as in a date-time
_AFTER_WORD = ".,;:!?)]}\"'*`"


@lru_cache(maxsize=1024)
def is_choice(strings: Strings) -> bool:
    """Whether the pattern only lists labels or a small range, as `yes|no` and `[A-D]` do."""
    return any(_breadth(regex) <= SMALL_RANGE for regex in strings.required)


def is_mid_word(before: bytes, fits: Fits) -> bool:
    """Whether the pattern has no separator here, so that whatever follows makes the word longer."""
    return not any(fits(before + bytes([separator])) for separator in _SEPARATORS)


def _breadth(regex: Regex) -> float:
    """The count of texts that it matches, where each `|` counts as its largest option."""
    if isinstance(regex, Chars):
        return sum(high - low + 1 for low, high in regex.ranges)
    if isinstance(regex, Either):
        return max(map(_breadth, regex.options), default=1)
    if isinstance(regex, Concat):
        return math.prod(min(_breadth(part), SMALL_RANGE + 1.0) for part in regex.parts)
    if regex.high is None:
        return math.inf
    return min(_breadth(regex.body), SMALL_RANGE + 1.0) ** min(regex.high, SMALL_RANGE)


@dataclass(frozen=True)
class RegexLeeway:
    """For an answer that is plain text. What follows a word there may be the model's chatter."""

    strings: Strings
    rule: str
    after_digit: bool

    @property
    def offer(self) -> Offer | None:
        return Offer(MORE_DIGITS) if self.after_digit else None

    def pieces(self, before: bytes, row: str, fits: Fits) -> set[bytes]:
        endings = (re.split(r"\s", ending)[0] for ending in word_endings(row, before))
        pieces = {ending.rstrip(_AFTER_WORD).encode() for ending in endings}
        return pieces if b"" in pieces and is_mid_word(before, fits) else pieces - {b""}

    def holds(self, forced: bytes) -> bool:
        return not forced or (self.after_digit and forced[:1].isdigit())

    def doubts(self, piece: bytes, before: bytes, row: str) -> bool:
        return False

    def leave(self, piece: bytes, before: bytes, row: str, fits: Fits) -> "_WordDetour | Rejoin":
        if piece and fits(before + piece):
            return Rejoin(before + piece)
        return _WordDetour(self, before).take(piece, fits)


@dataclass(frozen=True)
class _WordDetour:
    """Lasts until a word starts that the pattern has, or until it has no more words."""

    leeway: RegexLeeway
    before: bytes
    word: bytes = b""
    label = b""
    respelled = None

    @property
    def offer(self) -> Offer:
        unfinished = split_last_character(self.word)[1]
        return Offer(ANY_TEXT, not unfinished, unfinished)

    def take(self, piece: bytes, fits: Fits) -> "_WordDetour | Rejoin":
        if not piece or len(self.word) > _LONGEST_WORD:
            return self.cut(fits)
        if piece[:1].isspace():
            written = (self.before + self.word).decode(errors="ignore")
            start = fitting_start(self.leeway.strings, written)
            if fits(longer := start.encode() + piece):
                return Rejoin(longer, self._adjustments(written, start))
            if not fits(start.encode() + piece[:1]):
                return self.cut(fits)
        return replace(self, word=self.word + piece)

    def cut(self, fits: Fits) -> Rejoin:
        written = (self.before + self.word).decode(errors="ignore")
        if (nearest := nearest_string(self.leeway.strings, written)) is None:
            raise Stuck(f"no match is near to {shortened(written)!r}")
        return Rejoin(nearest.encode(), self._adjustments(written, nearest), is_whole=True)

    def _adjustments(self, written: str, kept: str) -> tuple[Adjustment, ...]:
        return () if written == kept else (Adjustment((), self.leeway.rule, f"wrote {shortened(written)}"),)
