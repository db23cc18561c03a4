"""Streams of Arrow batches: bounding, gathering, and parking them in a file."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from batchgen.errors import BatchgenError
from batchgen.io.disk import writing

BATCH_ROWS = 8192
BATCH_BYTES = 8 << 20


def bounded(
    batches: Iterable[pa.RecordBatch], *, rows: int = BATCH_ROWS, size: int = BATCH_BYTES
) -> Iterator[pa.RecordBatch]:
    """The same rows, in non-empty batches within both bounds. A single larger row is a batch."""
    for batch in batches:
        if batch.num_rows > rows:
            pieces = (batch.slice(start, rows) for start in range(0, batch.num_rows, rows))
            yield from bounded(pieces, rows=rows, size=size)
        elif batch.num_rows > 1 and batch_bytes(batch) > size:
            half = batch.num_rows // 2
            yield from bounded((batch.slice(0, half), batch.slice(half)), rows=rows, size=size)
        elif batch.num_rows:
            yield batch


def batch_bytes(batch: pa.RecordBatch) -> int:
    return sum(_array_bytes(column) for column in batch.columns)


def _array_bytes(array: pa.Array) -> int:
    # Slices of dictionaries and views share their values, which cutting further would not shrink.
    if pa.types.is_dictionary(array.type):
        return int(array.indices.nbytes)
    if pa.types.is_string_view(array.type) or pa.types.is_binary_view(array.type):
        return int(array.cast(pa.large_binary()).nbytes)
    return int(array.nbytes)


def first_rows(batches: Iterable[pa.RecordBatch], limit: int | None) -> Iterable[pa.RecordBatch]:
    return batches if limit is None else Cursor(batches).take(limit)


def gathered(batches: Iterable[pa.RecordBatch], *, rows: int, size: int) -> Iterator[pa.Table]:
    """Consecutive batches as tables that have just reached either bound."""
    held: list[pa.RecordBatch] = []
    held_rows = held_bytes = 0
    for batch in batches:
        held.append(batch)
        held_rows += batch.num_rows
        held_bytes += batch_bytes(batch)
        if held_rows >= rows or held_bytes >= size:
            yield pa.Table.from_batches(held)
            held, held_rows, held_bytes = [], 0, 0
    if held_rows:
        yield pa.Table.from_batches(held)


class Cursor:
    """Hands out a stream's rows in pieces of the caller's choosing."""

    def __init__(self, batches: Iterable[pa.RecordBatch]) -> None:
        self._batches = (batch for batch in batches if batch.num_rows)
        self._held = only_rows(0)

    def has_more(self) -> bool:
        if not self._held.num_rows:
            self._held = next(self._batches, self._held)
        return bool(self._held.num_rows)

    def take(self, count: int) -> Iterator[pa.RecordBatch]:
        """The next `count` rows, or all that are left."""
        while count and self.has_more():
            piece = self._held.slice(0, min(count, self._held.num_rows))
            self._held = self._held.slice(piece.num_rows)
            count -= piece.num_rows
            yield piece


def only_rows(count: int) -> pa.RecordBatch:
    """A batch with no columns."""
    return pa.record_batch([pa.nulls(count)], names=["_"]).select([])


def conform(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """`batch` with exactly the columns of `schema`; those that it lacks are NULL."""
    if not schema.names:
        return only_rows(batch.num_rows)
    present = set(batch.schema.names)
    columns = [
        _as_type(batch[field.name], field.type)
        if field.name in present
        else pa.nulls(batch.num_rows, field.type)
        for field in schema
    ]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def _as_type(array: pa.Array, type_: pa.DataType) -> pa.Array:
    if array.type == type_:
        return array
    return pa.nulls(len(array), type_) if array.null_count == len(array) else array.cast(type_)


class SpoolWriter:
    """Appends batches to a compressed Arrow stream in a scratch folder."""

    def __init__(self, scratch: Path, schema: pa.Schema) -> None:
        self._spool = Spool(scratch / f"{secrets.token_hex(8)}.arrows", schema)
        with writing(self._spool.path):
            scratch.mkdir(parents=True, exist_ok=True)
            self._file = pa.OSFile(str(self._spool.path), "wb")
            options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
            self._writer = pa.ipc.new_stream(self._file, schema, options=options)

    def write(self, batch: pa.RecordBatch) -> None:
        with writing(self._spool.path):
            self._writer.write_batch(batch)

    def finish(self) -> "Spool":
        with writing(self._spool.path), self._file:
            self._writer.close()
        return self._spool

    def discard(self) -> None:
        with suppress(OSError):
            self._file.close()
        self._spool.path.unlink(missing_ok=True)


@dataclass(frozen=True)
class Spool:
    """Batches parked on disk, to be read any number of times."""

    path: Path
    schema: pa.Schema
    """Some or all of the file's columns."""

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        names = self.schema.names if columns is None else columns
        try:
            with pa.OSFile(str(self.path)) as file:
                stored = pa.ipc.open_stream(file).schema
                file.seek(0)
                # An empty list of fields means all of them to Arrow, so the first stands in to count rows.
                fields = sorted({stored.get_field_index(name) for name in names or stored.names[:1]})
                options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
                yield from (batch.select(names) for batch in pa.ipc.open_stream(file, options=options))
        except (OSError, pa.ArrowInvalid) as error:
            raise BatchgenError(f"Cannot read the spill file {self.path}: {error}. Run again.") from error


def spool(scratch: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Spool:
    writer = SpoolWriter(scratch, schema)
    try:
        for batch in bounded(batches):
            writer.write(batch)
        return writer.finish()
    except BaseException:
        writer.discard()
        raise
