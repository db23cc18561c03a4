"""Checking that a key column is unique."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from batchgen.io.disk import writing
from batchgen.io.sources.source import Source


@dataclass(frozen=True)
class Duplicate:
    value: Any
    rows: tuple[int, int]
    """The first two rows that hold it, counted from 1."""


def first_duplicate(source: Source, column: str, scratch: Path) -> Duplicate | None:
    """The first value to appear a second time; NULL counts as a value. Memory is 9 bytes a row."""
    with writing(scratch):
        scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=scratch, buffering=0) as file:
        for values in _values(source, column):
            with writing(scratch):
                _hashes(values).tofile(file)
        file.seek(0)
        hashes = np.fromfile(file, np.int64)
    hashes.sort()
    suspects = hashes[1:][hashes[1:] == hashes[:-1]]
    del hashes
    return _confirm(source, column, suspects) if suspects.size else None


def _confirm(source: Source, column: str, suspects: np.ndarray) -> Duplicate | None:
    """Finds rows whose hash was seen before, and compares the values, since hashes can collide."""
    seen = np.zeros(len(suspects), dtype=np.bool_)
    start = 0
    for values in _values(source, column):
        hashes = _hashes(values)
        places = np.searchsorted(suspects, hashes).clip(max=len(suspects) - 1)
        for row in np.flatnonzero(suspects[places] == hashes).tolist():
            if seen[places[row]] and (first := _first_row(source, column, values[row])) < start + row:
                return Duplicate(values[row], (first + 1, start + row + 1))
            seen[places[row]] = True
        start += len(values)
    return None


def _first_row(source: Source, column: str, value: object) -> int:
    texts = (repr(other) for values in _values(source, column) for other in values)
    wanted = repr(value)
    return next(row for row, text in enumerate(texts) if text == wanted)


def _values(source: Source, column: str) -> Iterator[list[Any]]:
    for batch in source.batches([column]):
        values = batch.column(0)
        # Python's own types have no nanoseconds.
        yield (values.cast(pa.string()) if getattr(values.type, "unit", "") == "ns" else values).to_pylist()


def _hashes(values: list[Any]) -> np.ndarray:
    return np.fromiter(map(hash, map(repr, values)), np.int64, len(values))
