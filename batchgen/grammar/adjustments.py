"""The places where an answer differs from what the model wrote, and how a row is told of them."""

from collections.abc import Sequence
from dataclasses import dataclass

_MOST_TOLD = 3
_MOST_SHOWN = 100


@dataclass(frozen=True)
class Adjustment:
    path: tuple[str | int, ...]  # keys and indexes, from the top of the answer
    rule: str  # such as "integer, at most 100"
    deed: str  # what the model did, such as "wrote 150"


def explain(adjustments: Sequence[Adjustment], whole: str | None) -> str:
    """The first adjustment of each place. `whole` names an answer that is one column."""
    told: dict[str, str] = {}
    for each in adjustments:
        place = "/".join(map(str, each.path if whole is None else (whole, *each.path)))
        told.setdefault(place, f"for `{place}` ({shortened(each.rule)}) the model {each.deed}")
    more = [f"and {len(told) - _MOST_TOLD} more"] if len(told) > _MOST_TOLD else []
    return "; ".join([*list(told.values())[:_MOST_TOLD], *more])


def shortened(text: str) -> str:
    half = _MOST_SHOWN // 2
    return text if len(text) <= _MOST_SHOWN else f"{text[:half]} ... {text[-half:]}"
