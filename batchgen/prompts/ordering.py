"""Finds the order of a prompt's columns in which a table's rows share the longest prefixes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchgen.io.batches import first_rows
from batchgen.io.sources.source import Source
from batchgen.prompts.cells import read_column, to_text

# Repeats are lost in a random sample, so the table is read from its start, up to this many cells.
MOST_CELLS = 2_000_000
# Wide enough to try every order of four parts.
_BEAM = 6
_WEIGHED_TEXTS = 200

Order = tuple[int, ...]
Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class Part:
    """A piece of a prompt that can move: a line of `fields()`, or one column."""

    label: str
    columns: tuple[str, ...]


@dataclass(frozen=True)
class _Values:
    codes: Numbers  # equal for rows with equal values
    sizes: NDArray[np.float64]


class Sharing:
    """What each order of some parts would save on a table.

    A part is computed once for all the rows that agree on it and on every part before it. Sizes are in
    characters, or in tokens when `count_tokens` is given.
    """

    def __init__(
        self,
        source: Source,
        parts: Sequence[Part],
        count_tokens: Callable[[Sequence[str]], int] | None = None,
    ) -> None:
        columns = list(dict.fromkeys(column for part in parts for column in part.columns))
        hashes: dict[str, list[Numbers]] = {column: [np.empty(0, np.int64)] for column in columns}
        lengths: dict[str, list[Numbers]] = {column: [np.empty(0, np.int64)] for column in columns}
        examples: dict[str, list[str]] = {column: [] for column in columns}
        self.rows = 0
        for batch in first_rows(source.batches(columns), MOST_CELLS // max(len(columns), 1)):
            self.rows += batch.num_rows
            for column in columns:
                texts = [c if isinstance(c, str) else to_text(c) for c in read_column(batch[column])]
                hashes[column].append(np.fromiter(map(hash, texts), np.int64))
                lengths[column].append(np.fromiter(map(len, texts), np.int64))
                examples[column] += [text[:4000] for text in texts[: _WEIGHED_TEXTS - len(examples[column])]]

        self._values = []
        for part in parts:
            codes, sizes = np.zeros(self.rows, np.int64), np.full(self.rows, 1.0)
            for column in part.columns:
                characters = max(sum(map(len, examples[column])), 1)
                weight = count_tokens(examples[column]) / characters if count_tokens else 1
                codes = _refined(codes, _numbered(np.concatenate(hashes[column])))
                sizes += np.concatenate(lengths[column]) * weight
            self._values.append(_Values(codes, sizes))

    def saved(self, order: Order) -> float:
        groups, total = np.zeros(self.rows, np.int64), 0.0
        for index in order:
            groups, saved = self._after(groups, index)
            total += saved
        return total

    def best(self) -> Order:
        """Of equally good orders, the one nearest to the given one."""
        count = len(self._values)
        beam: list[tuple[float, Order, Numbers]] = [(0.0, (), np.zeros(self.rows, np.int64))]
        for _ in range(count):
            # What can still be saved depends on which parts are placed, and not on their order.
            placed: dict[frozenset[int], tuple[float, Order, Numbers]] = {}
            for total, order, groups in beam:
                for index in set(range(count)) - set(order):
                    refined, saved = self._after(groups, index)
                    option, key = (total + saved, (*order, index), refined), frozenset((*order, index))
                    placed[key] = min(option, placed.get(key, option), key=_rank)
                placed = dict(sorted(placed.items(), key=lambda item: _rank(item[1]))[:_BEAM])
            beam = list(placed.values())
        return beam[0][1]

    def _after(self, groups: Numbers, index: int) -> tuple[Numbers, float]:
        """The groups of rows that still agree after one more part, and how much of that part they share."""
        values = self._values[index]
        if not self.rows or groups.max() + 1 == self.rows:
            return groups, 0.0
        groups = _refined(groups, values.codes)
        return groups, float((values.sizes * (1 - 1 / np.bincount(groups)[groups])).sum())


def _rank(option: tuple[float, Order, Numbers]) -> tuple[int, Order]:
    return -round(option[0]), option[1]


def _refined(groups: Numbers, codes: Numbers) -> Numbers:
    return _numbered(groups * len(codes) + codes)


def _numbered(values: Numbers) -> Numbers:
    """The same pattern of repeats, in numbers from 0."""
    numbers: Numbers = pa.array(values).dictionary_encode().indices.to_numpy().astype(np.int64)
    return numbers
