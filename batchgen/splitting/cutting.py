"""Where to cut a text. Each piece is as long as fits, and ends at the best kind of boundary within reach."""

from collections.abc import Callable, Iterator

import regex

Bounds = tuple[int, int]
Fits = Callable[[str], bool]

# Each match ends where a piece may. Outside ASCII, a sentence's last mark needs no space after it.
_CLOSERS = r"""[\p{Pe}\p{Pf}"']*+"""
_PARAGRAPH = regex.compile(r"\S(?=[^\S\n]*+\n[^\S\n]*+\n)")
_SENTENCE = regex.compile(
    rf"(?V1)[.!?．]{_CLOSERS}(?=\s++\P{{Ll}})|[\p{{Sentence_Terminal}}--[.!?．]]++{_CLOSERS}"
)
_LINE = regex.compile(r"\S(?=[^\S\n]*+\n)")
_WORD = regex.compile(r"\S(?=\s)")
_CHARACTER = regex.compile(r"\X")
_SPACE = regex.compile(r"\s*")
_LOOKAHEAD = 200  # characters past a boundary that may decide whether it is one
_FIRST_GUESS = 4000  # at a piece's characters


def cut(text: str, fits: Fits, overlaps: Fits | None = None) -> Iterator[Bounds]:
    """Pieces that hold all of `text` but the white space between them.

    Each starts with as much of the one before as `overlaps` accepts, and at most half of it.
    """
    start, new, guess = 0, 0, _FIRST_GUESS  # what lies before `new` is in a piece already

    def is_last() -> bool:
        return len(text) - start <= 2 * guess and fits(text[start:])

    while not is_last():
        guess = max(1, _reach(text, start, fits, guess))
        if is_last():  # the search stops just short of the text's end
            break
        if start + guess <= new:  # the overlap leaves no room
            start = new
            continue
        end = _end(text, start, new, start + guess, fits)
        yield start, end
        if (new := _after_space(text, end)) == len(text):
            return
        start = _overlap_start(text, start, end, overlaps) if overlaps else new
    yield start, len(text)


def _reach(text: str, start: int, fits: Fits, guess: int) -> int:
    return _longest(lambda length: fits(text[start : start + length]), guess, len(text) - start)


def _longest(fits: Callable[[int], bool], guess: int, too_long: int) -> int:
    """To within a hundredth. Its steps grow outwards from `guess`, so a good guess needs few."""
    low, high, step = 0, too_long, max(1, guess // 50)
    while high - low > max(1, low // 100):
        length = guess if low < guess < high else (low + high) // 2
        if fits(length):
            low, guess = length, length + step
        else:
            high, guess = length, length - step
        step *= 4
    return low


def _end(text: str, start: int, new: int, limit: int, fits: Fits) -> int:
    """A paragraph is cut only if it does not fit a piece of its own."""
    for boundary in (_PARAGRAPH, _SENTENCE, _LINE, _WORD, _CHARACTER):
        end = max(_boundaries(boundary, text, new, limit), default=None)
        if end is None or (boundary is _PARAGRAPH and not _next_fits(text, end, 4 * (limit - start), fits)):
            continue
        if fits(text[start:end]):
            return end
    return limit


def _next_fits(text: str, end: int, most: int, fits: Fits) -> bool:
    start = _after_space(text, end)
    stop = next(_boundaries(_PARAGRAPH, text, start, start + most), start + most)
    return fits(text[start:stop])


def _overlap_start(text: str, start: int, end: int, overlaps: Fits) -> int:
    length = _longest(lambda length: overlaps(text[end - length : end]), 256, (end - start) // 2 + 1)
    for boundary in (_SENTENCE, _WORD, _CHARACTER):
        if found := next(_boundaries(boundary, text, end - length, end - 1), None):
            return _after_space(text, found)
    return _after_space(text, end)


def _boundaries(pattern: regex.Pattern[str], text: str, start: int, limit: int) -> Iterator[int]:
    """Those after `start`, up to `limit`."""
    return (each.end() for each in pattern.finditer(text, start, limit + _LOOKAHEAD) if each.end() <= limit)


def _after_space(text: str, at: int) -> int:
    return space.end() if (space := _SPACE.match(text, at)) else at
