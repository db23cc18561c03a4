"""Checking that a key column is unique."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import indexOf
from typing import Any

import numpy as np
import pyarrow as pa

from batchgen.io.sources.source import Source


@dataclass(frozen=True)
class Duplicate:
    value: Any
    rows: tuple[int, int]
    """The first two rows that hold it, counted from 1."""


def first_duplicate(source: Source, column: str) -> Duplicate | None:
    """The first value to appear a second time; NULL counts as a value. Memory is 9 bytes a row."""
    hashes = np.fromiter(map(hash, map(repr, _values(source, column))), np.int64)
    hashes.sort()
    suspects = hashes[1:][hashes[1:] == hashes[:-1]]
    seen = np.zeros(len(suspects), dtype=np.bool_)
    for row, value in enumerate(_values(source, column) if suspects.size else (), 1):
        place = suspects.searchsorted(digest := hash(repr(value)))
        if place < len(suspects) and suspects[place] == digest:
            # Hashes can collide, so the values are compared too.
            if seen[place] and (first := indexOf(map(repr, _values(source, column)), repr(value)) + 1) < row:
                return Duplicate(value, (first, row))
            seen[place] = True
    return None


def _values(source: Source, column: str) -> Iterator[Any]:
    for batch in source.batches([column]):
        values = batch.column(0)
        # Python's own types have no nanoseconds.
        yield from (
            values.cast(pa.string()) if getattr(values.type, "unit", "") == "ns" else values
        ).to_pylist()
