"""Gives each picture token ids of its own, above any vocabulary. Loads no torch.

Pages are found by their tokens, so prompts share a picture's pages exactly when they show the same picture,
and the scheduler need not know of pictures at all.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import count
from weakref import WeakValueDictionary

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from batchgen.errors import BadPicture, JobError

FIRST_PICTURE_TOKEN = 1 << 24
MOST_PICTURE_TOKENS = 1 << 15  # of one picture
# A slot is used again only after all the others, by which time the pages of its last picture are long gone.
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
        self._turns = count()

    def __bool__(self) -> bool:
        return bool(self._by_slot)

    def place(self, name: Hashable, pixels: Callable[[], Pixels]) -> PlacedPicture:
        """Equal names mean equal pixels."""
        placed = self._by_name.get(name)
        if placed is None or placed.problem:
            slots = (next(self._turns) % _SLOTS for _ in range(_SLOTS))
            if (slot := next((each for each in slots if each not in self._by_slot), None)) is None:
                raise JobError(f"The engine holds {_SLOTS:,} pictures at most. Lower `engine.max_sequences`.")
            placed = PlacedPicture(name, FIRST_PICTURE_TOKEN + slot * MOST_PICTURE_TOKENS, pixels)
            self._by_slot[slot] = self._by_name[name] = placed
        self._recent[name], placed.pixels = placed, pixels
        return placed

    def find(self, token: int) -> PlacedPicture:
        return self._by_slot[(token - FIRST_PICTURE_TOKEN) // MOST_PICTURE_TOKENS]
