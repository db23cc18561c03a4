"""An external merge sort whose memory is bounded in bytes, however long the rows are."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchgen.io.batches import Spool, batch_bytes, bounded, gathered, spool

# One run sorts in well under a second, so that a signal is never kept waiting.
RUN_ROWS = 1 << 19
RUN_BYTES = 48 << 20
# A merge holds one open file and two small batches for each run.
MAX_RUNS = 96
_ROWS = 4096
_BYTES = 256 << 10


@dataclass(frozen=True)
class SortedRuns:
    keys: Sequence[str]
    runs: Sequence[Spool]

    def batches(self) -> Iterator[pa.RecordBatch]:
        heads = [_Head(run, self.keys) for run in self.runs]
        while heads := [head for head in heads if head.refill()]:
            # No unread row comes before the smallest of the last rows read.
            bound = min(head.key(head.rows.num_rows - 1) for head in heads)
            pieces = [piece for head in heads if (piece := head.take_through(bound)).num_rows]
            merged = pa.Table.from_batches(pieces)
            yield from bounded((_sorted(merged, self.keys) if len(pieces) > 1 else merged).to_batches())

    def discard(self) -> None:
        for run in self.runs:
            run.path.unlink(missing_ok=True)


def sort_rows(
    scratch: Path, schema: pa.Schema, keys: Sequence[str], batches: Iterable[pa.RecordBatch]
) -> SortedRuns:
    """Reads all of `batches` at once. The columns in `keys` hold no NULL."""

    def park(rows: Iterable[pa.RecordBatch]) -> Spool:
        return spool(scratch, schema, bounded(rows, rows=_ROWS, size=_BYTES))

    tables = gathered(batches, rows=RUN_ROWS, size=RUN_BYTES)
    runs = [park(_sorted(table, keys).to_batches()) for table in tables]
    while len(runs) > MAX_RUNS:
        group = SortedRuns(keys, runs[:MAX_RUNS])
        runs = [*runs[MAX_RUNS:], park(group.batches())]
        group.discard()
    pa.default_memory_pool().release_unused()
    return SortedRuns(keys, runs)


def _sorted(table: pa.Table, keys: Sequence[str]) -> pa.Table:
    return table.combine_chunks().sort_by([(name, "ascending") for name in keys])


class _Head:
    """The rows of a run that have been read but not yet merged."""

    def __init__(self, run: Spool, keys: Sequence[str]) -> None:
        self._unread = run.batches()
        self._keys = keys
        self.rows = pa.RecordBatch.from_pylist([], run.schema)

    def refill(self) -> bool:
        """Topping up early lets each round of the merge move about a batch from every run."""
        is_low = self.rows.num_rows < _ROWS // 2 and batch_bytes(self.rows) < _BYTES // 2
        if is_low and (more := next(self._unread, None)) is not None:
            self.rows = pa.concat_batches([self.rows, more])
        return bool(self.rows.num_rows)

    def key(self, row: int) -> tuple[Any, ...]:
        # Python orders strings by code point, which is Arrow's order of their UTF-8 bytes.
        return tuple(self.rows[name][row].as_py() for name in self._keys)

    def take_through(self, bound: tuple[Any, ...]) -> pa.RecordBatch:
        count = 0 if self.key(0) > bound else bisect_right(range(self.rows.num_rows), bound, key=self.key)
        taken, self.rows = self.rows.slice(0, count), self.rows.slice(count)
        return taken
