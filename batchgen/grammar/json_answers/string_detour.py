"""A string as the model writes it, with or without escapes, and the nearest one that the grammar has."""

import re
from dataclasses import dataclass, replace

from batchgen.grammar.adjustments import Adjustment, shortened
from batchgen.grammar.answer import split_last_character
from batchgen.grammar.copying import (
    OPENS_A_QUOTATION,
    ends_in_backslash,
    goes_on,
    is_inch_mark,
    next_emoji,
    unescaped,
    with_row_quotes,
    without_begun_escape,
)
from batchgen.grammar.detours import ANY_TEXT, Fits, Offer, Rejoin, Stuck
from batchgen.grammar.json_answers.description import shape_phrase
from batchgen.grammar.json_answers.places import Place
from batchgen.grammar.json_answers.punctuation import punctuate, respaced
from batchgen.grammar.schema.nearest import nearest_string
from batchgen.grammar.schema.shapes import SchemaNode, Text, to_json

_BEYOND_A_PATTERN = 16  # characters that the model may write past a pattern's longest match
_RECENT = 40  # raw characters, enough to find a place in the row

_UNDECIDED = re.compile(r"\s{0,8}(,\s{0,8})?")
_ENDS_A_VALUE = re.compile(r'\s*([\]}]|,\s*["\]}])')
_ONLY_SYNTAX = re.compile(r'[\]}]*(, ?"?)?')
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class StringDetour:
    root: SchemaNode
    place: Place
    before: bytes  # the answer, up to the string
    row: str
    raw: bytes  # after the opening quote
    settled: int  # among this many characters of `raw`, no quote ends the string
    lead: bytes = b""  # the end of `before`, and the opening quote, if they came in the piece to be taken
    is_unescaped: bool = False  # the model has written a quote mark of the text without a backslash
    respelled: bytes | None = None
    label = b""

    @property
    def offer(self) -> Offer:
        unfinished = split_last_character(self.raw)[1]
        return Offer(ANY_TEXT, not unfinished, unfinished)

    def take(self, piece: bytes, fits: Fits) -> "StringDetour | Rejoin":
        if plainer := self._plainer(piece):
            now = replace(self, raw=self.raw + plainer, lead=b"", respelled=self.lead + plainer)
            return replace(now, settled=len(now.raw.decode(errors="ignore")))
        now = replace(self, raw=self.raw + piece, lead=b"", respelled=None)
        text, unfinished = split_last_character(now.raw)
        while (at := text.find('"', now.settled)) >= 0:
            inside, after = text[:at], text[at + 1 :]
            closes = now._closes(inside, after + "\ufffd" * bool(unfinished), fits)
            if closes is None and piece:
                return now
            if closes is not False:
                return now._end(inside, after, fits, has_ended=not piece)
            now = replace(now, settled=at + 1, is_unescaped=now.is_unescaped or not ends_in_backslash(inside))
        if not piece:
            is_closed = self.place.containers and text.endswith("}") and "{" not in text
            return now._end(text.rstrip("]}") if is_closed else text, None, fits, has_ended=True)
        if now._is_too_long(text):
            return replace(now._end(text, None, fits, has_ended=False), dropped=len(piece), added=b'"')
        return now

    def cut(self, fits: Fits) -> Rejoin:
        text = split_last_character(self.raw)[0]
        if (at := text.find('"', self.settled)) >= 0:
            return self._end(text[:at], text[at + 1 :], fits, has_ended=False)
        value = _SURROGATE.sub("\ufffd", unescaped(without_begun_escape(text), self.row))
        if fits(begun := self.before + _spelled(value)[:-1]):
            return Rejoin(begun)
        return self._end(text, None, fits, has_ended=False)

    @property
    def _texts(self) -> list[Text]:
        return [shape for shape in self.place.shapes if isinstance(shape, Text)]

    def _plainer(self, piece: bytes) -> bytes | None:
        """Another spelling, at two places where a small model that copies the row stumbles over JSON.

        It takes its own bare inch mark for the string's end, and it begins an escape for an emoji that it
        cannot finish.
        """
        text, unfinished = split_last_character(self.raw)
        if unfinished or '"' in text[self.settled :]:
            return None
        if ends_in_backslash(text):
            is_lost = piece.isascii() and piece[:1] not in b'un"'
            emoji = next_emoji(self.row, unescaped(text[-_RECENT:-1], self.row)) if is_lost else None
            return emoji.encode() if emoji else None
        start, quote, after = piece.decode(errors="replace").partition('"')
        if not quote or "\\" in start or not piece.isascii() or after.strip("]}, "):
            return None
        value = unescaped((text + start)[-_RECENT:], self.row)
        is_done = all(shape.strings.has_pattern for shape in self._texts) or (
            after != "" and " " not in value
        )
        if is_done or not is_inch_mark(self.row, value):
            return None
        return (start + '\\"' + after * goes_on(self.row, value, quote + after)).encode()

    def _closes(self, inside: str, after: str, fits: Fits) -> bool | None:
        """Whether the quote between these two ends the string, or None if only more of `after` can tell."""
        is_escaped = ends_in_backslash(inside)
        recent = unescaped(inside[-_RECENT : len(inside) - is_escaped], self.row)
        if is_escaped:  # unless it follows a path such as `C:\temp\`
            if not goes_on(self.row, recent, "\\") or goes_on(self.row, recent, '"'):
                return False
            recent += "\\"
        is_copied = goes_on(self.row, recent, f'"{after}')
        is_in_a_pair = (self.is_unescaped and inside.count('"') % 2 == 1) or (
            inside != "" and inside[-1] in OPENS_A_QUOTATION
        )
        if not (is_copied or is_in_a_pair or is_escaped):
            return True
        if not (is_copied or is_escaped or self.is_unescaped) and after.startswith("\n"):
            return True  # no quotation opens with a line's end
        # The row may have the value or its end in quotes, as JSON and CSV do, and the same punctuation next.
        is_quoted = inside != "" and '"' not in inside and f'"{inside}"' in self.row
        is_quoted |= not (is_in_a_pair or is_escaped or self.is_unescaped or is_inch_mark(self.row, recent))
        if not is_copied or is_quoted:
            if _UNDECIDED.fullmatch(after):
                return None
            return bool(_ENDS_A_VALUE.match(after)) or (
                after[0] == "," and self._may_end(inside, after, fits)
            )
        # Both readings last for as long as the grammar has what the row has.
        if after and not (after == respaced(after.encode()).decode() and self._may_end(inside, after, fits)):
            return False
        return None if _ONLY_SYNTAX.fullmatch(after) else True

    def _may_end(self, inside: str, after: str, fits: Fits) -> bool:
        return fits(self._nearest(unescaped(inside, self.row), fits)[0] + after.encode())

    def _is_too_long(self, text: str) -> bool:
        limits = [_most_characters(shape) for shape in self._texts]
        if None in limits or len(text) <= (limit := max(filter(None, limits), default=0)):
            return False
        return len(unescaped(without_begun_escape(text), self.row)) > limit

    def _end(self, inside: str, after: str | None, fits: Fits, *, has_ended: bool) -> Rejoin:
        """`after` is None if the model wrote no closing quote. `has_ended` is about its turn."""
        value = self._with_shared_quotes(unescaped(inside, self.row), is_closed=after is not None)
        value = with_row_quotes(value, self.row)
        text, kept, shape = self._nearest(value, fits)
        adjustments: tuple[Adjustment, ...] = ()
        if kept != value:
            deed = f'wrote "{shortened(inside)}"' if after is not None else f'began "{shortened(inside)}'
            adjustments = (Adjustment(self.place.path(), shape_phrase(shape), deed),)
        if len(kept) > len(value) and not shape.strings.has_pattern:
            # It is too short. What the model goes on with is worth more than any padding.
            written = 0 if after is None else len(after.encode()) + 1
            longer = self.before + _spelled(kept[: len(value)] + " ")[:-1]
            if fits(longer):
                return Rejoin(longer, adjustments, dropped=written, added=b" ")
        if not self.place.containers:
            return Rejoin(text, adjustments, is_whole=True)
        marks = (after or "").encode()
        if has_ended and not marks.strip(b", \n"):
            end = punctuate(self.root, text, self.place.containers[-1].closer, fits)
            end = replace(end, dropped=0, added=b'"' * (after is None) + end.text[len(text) :])
        else:
            end = punctuate(self.root, text, marks, fits)
        return replace(end, adjustments=adjustments + end.adjustments)

    def _with_shared_quotes(self, value: str, *, is_closed: bool) -> str:
        """Where a text starts or ends with a quote mark, a model often lets the string's own stand for it."""
        if not self.is_unescaped or value.count('"') % 2 == 0:
            return value
        first, last = value.index('"'), value.rindex('"')
        if is_closed and value[last - 1 : last] in OPENS_A_QUOTATION and f'{value[last:]}"' in self.row:
            return value + '"'
        start = self.row.find(f'"{value[: first + 1]}')
        if first and start >= 0 and self.row[start - 1 : start] in OPENS_A_QUOTATION:
            return '"' + value
        return value

    def _nearest(self, value: str, fits: Fits) -> tuple[bytes, str, Text]:
        """The answer to the end of the string, the string's value, and the shape that it has."""
        whole = _SURROGATE.sub("\ufffd", value)
        if fits(text := self.before + _spelled(whole)):
            return text, whole, self._texts[0]
        found = []
        for shape in self._texts:
            if (kept := nearest_string(shape.strings, whole)) is not None:
                found.append((self.before + _spelled(kept), kept, shape))
        for each in sorted(found, key=lambda each: abs(len(each[1]) - len(whole))):
            if fits(each[0]):
                return each
        raise Stuck(f"no string that it has is near to {shortened(whole)!r}")


def plainly_ends(before: bytes, piece: bytes, row: str) -> bool:
    """Whether the row gives no cause for a detour at the piece's quote mark, which is the usual case."""
    head, _, begun = before.rpartition(b'"')
    if piece.count(b'"') > 1 or b"\\" in head[-1:] + begun + piece:
        return False
    value = (begun + piece.partition(b'"')[0]).decode(errors="replace")
    return not goes_on(row, value, '"') and with_row_quotes(value, row) == value


def _spelled(value: str) -> bytes:
    return to_json(value).replace("\x7f", r"\u007f").encode()


def _most_characters(shape: Text) -> int | None:
    longest = shape.strings.longest()
    return longest + _BEYOND_A_PATTERN if longest is not None and shape.strings.required else longest
