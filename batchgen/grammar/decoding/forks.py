"""A second look at a choice, once the model has shown what it meant to write after it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from batchgen.grammar.detours import Rejoin, common_length

# A model that would only reword what the mask has, as "five" for "5", still gives the mask more than this.
LIGHT_MASK = 0.05


@dataclass(frozen=True)
class Fork:
    way_out: Rejoin
    taken: float  # the probability of the piece that the model took
    out: float  # and that of the pieces that begin the way out

    @classmethod
    def at(cls, before: bytes, piece: bytes, way_out: Rejoin, odds: Sequence[tuple[bytes, float]]) -> Self:
        rest = way_out.text[len(before) :]
        start = rest[: common_length(rest, piece) + 1]
        taken = sum(odd for each, odd in odds if each == piece)
        return cls(way_out, taken, sum(odd for each, odd in odds if each.startswith(start)))

    def weigh(self, probability: float, mass: float) -> tuple[Rejoin | None, float]:
        """`mass` is that of the next mask, and `probability` that of the token chosen within it.

        Returns the way out if it is to be taken, and the factor that turns `taken` into the probability
        of the outcome among the valid ones. That factor may exceed 1.
        """
        if not (self.out and self.taken):
            return None, probability
        valid = self.taken * mass + max(1 - self.taken, self.out)  # `taken` may be rounded to 1
        if mass < LIGHT_MASK and 2 * self.out > valid:
            return self.way_out, self.out / valid / self.taken
        return None, probability * mass / valid
