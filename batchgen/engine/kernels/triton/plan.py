"""Divides a step's attention among the GPU's programs. It runs on the host, once for all the layers.

A *tile* is a run of the batch's tokens with a range of keys that all of them reach through one page table.
A prefix that neighbouring sequences share, a sequence's own keys, and a piece of a long context are all
just tiles. Each leaves one *part* for each of its tokens, and a token's parts are merged by log-sum-exp.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.batch import Batch
from batchgen.engine.pages import PAGE_SIZE

Ints = NDArray[np.int32]

TILE_TOKENS = 32
TILE_FIELDS = 6
# The cost rule counts keys read from memory. With 4 query heads to a key head, one pass over the keys
# serves 16 tokens, and writing a token's part and reading it back moves as many bytes as 8 keys do.
TOKENS_IN_A_PASS = 16
PART_COST = 16  # twice that, so that a narrow gain is not taken
SHARED_LEVELS = 2  # such as the system message, and then a passage with several questions
SHORTEST_SHARED_PAGES = 2
SHORTEST_PIECE = 256  # keys


@dataclass(frozen=True)
class AttentionPlan:
    slots: Ints  # [T], where in the cache each token goes
    copies: Ints  # [C, 1 + PAGE_SIZE]: a target page, then the page that each of its slots comes from, or -1
    tiles: Ints  # [tiles, TILE_FIELDS]: first token, tokens, offset of the page table, key range, part
    parts: Ints  # [T + 1], the number of each token's first part

    @property
    def num_parts(self) -> int:
        return int(self.parts[-1])


class _Span(NamedTuple):
    """The sequences from `first` up to `last` attend to the keys from `start` up to `stop`."""

    first: int
    last: int
    start: int
    stop: int


def plan_attention(batch: Batch, wanted_tiles: int) -> AttentionPlan:
    """`batch` is on the CPU. Long key ranges are cut until there are about `wanted_tiles` equal pieces."""
    positions, owners, tables = (x.numpy() for x in (batch.positions, batch.owners, batch.page_tables))
    bounds = np.flatnonzero(np.diff(owners, prepend=-1, append=-1))  # of each sequence's tokens
    rows, lengths = owners[bounds[:-1]], positions[bounds[1:] - 1] + 1
    common = _common_pages(tables[rows], positions[bounds[:-1]] // PAGE_SIZE)
    found = _spans(common, np.diff(bounds).tolist(), lengths.tolist(), _Span(0, len(rows), 0, 0), 0)
    first, last, start, stop = np.array(list(found)).T

    tokens = bounds[last] - bounds[first]
    num_tiles = -(-tokens // TILE_TOKENS)
    longest = max(SHORTEST_PIECE, -(-int(num_tiles @ (stop - start)) // wanted_tiles))
    num_pieces = -((start - stop) // longest)
    piece_length = -((start - stop) // (num_pieces * PAGE_SIZE)) * PAGE_SIZE

    # Spans come outermost first, so all the sequences of one have the same number of parts so far.
    taken, first_part = [0] * len(rows), []
    for low, high, pieces in zip(first.tolist(), last.tolist(), num_pieces.tolist(), strict=True):
        first_part.append(taken[low])
        taken[low:high] = [taken[low] + pieces] * (high - low)

    counts = num_tiles * num_pieces
    span = np.repeat(np.arange(len(counts)), counts)
    piece, tile = np.divmod(np.arange(len(span)) - (counts.cumsum() - counts)[span], num_tiles[span])
    key = start[span] + piece * piece_length[span]
    fields = (
        bounds[first][span] + tile * TILE_TOKENS,
        np.minimum(tokens[span] - tile * TILE_TOKENS, TILE_TOKENS),
        rows[first][span] * tables.shape[1],
        key,
        np.minimum(key + piece_length[span], stop[span]),
        np.array(first_part)[span] + piece,
    )
    return AttentionPlan(
        slots=_slots(tables, owners, positions),
        copies=_independent_copies(batch.copies.tolist()),
        tiles=np.stack(fields, axis=1).astype(np.int32),
        parts=np.concatenate([[0], np.repeat(taken, np.diff(bounds)).cumsum()]).astype(np.int32),
    )


def for_window_layers(plan: AttentionPlan, batch: Batch) -> AttentionPlan:
    """The same tiles serve, since sequences that share a page also share its twin in those layers."""
    owners, tables, tiles = batch.window_owners.numpy(), batch.page_tables.numpy(), plan.tiles.copy()
    tiles[:, 2] += tables.size // 2
    slots = _slots(tables, owners, batch.positions.numpy())
    return AttentionPlan(slots, _independent_copies(batch.window_copies.tolist()), tiles, plan.parts)


def _slots(tables: Ints, owners: Ints, positions: Ints) -> Ints:
    slots: Ints = tables[owners, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    return slots


def _common_pages(tables: Ints, pages_behind: Ints) -> list[int]:
    """How many leading pages each sequence shares with the next, of those that both have left behind."""
    same = np.logical_and.accumulate(tables[1:] == tables[:-1], axis=1).sum(axis=1)
    common: list[int] = np.minimum(same, np.minimum(pages_behind[1:], pages_behind[:-1])).tolist()
    return common


def _spans(
    common: list[int], sizes: list[int], lengths: list[int], done: _Span, level: int
) -> Iterator[_Span]:
    """Covers the keys that are left to the sequences of `done`."""
    pending = [(done.first, done.last, done.stop // PAGE_SIZE)]
    while pending:
        first, last, pages = pending.pop()
        for low, high in _runs(common, first, last, pages + SHORTEST_SHARED_PAGES):
            if high - low == 1 or level == SHARED_LEVELS:
                yield from (_Span(each, each + 1, done.stop, lengths[each]) for each in range(low, high))
                continue
            shared = _Span(low, high, done.stop, min(common[low : high - 1]) * PAGE_SIZE)
            if sharing_pays(sizes[low:high], shared.stop - shared.start):
                yield shared
                yield from _spans(common, sizes, lengths, shared, level + 1)
            else:  # it may still pay for some of them, which share more
                pending.append((low, high, shared.stop // PAGE_SIZE))


def _runs(common: list[int], first: int, last: int, pages: int) -> Iterator[tuple[int, int]]:
    """Cuts a range of sequences wherever two neighbours share fewer than `pages`."""
    cuts = [first, *(each + 1 for each in range(first, last - 1) if common[each] < pages), last]
    return pairwise(cuts)


def sharing_pays(sizes: list[int], keys: int) -> bool:
    """Whether sequences with these numbers of tokens in the step should read `keys` keys together."""
    apart = sum(-(-size // TOKENS_IN_A_PASS) for size in sizes)
    together = -(-sum(sizes) // TOKENS_IN_A_PASS)
    return (apart - together) * keys > PART_COST * sum(sizes)


def _independent_copies(copies: list[list[int]]) -> Ints:
    """A copy may read an earlier one's target. Traced back to their origins, they can all run at once."""
    origins: dict[int, list[int]] = {}
    for source, target, count in copies:
        earlier = origins.get(source, [])[:count]
        origins[target] = earlier + [source] * (count - len(earlier))
    rows = [[target, *pages] + [-1] * (PAGE_SIZE - len(pages)) for target, pages in origins.items()]
    return np.array(rows, np.int32).reshape(-1, 1 + PAGE_SIZE)
