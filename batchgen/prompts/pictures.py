"""A picture within a prompt's text.

It stands there as a marker that holds a digest of its file. So the picture is part of the answer's key, and
prompts that show the same one are sorted together. No cell can forge a marker, since the noncharacter that
sets it off is replaced in cells.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from batchgen.prompts.tokenizer import BROKEN

_START = 2 * BROKEN  # one alone splits a control token
_MARKER = re.compile(rf"{_START}([0-9a-f]{{32}}) (\d{{1,4}}) (\d{{1,9}})x(\d{{1,9}}) (\d{{1,9}}){BROKEN}")


class Picture(NamedTuple):
    digest: str
    page: int
    width: int  # when it is upright
    height: int
    size: int = 0  # the longest edge that the job wants it shown at, if it names one

    @property
    def marker(self) -> str:
        return f"{_START}{self.digest} {self.page} {self.width}x{self.height} {self.size}{BROKEN}"

    @property
    def label(self) -> str:
        """For people to read."""
        return (
            f"[picture {self.digest[:8]}{f'/{self.page + 1}' * bool(self.page)}, {self.width}x{self.height}]"
        )


def pieces_of(text: str) -> Iterator[str | Picture]:
    """The text's pictures, and the words between them."""
    start = 0
    for found in _MARKER.finditer(text) if _START in text else ():
        if found.start() > start:
            yield text[start : found.start()]
        yield Picture(found[1], *map(int, found.groups()[1:]))
        start = found.end()
    if start < len(text):
        yield text[start:]


def pictures_in(text: str) -> list[Picture]:
    return [piece for piece in pieces_of(text) if isinstance(piece, Picture)] if _START in text else []


def labelled(text: str) -> str:
    """With each picture's label in place of its marker."""
    return "".join(piece if isinstance(piece, str) else piece.label for piece in pieces_of(text))
