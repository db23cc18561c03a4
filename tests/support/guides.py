import copy

import numpy as np


class FreeGuide:
    """Allows every token, or the listed ones, until the token `end`."""

    wants_odds = wants_mass = False

    def __init__(self, width, end=None, only=None):
        self.done = False
        self._end = end
        bits = np.zeros(-(-width // 32) * 32, bool)
        bits[slice(width) if only is None else only] = True
        self._mask = np.packbits(bits, bitorder="little").view(np.uint32)

    def forced(self):
        return []

    def allowed(self):
        return self._mask

    def accept(self, token):
        self.done = token == self._end

    def fork(self):
        return copy.copy(self)
