"""Estimates what sorted prompts cost, and finds the places where cutting them apart loses least."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from batchgen.answering.answerer import Prompt
from batchgen.engine.pages import common_text_length
from batchgen.prompts.pictures import pictures_in

BYTES_PER_TOKEN = 4
_PICTURE_TOKENS = 1024  # it also keeps a unit to a few files
_GROUP_PREFIXES = 4  # a group is huge, and may be cut, once it costs this many times its prefix
_TRIFLE = 8  # tokens


@dataclass(eq=False, slots=True)
class Item:
    """A prompt on its way through the queue. Sizes are estimated tokens."""

    prompt: Prompt
    shared: int  # with the prompt before it, and so the price of giving the two to different workers
    cost: int  # the rest of it, and its answer
    holder: int | None = None
    crashes: int = 0
    lone_crashes: int = 0


def measure(prompt: Prompt, previous: str) -> Item:
    """The driver never tokenizes, since that alone would cost more than all else that it does."""
    text, question = prompt.text.encode(), prompt.question
    shared = common_text_length(previous.encode(), text)
    answer = (question.max_tokens + question.spec.thinking) // 4  # answers seldom come near their budget
    seen = len(pictures_in(text[:shared].decode(errors="ignore"))) if question.preamble.pictures else 0
    own = (len(text) - shared) // BYTES_PER_TOKEN + _PICTURE_TOKENS * (len(pictures_in(prompt.text)) - seen)
    return Item(prompt, shared // BYTES_PER_TOKEN + _PICTURE_TOKENS * seen, 1 + own + answer)


def cheapest_cut(items: Sequence[Item], low: int, high: int, ideal: int) -> int:
    """The index from `low` to `high` that is nearest to `ideal`, of those before which least is shared."""
    if high >= len(items):
        return len(items)
    least = min(item.shared for item in items[low : high + 1])
    cheap = (index for index in range(low, high + 1) if items[index].shared <= least + _TRIFLE)
    return min(cheap, key=lambda index: abs(index - ideal))


def unit_length(items: Sequence[Item], tokens: int) -> int:
    """How many of the first items make a unit of about `tokens`."""
    totals, total, most = [], 0, 2 * tokens
    for item in items:
        most = max(most, _GROUP_PREFIXES * item.cost)  # a group's first row bears the cost of its prefix
        totals.append(total := total + item.cost)
        if total >= most:
            break
    low, ideal = (min(1 + bisect_left(totals, size), len(totals)) for size in (tokens // 2, tokens))
    return cheapest_cut(items, low, len(totals), ideal)


def far_end(items: Sequence[Item], tokens: int, free: int) -> Sequence[Item]:
    """About `tokens` of the last items, unless their prefix would cost more than moving them gains.

    Every worker already holds the first `free` tokens of any prompt.
    """
    totals = list(accumulate(item.cost for item in reversed(items)))
    few, ideal, many = (bisect_left(totals, size + 1) for size in (tokens // 2, tokens, tokens * 3 // 2))
    if not many:
        return []
    cut = cheapest_cut(items, len(items) - many, len(items) - max(few, 1), len(items) - ideal)
    return items[cut:] if items[cut].shared - free <= tokens else []
