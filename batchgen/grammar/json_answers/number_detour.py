"""A number as the model writes it, and the nearest one that the grammar has."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

from batchgen.grammar.adjustments import Adjustment
from batchgen.grammar.detours import Fits, Offer, Rejoin, Stuck
from batchgen.grammar.json_answers.description import shape_phrase
from batchgen.grammar.json_answers.places import Place
from batchgen.grammar.json_answers.punctuation import punctuate
from batchgen.grammar.pattern_leeway import MORE_DIGITS
from batchgen.grammar.schema.numbers import Numbers
from batchgen.grammar.schema.shapes import Constants, SchemaNode, Shape

_LONGEST = 38  # characters: a sign, 21 digits, a point and 15 decimals
_LARGEST_EXPONENT = 400
_CLOSERS = r"[\]},]+"

_JSON = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?")
_NUMERAL = re.compile(r"-?\.?\d*((?<=\d)([., /]|[eE][+-]?)\d+)*")
_UNDECIDED = re.compile(r"\.|[eE][+-]?|/|\.?[ %\n]|")  # after a numeral, and not yet its end
_PLAIN = re.compile(r"(-?\d*\.?\d+)(?:[eE]([+-]?\d+))?")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}((,\d{2,3})*,\d{3}|( \d{3})+)(\.\d+)?")
_DECIMAL_COMMA = re.compile(r"-?(\d+|[1-9]\d{0,2}([. ]\d{3})+),\d+|-?[1-9]\d{0,2}(\.\d{3}){2,}")
_FRACTION = re.compile(r"(-?\d+)/(\d*[1-9]\d*)")


def digits_for(shapes: tuple[Shape, ...]) -> str:
    """Few tokens for few numbers, so that only their logits are needed and `calibrate` can weigh them."""
    is_listed = all(shape.few_integers() is not None for shape in shapes if isinstance(shape, Numbers))
    return MORE_DIGITS if is_listed else "[0-9]+"


@dataclass(frozen=True)
class NumberDetour:
    root: SchemaNode
    place: Place
    before: bytes  # the answer, up to the number
    lead: bytes  # the end of `before` that came in the number's first token
    row: str
    written: str = ""
    respelled = None

    @property
    def offer(self) -> Offer:
        numeral, rest = self._parts
        digits = digits_for(self.place.shapes)
        if not numeral[-1:].isdigit():
            return Offer(digits if "." in numeral else rf"\.|{digits}")
        if rest == ",":
            return Offer(rf'{digits}| "?' if self._in_object else f"{digits}| ", may_end=True)
        if len(numeral) > _LONGEST or rest[-1:] in ("%", "\n") or (rest == " " and not self._is_copied(" ")):
            return Offer(_CLOSERS, may_end=True)
        if rest in ("e", "E"):
            return Offer(f"[+-]?{digits}")
        if rest not in ("", ".", " "):
            return Offer(digits)
        if rest:
            return Offer(f"{digits}|{_CLOSERS}", may_end=True)
        has_fractions = any(isinstance(shape, Numbers) and not shape.integer for shape in self.place.shapes)
        marks = r"[. \n]|[eE][+-]?" + r"|\/" * has_fractions
        return Offer(f"{digits}|{marks}|%?{_CLOSERS}", may_end=True)

    @property
    def label(self) -> bytes:
        is_integer = self.written.lstrip("-").isdigit() or self.written == "-"
        return self.lead + (self.written.encode() if is_integer else b".")

    def take(self, piece: bytes, fits: Fits) -> "NumberDetour | Rejoin":
        longer = replace(self, written=self.written + piece.decode())
        rest = longer._parts[1]
        if rest.endswith(("%", "\n")) and not self.place.containers:
            return longer._end(fits, is_finished=True)
        is_open = _UNDECIDED.fullmatch(rest) or (rest == "," and longer._may_have_comma)
        return longer if piece and is_open else longer._end(fits, is_finished=True)

    def cut(self, fits: Fits) -> Rejoin:
        if fits(begun := self.before + self.written.encode()):
            return Rejoin(begun)
        if not self._parts[0][-1:].isdigit():
            return Rejoin(self.before)
        return self._end(fits, is_finished=False)

    @property
    def _parts(self) -> tuple[str, str]:
        """The numeral, and what the model wrote after it."""
        numeral = _NUMERAL.match(self.written)
        assert numeral
        return numeral[0], self.written[numeral.end() :]

    @property
    def _in_object(self) -> bool:
        return bool(self.place.containers) and self.place.containers[-1].frame.is_object

    @property
    def _may_have_comma(self) -> bool:
        """In a list, `100,200` is two items. Only the row can show that `1,200` or `100,000` is one."""
        numeral = self._parts[0].lstrip("-")
        if len(numeral) > _LONGEST:
            return False
        if self._in_object or not self.place.containers:
            return bool(_THOUSANDS.fullmatch(numeral + ",000")) or self._is_copied(",")
        found = re.search(rf"(?<![\d,]){re.escape(numeral)}(,\d{{3}})+(?!,?\d)", self.row)
        return found is not None and not re.fullmatch(r"\d{3}(,[1-9]\d\d)+", found[0])

    def _is_copied(self, separator: str) -> bool:
        digits = r"\d{3}" if separator == " " else r"\d"
        return bool(re.search(re.escape(self._parts[0].lstrip("-") + separator) + digits, self.row))

    def _end(self, fits: Fits, *, is_finished: bool) -> Rejoin:
        numeral, rest = self._parts
        value, is_plain = _read(numeral)
        closer = self.place.containers[-1].closer if self.place.containers else b""
        spelling, shape = self._nearest(numeral, value, closer, fits)
        text = self.before + spelling.encode()
        adjustments: tuple[Adjustment, ...] = ()
        is_read = is_plain or (numeral.lstrip("-") in self.row and _DECIMAL_COMMA.fullmatch(numeral))
        if Fraction(spelling) != value or not is_read or not is_finished or len(numeral) > _LONGEST:
            is_valid = is_plain and isinstance(shape, Numbers) and value in shape
            deed = f"wrote {numeral}" + ", which has too many digits" * (is_valid and is_finished)
            adjustments = (Adjustment(self.place.path(), shape_phrase(shape), deed),)
        if not closer:
            return Rejoin(text, adjustments, is_whole=True)
        marks = rest.lstrip(".eE+-/%\n ").encode()
        after = punctuate(self.root, text, marks or closer, fits)
        if not marks:
            after = replace(after, dropped=0, added=after.text[len(text) :])
        return replace(after, adjustments=adjustments + after.adjustments)

    def _nearest(self, numeral: str, value: Fraction, closer: bytes, fits: Fits) -> tuple[str, Shape]:
        for spelling, shape in _candidates(self.place.shapes, numeral, value):
            text = self.before + spelling.encode()
            if (fits(text + b",") or fits(text + closer)) if closer else fits(text, whole=True):
                return spelling, shape
        raise Stuck(f"no number that it has is near to {numeral}")


def _read(numeral: str) -> tuple[Fraction, bool]:
    """Its value, and whether there is no other way to read it."""
    if _THOUSANDS.fullmatch(numeral):
        return Fraction(re.sub("[, ]", "", numeral)), True
    if _DECIMAL_COMMA.fullmatch(numeral):
        return Fraction(re.sub("[. ]", "", numeral).replace(",", ".")), False
    if fraction := _FRACTION.fullmatch(numeral):
        return Fraction(int(fraction[1]), int(fraction[2])), False
    plain = _PLAIN.match(numeral)
    assert plain
    exponent = max(-_LARGEST_EXPONENT, min(_LARGEST_EXPONENT, int(plain[2] or 0)))
    return Fraction(plain[1]) * Fraction(10) ** exponent, plain.end() == len(numeral)


def _candidates(shapes: tuple[Shape, ...], numeral: str, value: Fraction) -> Iterator[tuple[str, Shape]]:
    """The model's own spelling, then numbers from the nearest on. Of two, the one further from zero."""
    ranges = [shape for shape in shapes if isinstance(shape, Numbers)]
    if _JSON.fullmatch(numeral) and len(numeral) <= _LONGEST:
        yield numeral, ranges[0]
    found: list[tuple[str, Shape]] = [(text, shape) for shape in ranges for text in shape.around(value)]
    for shape in shapes:
        if isinstance(shape, Constants):
            found += [(text, ranges[0]) for text in shape.texts if _JSON.fullmatch(text)]
    yield from sorted(found, key=lambda pair: (abs(Fraction(pair[0]) - value), -abs(Fraction(pair[0]))))
