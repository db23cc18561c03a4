"""Sets of characters, as sorted ranges of code points."""

import re
import string
import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import cache

Ranges = tuple[tuple[int, int], ...]

_LAST = 0x10FFFF
_LAST_ASSIGNED = 0x323AF
ANY: Ranges = ((0, 0xD7FF), (0xE000, _LAST))  # half a surrogate pair is no character
# When a filler has a choice, it takes the earliest of these.
PLAIN = string.ascii_lowercase + string.digits + string.ascii_uppercase + "-_. " + string.punctuation


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return tuple(merged)


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for low, high in union([*ranges, (0xD800, 0xDFFF), (_LAST + 1, _LAST + 1)]):
        if start < low:
            gaps.append((start, low - 1))
        start = high + 1
    return tuple(gaps)


def subtract(ranges: Ranges, other: Ranges) -> Ranges:
    return complement([*complement(ranges), *other])


def contains(ranges: Ranges, code: int) -> bool:
    index = bisect_right(ranges, (code, _LAST + 1))
    return index > 0 and code <= ranges[index - 1][1]


def of(characters: str) -> Ranges:
    return union((ord(character), ord(character)) for character in characters)


@cache
def shorthand(letter: str, *, unicode: bool) -> Ranges:
    r"""`\d`, `\w` or `\s`: in ASCII, or as widely as Python or JavaScript reads it."""
    test = re.compile("\\" + letter, re.UNICODE if unicode else re.ASCII).match
    found = _where(test, _LAST_ASSIGNED if unicode else 127)
    return union([*found, *of("\ufeff")]) if unicode and letter == "s" else found


@cache
def category(name: str) -> Ranges:
    """A Unicode general category such as `L` or `Lu`. Empty when there is none of that name."""
    name = {"Letter": "L", "Alphabetic": "L", "Number": "N", "Punctuation": "P"}.get(name, name)
    return _where(lambda character: unicodedata.category(character).startswith(name), _LAST_ASSIGNED)


def either_case(ranges: Ranges) -> Ranges:
    cased = "".join(chr(code) for low, high in ranges for code in range(low, min(high, 0x52F) + 1))
    return union([*ranges, *of("".join(c.swapcase() for c in cased if len(c.swapcase()) == 1))])


def _where(test: Callable[[str], object], last: int) -> Ranges:
    return union((code, code) for code in range(last + 1) if test(chr(code)))
