"""The numbers that the page draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Bar:
    label: str | None  # None is NULL
    count: float
    kind: str = ""  # a CSS class
    note: str = ""


@dataclass(frozen=True)
class Curve:
    """A step chart in a box of 100 by 100, whose origin is the top left."""

    points: str
    top: float
    seconds: float
    breaks: list[float]  # where one run ended and the next resumed


def step_curve(steps: Sequence[tuple[float, float]], breaks: Sequence[float]) -> Curve:
    """Each step is a length of time and the value during it."""
    top, total = round_up(max(value for _, value in steps)), sum(length for length, _ in steps)
    points, now = [], 0.0
    for length, value in steps:
        points += [f"{100 * x / total:.2f},{100 - 100 * value / top:.2f}" for x in (now, now + length)]
        now += length
    return Curve(" ".join(points), top, total, [round(100 * each / total, 2) for each in breaks])


def round_up(value: float) -> float:
    """To a number that suits the end of an axis."""
    if value <= 0:
        return 1.0
    unit = 10.0 ** math.floor(math.log10(value))
    return next(step * unit for step in (1, 2, 3, 4, 5, 6, 8, 10) if step * unit >= value)
