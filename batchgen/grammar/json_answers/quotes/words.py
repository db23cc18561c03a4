"""Where in a cell a quote may start and end: at the edges of its words and of its other visible signs."""

import re
import unicodedata
from collections.abc import Iterator
from functools import cache

# Thai, Lao, Tibetan, Myanmar, Khmer, Chinese, Japanese and Yi put no spaces between words.
_UNSPACED = re.compile(
    "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u2e80-\u312f\u3190-\ua4cf\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U0003ffff]"
)
# Besides combining marks: the soft hyphen, the non-joiner, and an emoji's skin tone or tags.
_ATTACHED = re.compile("[\u00ad\u200c\U0001f3fb-\U0001f3ff\U000e0020-\U000e007f]")
_JOINER = "\u200d"
_SEPARATORS = ".,'\u2019\u066b\u066c"  # between digits they are part of the number, as in Unicode's rules
_WORD = re.compile("[wd](?:[wdmj]|(?<=d),(?=d))*|[s,mj](?:j[s,]|[mj])*")


def words(cell: str) -> Iterator[tuple[int, int]]:
    """The start and end of each word. Any other character but white space is one by itself."""
    return (found.span() for found in _WORD.finditer("".join(map(_kind, cell))))


def is_edge(cell: str, at: int) -> bool:
    """Whether no word has characters on both sides of `at`."""
    first = at - 1
    while first > 0 and _kind(cell[first]) in "mj":
        first -= 1
    first = max(first - 1, 0)  # a separator needs both its neighbours
    return all(not start < at - first < end for start, end in words(cell[first : at + 2]))


def whole_words(cell: str, most: int) -> str:
    """The cell's first characters, less any word that they cut in two."""
    return cell[: next((at for at in range(most, 0, -1) if is_edge(cell, at)), most)]


@cache
def _kind(character: str) -> str:
    """A letter, a digit, a mark on the character before, a joiner, white space, a separator or a sign."""
    if character == _JOINER:
        return "j"
    if unicodedata.category(character)[0] == "M" or _ATTACHED.match(character):
        return "m"
    if (character.isalnum() or character == "_") and not _UNSPACED.match(character):
        return "d" if character.isdecimal() else "w"
    if character in _SEPARATORS:
        return ","
    return " " if character.isspace() else "s"
