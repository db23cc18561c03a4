"""Segments: the immutable Parquet files that hold answers. docs/store-format.md describes them."""

import errno
import hashlib
import os
import re
import secrets
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from batchgen.io.batches import BATCH_BYTES, BATCH_ROWS, conform, gathered
from batchgen.io.disk import replacing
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


class Unusable(Exception):
    """A segment that is damaged, or else that this process cannot read, for `reason`."""

    def __init__(self, segment: "Segment", reason: str | None = None) -> None:
        self.segment = segment
        self.reason = reason


@dataclass(frozen=True, order=True)
class Segment:
    path: Path

    @property
    def written(self) -> int:
        """No answer in the segment is later than this."""
        return int(self.path.name[:20])

    @property
    def size(self) -> int:
        return self.path.lstat().st_size

    def open(self) -> pq.ParquetFile:
        """From a copy in memory that has passed the checksum, so that damage at no moment gets through."""
        data = self._read()
        if self.path.stem.endswith(_checksum(data)):
            with suppress(OSError, pa.ArrowInvalid):
                file = pq.ParquetFile(pa.BufferReader(data), pre_buffer=False)
                if SCHEMA.field("key") in file.schema_arrow:
                    return file
        raise Unusable(self)

    def count(self) -> int:
        with self.open() as file:
            return int(file.metadata.num_rows)

    def _read(self) -> bytes:
        """Nothing, for a folder, a pipe or a broken link."""
        try:
            return self.path.read_bytes() if stat.S_ISREG(self.path.stat().st_mode) else b""
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM) or not os.path.lexists(self.path):
                raise
            if error.errno in (errno.ENOENT, errno.ELOOP, errno.ENOTDIR):
                return b""
            raise Unusable(self, error.strerror or str(error)) from error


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
    """The checksum is taken in memory, so that it never vouches for what the disk made of the bytes."""
    stream = pa.BufferOutputStream()
    with pq.ParquetWriter(stream, schema, compression="zstd", write_statistics=False) as writer:
        for table in gathered(batches, rows=BATCH_ROWS, size=BATCH_BYTES):
            writer.write_table(table)
    data = memoryview(stream.getvalue())
    path = folder / f"{written:020d}-{secrets.token_hex(4)}-{_checksum(data)}.parquet"
    with replacing(path) as temporary:
        temporary.write_bytes(data)
    return Segment(path)


def rewrite(segments: Sequence[Segment], places: Places) -> None:
    """Replaces `segments` by one that holds the rows at the sorted `places`. A crash leaves only repeats."""
    if len(places):
        # Columns that a later release added are carried along.
        schema = pa.unify_schemas([segment.open().schema_arrow for segment in segments])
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


def latest_places(segments: Sequence[Segment], keys: Keys, since: int | NDArray[np.int64] = 0) -> Places:
    """For each of the sorted `keys`, the place of its latest answer, or NOWHERE if that is before `since`."""
    places = np.full(len(keys), NOWHERE, np.int64)
    times = np.full(len(keys), since, np.int64)
    start = 0
    for batch in scan(segments, ["key", "written"]):
        found, positions = find(keys, as_keys(batch["key"]))
        written = batch["written"].to_numpy()[found]
        later = written >= times[positions]
        times[positions[later]] = written[later]
        places[positions[later]] = start + np.flatnonzero(found)[later]
        start += batch.num_rows
    return places


def first_keys(segments: Sequence[Segment], since: int) -> set[bytes]:
    """Of the earliest answers from `since` on, which were saved together. Failures are left out."""
    earliest, keys = None, set[bytes]()
    for batch in scan(segments, ["key", "written", "status"]):
        batch = batch.filter((pc.field("written") >= since) & (pc.field("status") != "error"))
        if (written := pc.min(batch["written"]).as_py()) is None:
            continue
        if earliest is None or written < earliest:
            earliest, keys = written, set()
        keys.update(batch["key"].filter(pc.equal(batch["written"], earliest)).to_pylist())
    return keys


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


def _checksum(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
