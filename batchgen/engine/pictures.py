"""Gives each picture token ids of its own, above any vocabulary. Loads no torch.

Pages are found by their tokens, so prompts share a picture's pages exactly when they show the same picture,
and the scheduler need not know of pictures at all.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from batchgen.errors import BadPicture, JobError

FIRST_PICTURE_TOKEN = 1 << 24
MOST_PICTURE_TOKENS = 1 << 15  # of one picture
_SLOTS = (2**31 - FIRST_PICTURE_TOKEN) // MOST_PICTURE_TOKENS
_REMEMBERED = 1024  # pictures that no request shows, but whose pages may still be in the cache

Pixels = NDArray[np.float32]  # [tiles, channels, edge, edge]


@dataclass(eq=False)
class PlacedPicture:
    """Its ids stand for it for as long as anything refers to this."""

    name: Hashable
    first_token: int
    pixels: Callable[[], Pixels]  # called only if a step computes its tokens. Raises BadPicture
    problem: BadPicture | None = None  # once set, whatever was computed from its ids is worthless


class PictureTokens:
    """Which picture has which ids, in one engine's cache."""

    def __init__(self) -> None:
        self._by_slot = WeakValueDictionary[int, PlacedPicture]()
        self._by_name = WeakValueDictionary[Hashable, PlacedPicture]()
        self._recent = LRUCache[Hashable, PlacedPicture](_REMEMBERED)
        self._unused: Iterator[int] = iter(range(_SLOTS))  # no page has their ids

    def __bool__(self) -> bool:
        return bool(self._by_slot)

    def place(
        self, name: Hashable, pixels: Callable[[], Pixels], forget: Callable[[], None]
    ) -> PlacedPicture:
        """Equal names mean equal pixels. `forget` drops the cache's idle pages."""
        placed = self._by_name.get(name)
        if placed is None or placed.problem:
            slot = self._next_slot(forget)
            placed = PlacedPicture(name, FIRST_PICTURE_TOKEN + slot * MOST_PICTURE_TOKENS, pixels)
            self._by_slot[slot] = self._by_name[name] = placed
        self._recent[name], placed.pixels = placed, pixels
        return placed

    def find(self, token: int) -> PlacedPicture:
        return self._by_slot[(token - FIRST_PICTURE_TOKEN) // MOST_PICTURE_TOKENS]

    def _next_slot(self, forget: Callable[[], None]) -> int:
        if (slot := next(self._unused, None)) is not None:
            return slot
        if not (free := [each for each in range(_SLOTS) if each not in self._by_slot]):
            raise JobError(f"The engine holds {_SLOTS:,} pictures at most. Lower `engine.max_sequences`.")
        forget()  # or the next picture with the same ids would find the pages of the last
        self._unused = iter(free)
        return next(self._unused)
