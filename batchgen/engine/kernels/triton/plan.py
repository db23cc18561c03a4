"""Divides a step's attention among the GPU's programs. It runs on the host, once for all the layers.

A *tile* is a run of the batch's tokens with a range of keys that all of them reach through one page table.
A prefix that neighbouring sequences share, a sequence's own keys, and a piece of a long context are all
just tiles. Each leaves one *part* for each of its tokens, and a token's parts are merged by log-sum-exp.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.batch import Batch
from batchgen.engine.pages import PAGE_SIZE

Ints = NDArray[np.int32]
Numbers = NDArray[np.intp]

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


def plan_attention(batch: Batch, wanted_tiles: int) -> AttentionPlan:
    """`batch` is on the CPU. Long key ranges are cut until there are about `wanted_tiles` equal pieces."""
    positions, owners, tables = (x.numpy() for x in (batch.positions, batch.owners, batch.page_tables))
    bounds = _edges(owners + 1)  # of each sequence's tokens
    rows, lengths = owners[bounds[:-1]], positions[bounds[1:] - 1] + 1
    common = _common_pages(tables[rows], positions[bounds[:-1]] // PAGE_SIZE)
    levels = _spans(common, bounds, lengths)
    first, last, start, stop = np.concatenate(levels, axis=1)

    tokens = bounds[last] - bounds[first]
    num_tiles = -(-tokens // TILE_TOKENS)
    longest = max(SHORTEST_PIECE, -(-int(num_tiles @ (stop - start)) // wanted_tiles))
    num_pieces = -((start - stop) // longest)
    piece_length = -((start - stop) // (num_pieces * PAGE_SIZE)) * PAGE_SIZE

    # Spans come outermost first, so all the sequences of one have the same number of parts so far.
    taken, first_part, done = np.zeros(len(rows), np.intp), np.empty_like(first), 0
    for low, high, _, _ in levels:
        level = slice(done, done := done + len(low))
        first_part[level] = taken[low]
        taken += _spread(num_pieces[level], low, high, len(rows))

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
        first_part[span] + piece,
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


def _common_pages(tables: Ints, pages_behind: Ints) -> Numbers:
    """How many leading pages each sequence shares with the next, of those that both have left behind."""
    differ = tables[1:] != tables[:-1]
    differ[:, -1] = True  # no sequence has left its last page behind
    common: Numbers = np.minimum(differ.argmax(axis=1), np.minimum(pages_behind[1:], pages_behind[:-1]))
    return common


def _spans(common: Numbers, bounds: Numbers, lengths: Ints) -> list[Numbers]:
    """Covers every sequence's keys, a level at a time. The last level is what each attends to by itself.

    A level is [4, spans]: the sequences from one number up to another attend to the keys from a third up to a
    fourth.
    """
    count, levels = len(lengths), []
    passes = np.concatenate([[0], _passes(np.diff(bounds)).cumsum()])
    done = np.zeros(count, np.intp)  # the pages that each has covered
    joined = np.ones(count - 1, np.bool_)  # with the next, so far
    for _ in range(SHARED_LEVELS):
        found, open_, floor = [np.empty((4, 0), np.intp)], joined, done
        while (open_ := open_ & (common >= floor[1:] + SHORTEST_SHARED_PAGES)).any():
            edges = _edges(open_)
            low, high = edges[::2], edges[1::2] + 1
            pages = np.minimum.reduceat(np.append(common, 0), edges)[::2]
            tokens, keys = bounds[high] - bounds[low], (pages - done[low]) * PAGE_SIZE
            pays = (passes[high] - passes[low] - _passes(tokens)) * keys > PART_COST * tokens
            found.append(np.stack([low, high, done[low] * PAGE_SIZE, pages * PAGE_SIZE])[:, pays])
            # Where it does not pay, it may still for some of them, which share more.
            floor = _spread(pages * ~pays, low, high, count)
            open_ = open_ & (floor[1:] > 0)
        levels.append(level := np.concatenate(found, axis=1))
        low, high, start, stop = level
        done = done + _spread((stop - start) // PAGE_SIZE, low, high, count)
        joined = _spread(np.ones_like(low), low, high - 1, count)[:-1] > 0
    each = np.arange(count)
    return [*levels, np.stack([each, each + 1, done * PAGE_SIZE, lengths])]


def _edges(values: NDArray[Any]) -> Numbers:
    """Where a value differs from the one before it, with zeros before the first and after the last."""
    padded = np.zeros(len(values) + 2, values.dtype)
    padded[1:-1] = values
    edges: Numbers = (padded[1:] != padded[:-1]).nonzero()[0]
    return edges


def _passes(tokens: Numbers) -> Numbers:
    return -(-tokens // TOKENS_IN_A_PASS)


def _spread(values: Numbers, low: Numbers, high: Numbers, count: int) -> Numbers:
    """Each value from its `low` up to its `high`, and zeros elsewhere. The ranges do not overlap."""
    changes = np.zeros(count + 1, np.intp)
    changes[low] = values
    changes[high] -= values
    return changes[:-1].cumsum()


def _independent_copies(copies: list[list[int]]) -> Ints:
    """A copy may read an earlier one's target. Traced back to their origins, they can all run at once."""
    origins: dict[int, list[int]] = {}
    for source, target, count in copies:
        earlier = origins.get(source, [])[:count]
        origins[target] = earlier + [source] * (count - len(earlier))
    rows = [[target, *pages] + [-1] * (PAGE_SIZE - len(pages)) for target, pages in origins.items()]
    return np.array(rows, np.int32).reshape(-1, 1 + PAGE_SIZE)
