"""What sorted prompts have in common, found from their text alone."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from batchgen.answering.answerer import Prompt
from batchgen.engine.pages import common_text_length

_GROUPS = 5
# Any two texts may start with the same few words. That is no group worth naming.
_LEAST_CHARACTERS = 24


@dataclass(frozen=True)
class Group:
    prompts: int
    prefix: str
    inherited: int  # the characters of the prefix that a larger group shares too


@dataclass(frozen=True)
class Survey:
    prompts: int
    characters: int
    new_characters: int  # those that a prompt does not share with the one before
    groups: list[Group]  # the few that save most


def with_overlap(prompts: Iterable[Prompt]) -> Iterator[tuple[Prompt, int]]:
    """Each prompt, and how many characters it shares with the one before."""
    previous = ""
    for prompt in prompts:
        yield prompt, common_text_length(previous, prompt.text)
        previous = prompt.text


def survey(prompts: Iterable[Prompt]) -> Survey:
    count = characters = shared = 0
    previous = ""
    best: list[tuple[int, int, Group]] = []
    unfinished = [(0, 0)]  # nested groups: the prefix's length, and the first prompt's number

    def close_longer_than(length: int) -> None:
        first = count - 1
        while unfinished[-1][0] > length:
            own, first = unfinished.pop()
            inherited = max(length, unfinished[-1][0])
            if own - inherited >= _LEAST_CHARACTERS:
                group = Group(count - first, previous[:own], inherited)
                keep = heapq.heappush if len(best) < _GROUPS else heapq.heappushpop
                keep(best, ((group.prompts - 1) * (own - inherited), -(count << 32) - own, group))
        if unfinished[-1][0] < length:
            unfinished.append((length, first))

    for prompt, overlap in with_overlap(prompts):
        close_longer_than(overlap)
        count, characters, shared = count + 1, characters + len(prompt.text), shared + overlap
        previous = prompt.text
    close_longer_than(0)
    return Survey(count, characters, characters - shared, [group for *_, group in sorted(best, reverse=True)])
