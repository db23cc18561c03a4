"""Finds the tokens with which a text can start."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence


class Spellings:
    def __init__(self, spelled: Iterable[tuple[bytes, int]]) -> None:
        self._tokens: dict[bytes, list[int]] = {}
        for piece, token in spelled:
            if piece:
                self._tokens.setdefault(piece, []).append(token)
        self._pieces = sorted(self._tokens)
        self.longest = max(map(len, self._pieces))

    def __iter__(self) -> Iterator[tuple[bytes, int]]:
        return ((piece, token) for piece, tokens in self._tokens.items() for token in tokens)

    def starts_of(self, data: bytes, start: int, stop: int) -> Iterator[tuple[bytes, Sequence[int]]]:
        """Each start of `data[start:stop]`, from the empty one, that a token begins with, and its tokens."""
        index, pieces = 0, self._pieces
        for end in range(start, stop + 1):
            piece = data[start:end]
            index = bisect_left(pieces, piece, index)
            if index == len(pieces) or not pieces[index].startswith(piece):
                return
            yield piece, self._tokens.get(piece, ())
