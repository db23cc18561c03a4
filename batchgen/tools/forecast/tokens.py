"""Counts the tokens in sorted prompts, before and after sharing: all of them, or by a sample."""

import json
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice, pairwise

import numpy as np

from batchgen.answering.answerer import Prompt
from batchgen.answering.local import tokenize
from batchgen.engine.pages import common_length
from batchgen.tools.forecast.prefixes import Survey, with_overlap

EXACT_PROMPTS = 20_000
EXACT_CHARACTERS = 8_000_000
_SAMPLE_SHARE = 0.25  # of those limits. Each sampled prompt brings the one before it, which doubles the work
_LEAST_SAMPLE = 100
_RECENT_PROMPTS = 2048


@dataclass(frozen=True)
class Tokens:
    total: int
    unique: int  # with each shared prefix counted once
    sample: int | None = None  # how many prompts were tokenized, when not all were


def count_tokens(prompts: Iterable[Prompt], found: Survey, common: int) -> Tokens:
    """`found` is the survey of these prompts, and `common` the leading tokens that all of them have."""
    affordable = min(EXACT_PROMPTS, EXACT_CHARACTERS * found.prompts / max(found.characters, 1))
    size = max(int(affordable * _SAMPLE_SHARE), _LEAST_SAMPLE)
    if found.prompts <= max(affordable, 2 * size):
        return _count_all(prompts, common)
    return _count_sample(prompts, found, size)


def example_tokens(prompts: Iterable[Prompt], found: Survey) -> int:
    """What the rows' own examples add, by evenly spaced prompts."""
    sample = list(islice(prompts, 0, None, max(1, found.prompts // _LEAST_SAMPLE)))
    bare = [replace(prompt, text=json.dumps(json.loads(prompt.text)[-1:])) for prompt in sample]
    whole, without = (sum(len(tokens) for _, tokens in tokenize(each)) for each in (sample, bare))
    return round((whole - without) * found.prompts / max(len(sample), 1))


def _count_all(prompts: Iterable[Prompt], common: int) -> Tokens:
    total = unique = 0
    recent: list[list[int]] = []
    arrivals: deque[list[int]] = deque()
    for _, whole in tokenize(prompts):
        tokens = whole[common:]
        # Text order is not quite token order, so the best match is sought among the last few thousand.
        place = bisect_left(recent, tokens)
        neighbours = recent[max(place - 1, 0) : place + 1]
        shared = max((common + common_length(tokens, other) for other in neighbours), default=0)
        total, unique = total + len(whole), unique + len(whole) - shared
        recent.insert(place, tokens)
        arrivals.append(tokens)
        if len(arrivals) > _RECENT_PROMPTS:
            del recent[bisect_left(recent, arrivals.popleft())]
    return Tokens(total, unique)


def _count_sample(prompts: Iterable[Prompt], found: Survey, size: int) -> Tokens:
    """Learns from random prompts how tokens follow from characters, which are known for every prompt."""
    chosen = {0, *np.random.default_rng(0).choice(found.prompts - 1, size, replace=False).tolist()}
    points, first = [], (0, 0)
    for number, ((before, _), (prompt, overlap)) in enumerate(pairwise(with_overlap(prompts))):
        if number in chosen:
            (_, earlier), (_, tokens) = tokenize([before, prompt])
            first = first if number else (len(before.text), len(earlier))
            new_tokens = len(tokens) - common_length(earlier, tokens)
            points.append((len(prompt.text), len(tokens), len(prompt.text) - overlap, new_tokens))
    characters, lengths, new_characters, new_lengths = np.array(points, float).T

    def extrapolate(x: np.ndarray, y: np.ndarray, x_total: int) -> int:
        # The first prompt shares nothing, so it is counted apart.
        slope = np.cov(x, y, bias=True)[0, 1] / x.var() if x.var() else 0
        others = found.prompts - 1
        return round(float(first[1] + others * y.mean() + slope * (x_total - first[0] - others * x.mean())))

    return Tokens(
        extrapolate(characters, lengths, found.characters),
        extrapolate(new_characters, new_lengths, found.new_characters),
        len(points),
    )
