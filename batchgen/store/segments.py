"""Segments: the immutable Parquet files that hold answers. docs/store-format.md describes them."""

import hashlib
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from batchgen.io.batches import BATCH_BYTES, BATCH_ROWS, conform, gathered
from batchgen.io.disk import commit, remove, temporary_beside
from batchgen.store.keys import Keys, as_keys, distinct_keys, find

TRANSIENT = "passing"  # the column's name in format 1
SCHEMA = pa.schema(
    [
        ("key", pa.binary(16)),
        ("written", pa.int64()),
        ("status", pa.string()),
        ("text", pa.large_string()),
        ("error", pa.string()),
        ("filled", pa.list_(pa.string())),
        ("thinking", pa.large_string()),
        (TRANSIENT, pa.bool_()),
        ("confidence", pa.list_(pa.float32())),
        ("prompt_tokens", pa.int32()),
        ("output_tokens", pa.int32()),
        ("rejected", pa.large_string()),  # older segments lack it
    ]
)

Places = NDArray[np.int64]
"""Row numbers that run through a list of segments, from 0."""
NOWHERE = -1

_NAME = re.compile(r"\d{20}-[0-9a-f]{8}-[0-9a-f]{16}\.parquet")


@dataclass(frozen=True, order=True)
class Segment:
    path: Path

    @property
    def written(self) -> int:
        """No answer in the segment is later than this."""
        return int(self.path.name[:20])

    def is_intact(self) -> bool:
        return self.path.stem.endswith(_checksum(self.path))

    def open(self) -> pq.ParquetFile:
        return pq.ParquetFile(self.path, pre_buffer=False)

    def count(self) -> int:
        with self.open() as file:
            return int(file.metadata.num_rows)


def segment_names(folder: Path) -> set[str]:
    try:
        return {name for name in os.listdir(folder) if _NAME.fullmatch(name)}  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return set()


def list_segments(folder: Path) -> list[Segment]:
    """Oldest first. A listing that races a merge could miss both its parts and its result, so repeat."""
    before, names = segment_names(folder), segment_names(folder)
    while not before <= names:
        before, names = names, segment_names(folder)
    return [Segment(folder / name) for name in sorted(names)]


def write_segment(
    folder: Path, written: int, schema: pa.Schema, batches: Iterable[pa.RecordBatch]
) -> Segment:
    temporary = temporary_beside(folder / "segment")
    try:
        with pq.ParquetWriter(temporary, schema, compression="zstd", write_statistics=False) as writer:
            for table in gathered(batches, rows=BATCH_ROWS, size=BATCH_BYTES):
                writer.write_table(table)
        path = folder / f"{written:020d}-{secrets.token_hex(4)}-{_checksum(temporary)}.parquet"
        commit(temporary, path)
    finally:
        remove(temporary)
    return Segment(path)


def rewrite(segments: Sequence[Segment], places: Places) -> None:
    """Replaces `segments` by one that holds the rows at the sorted `places`. A crash leaves only repeats."""
    if len(places):
        # Columns that a later release added are carried along.
        schema = pa.unify_schemas([pq.read_schema(segment.path) for segment in segments])
        kept = (conform(batch, schema) for batch in rows_at(segments, places))
        write_segment(segments[0].path.parent, max(segment.written for segment in segments), schema, kept)
    for segment in segments:
        segment.path.unlink(missing_ok=True)


def scan(segments: Sequence[Segment], columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """Every row. A batch never spans two segments, so it holds no key twice."""
    for segment in segments:
        with segment.open() as file:
            yield from file.iter_batches(1 << 16, columns=columns, use_threads=False)


def stored_keys(segments: Sequence[Segment]) -> Keys:
    columns = (as_keys(batch["key"]) for batch in scan(segments, ["key"]))
    return distinct_keys(columns, sum(segment.count() for segment in segments))


def latest_places(segments: Sequence[Segment], keys: Keys) -> Places:
    """For each of the sorted `keys`, the place of its latest answer, or NOWHERE."""
    places = np.full(len(keys), NOWHERE, np.int64)
    times = np.zeros(len(keys), np.int64)
    start = 0
    for batch in scan(segments, ["key", "written"]):
        found, positions = find(keys, as_keys(batch["key"]))
        written = batch["written"].to_numpy()[found]
        later = written >= times[positions]
        times[positions[later]] = written[later]
        places[positions[later]] = start + np.flatnonzero(found)[later]
        start += batch.num_rows
    return places


def rows_at(
    segments: Sequence[Segment], places: Places, columns: Sequence[str] | None = None
) -> Iterator[pa.RecordBatch]:
    """One row for each of the sorted `places`, which may repeat. Reads only the row groups that hold one."""
    end = 0
    for segment in segments:
        with segment.open() as file:
            for group in range(file.num_row_groups):
                start, end = end, end + file.metadata.row_group(group).num_rows
                first, last = np.searchsorted(places, [start, end])
                if first < last:
                    table = file.read_row_group(group, columns, use_threads=False)
                    yield from _take(table, places[first:last] - start)


def _take(table: pa.Table, rows: Places) -> Iterator[pa.RecordBatch]:
    # One long answer may belong to a million rows, so the longest decides how many are copied at once.
    texts = (table[name] for name in ("text", "thinking") if name in table.column_names)
    longest = sum(pc.max(pc.binary_length(text)).as_py() or 0 for text in texts)
    step = min(BATCH_ROWS, 1 + BATCH_BYTES // (1 + longest))
    for start in range(0, len(rows), step):
        yield from table.take(rows[start : start + step]).to_batches()


class SegmentIndex:
    """Finds keys in a segment without reading it, for 20 bytes of memory an answer."""

    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        keys = np.concatenate([as_keys(batch["key"]) for batch in scan([segment], ["key"])])
        self._rows = np.argsort(keys).astype(np.uint32)
        self._keys = keys[self._rows]

    def rows(self, wanted: Keys) -> Iterator[pa.RecordBatch]:
        _, positions = find(self._keys, wanted)
        if len(positions):
            yield from rows_at([self._segment], np.sort(self._rows[positions]).astype(np.int64), SCHEMA.names)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
