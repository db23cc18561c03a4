"""A cell as the quotes that can be taken from it."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from batchgen.grammar.json_answers.quotes.words import words
from batchgen.grammar.schema.shapes import to_json
from batchgen.grammar.schema.strings import Strings

_SPACE = re.compile(r"\s+")


class Window(NamedTuple):
    """A quote that begins at `start` may end at any word's end from `first` to `last`. All count bytes."""

    start: int
    first: int
    last: int


class QuotedCell:
    """`data` is the cell as the inside of a JSON string, which is how the model writes it."""

    def __init__(self, cell: str) -> None:
        self._cell = cell
        self._words = list(words(cell))
        self._offsets = offsets = [0, *accumulate(map(_width, cell))]
        self._windows: dict[Strings, dict[int, Window]] = {}
        self.data = _spelled(cell)
        self.ends = frozenset(offsets[end] for _, end in self._words)
        self.gaps = {offsets[m.start()]: offsets[m.end()] for m in _SPACE.finditer(cell) if m[0] != " "}
        """From the start to the end of any white space that is not one plain space."""

    def windows(self, strings: Strings, written: bytes) -> Iterator[Window]:
        """Those of the quotes, of a length that `strings` allows, that start with `written`."""
        windows = self._all_windows(strings)
        if not written:
            yield from windows.values()
            return
        at = -1
        while (at := self.data.find(written, at + 1)) >= 0:
            if (window := windows.get(at)) and at + len(written) <= window.last:
                yield window

    def nearest(self, strings: Strings, value: str) -> str | None:
        """The quote that is `value` without its unfinished word, or else the shortest that starts with it."""
        written = _spelled(value)
        if (window := next(self.windows(strings, written), None)) is None:
            return None
        ends = range(window.start + len(written), window.first, -1)
        end = next((at for at in ends if at in self.ends), window.first)
        return self._cell[bisect_left(self._offsets, window.start) : bisect_left(self._offsets, end)]

    def _all_windows(self, strings: Strings) -> dict[int, Window]:
        if strings not in self._windows:
            offsets, ends, found = self._offsets, [end for _, end in self._words], {}
            least, most = max(strings.min_length, 1), strings.max_length
            for start, _ in self._words:
                first = bisect_left(ends, start + least)
                stop = len(ends) if most is None else bisect_right(ends, start + most)
                if first < stop:
                    at = offsets[start]
                    found[at] = Window(at, offsets[ends[first]], offsets[ends[stop - 1]])
            self._windows[strings] = found
        return self._windows[strings]


def _spelled(text: str) -> bytes:
    return to_json(text)[1:-1].replace("\x7f", r"\u007f").encode()


@cache
def _width(character: str) -> int:
    return len(_spelled(character))
