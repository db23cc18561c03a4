"""Where the model may write more than JSON's grammar has: in numbers and strings, and at a list's bounds.

The schema alone decides a value's type, an object's keys, and a choice among listed values.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from batchgen.grammar.answer import split_last_character
from batchgen.grammar.copying import OPENS_A_QUOTATION, has_emoji, word_endings
from batchgen.grammar.detours import ANY_TEXT, Detour, Fits, Offer, Rejoin
from batchgen.grammar.json_answers.number_detour import NumberDetour, digits_for
from batchgen.grammar.json_answers.places import Container, Place, find_place
from batchgen.grammar.json_answers.punctuation import punctuate
from batchgen.grammar.json_answers.string_detour import StringDetour, plainly_ends
from batchgen.grammar.pattern_leeway import MORE_DIGITS, SMALL_RANGE, is_choice, is_mid_word
from batchgen.grammar.schema.numbers import Numbers
from batchgen.grammar.schema.shapes import Array, Object, SchemaNode, Shape, Text, shape_admits
from batchgen.grammar.schema.strings import TooIntricate

_MOST_BRACKETS = 3  # that one token opens
_LEAD = re.compile(rb" ?\[*")
_NUMBER_START = re.compile(rb" ?\[*[-.0-9]")
_OPENING_QUOTE = re.compile(b'[%s]"' % re.escape(OPENS_A_QUOTATION.encode()))
_ENDS_A_STRING = (b'"', b'",', b'"}', b'"]')


def json_leeway(root: SchemaNode, prefix: bytes) -> "JsonLeeway | None":
    if (place := find_place(root, prefix)) is None:
        return None
    unfinished = split_last_character(prefix)[1]
    texts = _open_texts(place.shapes) if place.begun.startswith('"') else []
    if any(not shape.strings.has_pattern for shape in texts):
        return JsonLeeway(root, Offer(ANY_TEXT, not unfinished, unfinished), in_string=True)
    if unfinished:
        return None
    if texts:
        after_digit = place.begun[-1].isascii() and place.begun[-1].isdigit()
        options = [MORE_DIGITS] * after_digit + list(_at_bounds(place))
        return JsonLeeway(root, _offer(options), in_string=True, has_pattern=True)
    if _has_open_numbers(place.shapes, place.containers) and re.fullmatch(r"[-0-9][-+.0-9eE]*", place.begun):
        return JsonLeeway(root, NumberDetour(root, place, b"", b"", "", place.begun).offer)
    if place.begun or place.is_after_value:
        options = list(_at_bounds(place))
        return JsonLeeway(root, _offer(options)) if options else None
    options, has_strings = _at_start(place)
    return JsonLeeway(root, _offer(options), before_value=True) if options or has_strings else None


@dataclass(frozen=True)
class JsonLeeway:
    root: SchemaNode
    offer: Offer | None
    in_string: bool = False
    has_pattern: bool = False
    before_value: bool = False

    def pieces(self, before: bytes, row: str, fits: Fits) -> set[bytes]:
        if not self.has_pattern:
            return set()
        endings = list(word_endings(row, before.rpartition(b'"')[2]))
        pieces = {ending.encode() for ending in endings if ending}
        if not all(ending[:1].isalnum() for ending in endings) and is_mid_word(before, fits):
            pieces.update(_ENDS_A_STRING)
        return pieces

    def holds(self, forced: bytes) -> bool:
        if self.has_pattern:
            return forced.startswith(b'"') or (self.offer is not None and forced[:1].isdigit())
        return self.offer is not None

    def doubts(self, piece: bytes, before: bytes, row: str) -> bool:
        if self.in_string:
            if b'"' in piece:
                may_be_copied = ('"' in row or "\\" in row) and not plainly_ends(before, piece, row)
                return may_be_copied or bool(_OPENING_QUOTE.search(before[-1:] + piece))
            return b"\\" in piece and ("\\" in row or (piece.endswith(b"\\") and has_emoji(row)))
        if self.before_value and (inside := piece.partition(b'"')[2]):
            return (b'"' in inside and '"' in row) or (b"\\" in inside and "\\" in row)
        return bool(_NUMBER_START.match(piece)) if self.before_value else piece[:1].isdigit()

    def leave(self, piece: bytes, before: bytes, row: str, fits: Fits) -> Detour | Rejoin:
        if self.has_pattern and piece and not self.doubts(piece, before, row) and fits(before + piece):
            return Rejoin(before + piece)
        lead = found[0] if self.before_value and (found := _LEAD.match(piece)) else b""
        rest, before = piece[len(lead) :], before + lead
        if place := find_place(self.root, before) if fits(before) else None:
            begun = place.begun.encode() + split_last_character(before)[1]
            start = before[: len(before) - len(begun)]
            if (begun + rest).startswith(b'"') and _open_texts(place.shapes) and (begun or rest[1:]):
                opening, settled = b"" if begun else lead + b'"', len(place.begun[1:])
                detour = StringDetour(self.root, place, start, row, begun[1:], settled, opening)
                return detour.take(rest if begun else rest[1:], fits)
            if _NUMBER_START.match(begun + rest) and _has_open_numbers(place.shapes, place.containers):
                return NumberDetour(self.root, place, start, lead, row, place.begun).take(rest, fits)
        before = before[: len(before) - len(lead)]
        if fits(before + piece):
            return Rejoin(before + piece)
        return punctuate(self.root, before + lead, rest, fits)


def _offer(options: list[str]) -> Offer | None:
    return Offer("|".join(options)) if options else None


def _open_texts(shapes: tuple[Shape, ...]) -> list[Text]:
    return [shape for shape in shapes if isinstance(shape, Text) and not is_choice(shape.strings)]


def _has_open_numbers(shapes: tuple[Shape, ...], containers: tuple[Container, ...]) -> bool:
    """In a list without repeats, listed numbers are labels, since those that were used are masked."""
    lists = containers[-1].shapes if containers else ()
    if any(isinstance(shape, Array) and shape.unique_labels for shape in lists):
        return False
    return any(isinstance(shape, Numbers) and not _is_small_range(shape) for shape in shapes)


@lru_cache(maxsize=1024)
def _is_small_range(numbers: Numbers) -> bool:
    members = numbers.few_integers()
    return members is not None and members[-1] - members[0] < SMALL_RANGE


def _at_start(place: Place) -> tuple[list[str], bool]:
    """What is offered before a value, and whether its first token may begin a string."""
    options, has_strings = [], False
    lead, shapes = " " * place.needs_space, place.shapes
    has_numbers = _has_open_numbers(shapes, place.containers)
    for _ in range(_MOST_BRACKETS + 1):
        has_strings |= bool(_open_texts(shapes))
        if has_numbers:
            options.append(rf"{lead}(-?{digits_for(shapes)}|-?\.)")
        lists = [shape for shape in shapes if isinstance(shape, Array)]
        if lists and all(shape.min_items for shape in lists):
            options.append(rf"{lead}\[\][\]}},]*")
        items = dict.fromkeys(shape.item(0) for shape in lists)
        lead, shapes = lead + r"\[", tuple(shape for node in items if node for shape in node.shapes)
        has_numbers = _has_open_numbers(shapes, ()) and not any(shape.unique_labels for shape in lists)
    return options, has_strings


def _at_bounds(place: Place) -> Iterator[str]:
    """Where a value may end here: the ways to go on with a list that is full, or to end one that is not."""
    if not any(_is_full(each, 1) or _is_short(each, 0) or _is_full(each, 0) for each in place.containers):
        return
    lead = '"' if place.begun.startswith('"') else ""
    if not place.is_after_value and not _is_finished(place, place.begun + lead):
        return
    unfinished = int(not place.is_after_value)
    for container in reversed(place.containers):
        if _is_full(container, unfinished):
            yield f"{lead},"
        if _is_short(container, unfinished):
            yield rf"{lead}\][\]}},]*"
        if _is_short(container, unfinished) or _lacks_properties(container):
            return
        lead, unfinished = f"{lead}\\{container.closer.decode()}", 1


def _is_finished(place: Place, value: str) -> bool:
    inner = place.containers[-1]
    if value in inner.frame.items and any(isinstance(s, Array) and s.unique_labels for s in inner.shapes):
        return False
    with suppress(ValueError, TooIntricate):
        return any(shape_admits(shape, json.loads(value)) for shape in place.shapes)
    return False


def _is_full(container: Container, unfinished: int) -> bool:
    """A list that has used up its labels is not held back by a bound."""
    count = len(container.frame.items) + unfinished
    return all(
        isinstance(shape, Array) and count == shape.max_items != len(shape.unique_labels or ())
        for shape in container.shapes
    )


def _is_short(container: Container, unfinished: int) -> bool:
    count = len(container.frame.items) + unfinished
    return all(isinstance(shape, Array) and count < shape.min_items for shape in container.shapes)


def _lacks_properties(container: Container) -> bool:
    last = json.loads(container.frame.keys[-1]) if container.frame.keys else None
    for shape in container.shapes:
        if not isinstance(shape, Object):
            return False
        names = [each.name for each in shape.properties]
        later = shape.properties[names.index(last) + 1 :] if last in names else ()
        if not any(each.required for each in later):
            return False
    return True
