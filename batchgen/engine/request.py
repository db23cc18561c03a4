"""What goes into the engine and what comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Guide(Protocol):
    """One answer's position in its grammar.

    The engine repeats `forced`, `allowed`, `accept` until `done` is true or the budget is spent.
    """

    @property
    def done(self) -> bool:
        """Whether the answer has ended, well or badly."""

    @property
    def wants_odds(self) -> bool:
        """After `allowed`, whether `hear_odds` is to precede `accept`. It does if the tokens are few."""

    @property
    def wants_mass(self) -> bool:
        """After `allowed`, whether `weigh` is to precede `accept`."""

    def forced(self) -> Sequence[int]:
        """Consume and return the tokens that come next whatever the model thinks."""

    def allowed(self) -> NDArray[np.uint32]:
        """The tokens that may come next: bit `t % 32` of word `t // 32` stands for token `t`.

        There is one bit for each logit, rounded up to whole words. The engine only reads the array.
        No bit is set only when the guide has failed, and `done` is then true.
        """

    def hear_odds(self, odds: Mapping[int, float]) -> None:
        """Each allowed token's probability."""

    def weigh(self, probability: float, mass: float) -> float:
        """Hear these of the coming token's `Decision`. Returns the probability to record for it."""

    def accept(self, token: int) -> int | None:
        """Consume one of the allowed tokens. Returns another if the model is to read that in its place."""

    def fork(self) -> "Guide":
        """A copy that can go on without moving this one."""


class AnyToken:
    """A guide that allows everything and never ends."""

    done = wants_odds = wants_mass = False

    def __init__(self, width: int) -> None:
        bits = np.arange(width + -width % 32) < width
        self._mask = np.packbits(bits, bitorder="little").view(np.uint32)

    def forced(self) -> list[int]:
        return []

    def allowed(self) -> NDArray[np.uint32]:
        return self._mask

    def hear_odds(self, odds: Mapping[int, float]) -> None:
        pass

    def weigh(self, probability: float, mass: float) -> float:
        return probability

    def accept(self, token: int) -> None:
        pass

    def fork(self) -> "AnyToken":
        return self


class Steering(Protocol):
    def __call__(self, guide: Guide, allowed: NDArray[np.intp]) -> NDArray[np.float32] | None:
        """What to add to the logits of the few tokens that the request's guide, or a fork of it, allows."""


@dataclass(frozen=True)
class Sampling:
    """How to choose among the allowed tokens. A temperature of 0 is greedy."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None
    seed: int = 0
    sample: int = 0
    attempt: int = 0


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Sequence[int]
    guide: Guide
    max_tokens: int
    sampling: Sampling = Sampling()
    steering: Steering | None = None
    record: bool = False  # whether its completion lists the decisions


@dataclass(frozen=True, slots=True)
class Decision:
    """One of the model's choices. Probabilities are among the allowed tokens, at a temperature of 1."""

    position: int  # in the output
    probability: float  # of the token that was chosen, after steering and `Guide.weigh`
    allowed: NDArray[np.intp] | None = None  # when they were few
    unsteered: NDArray[np.float32] | None = None  # their probabilities
    mass: float | None = None  # of the allowed tokens among all, where the guide weighs its mask


@dataclass(frozen=True)
class Completion:
    request: Request
    tokens: Sequence[int]
    num_forced: int
    error: str | None = None
    decisions: Sequence[Decision] = ()
    num_shared: int = 0  # of the prompt's tokens, those that were found in the cache


@dataclass
class Totals:
    steps: int = 0
    computed_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
