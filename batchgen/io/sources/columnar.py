"""Reading Parquet and Arrow files."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.io.batches import BATCH_BYTES, BATCH_ROWS, only_rows
from batchgen.io.columns import distinct_names
from batchgen.io.files import InputFile
from batchgen.io.geometry import from_geoparquet
from batchgen.io.sources.source import Source


def read_parquet(file: InputFile, scratch: Path, limit: int | None) -> Source:
    table = ParquetTable(file)
    if not table.needs_duckdb:
        return table
    from batchgen.io.sources.database_source import copy_parquet

    return copy_parquet((file.unpacked(scratch) if file.remote else file).path, scratch, limit)


class ParquetTable:
    def __init__(self, file: InputFile) -> None:
        self._file = file
        self._int96_unit = self._find_int96_unit()
        with self._open(self._int96_unit) as parquet:
            stored = parquet.schema_arrow
            self._stored = stored.names
            self.schema = _with_distinct_names(from_geoparquet(stored))
            # Arrow gives the bytes of these types, and tells them only in the printed schema.
            kinds = set(re.findall(r" \((Variant|Interval|Geometry)[()]", str(parquet.schema)))
            self.needs_duckdb = bool(kinds - {"Geometry"} if b"geo" in (stored.metadata or {}) else kinds)

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        # Parquet picks columns by dotted path, which cannot tell repeats apart, nor "a.b" from a's field b.
        by_name = self._stored == self.schema.names and not any("." in name for name in columns)
        with self._open(self._int96_unit) as parquet:
            for index in range(parquet.num_row_groups):
                group = parquet.metadata.row_group(index)
                if not columns or not group.num_rows:
                    yield only_rows(group.num_rows)
                    continue
                rows = min(BATCH_ROWS, 1 + BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1))
                for batch in parquet.iter_batches(rows, [index], columns if by_name else None, False):
                    yield batch if by_name else batch.rename_columns(self.schema.names).select(columns)

    def _find_int96_unit(self) -> str:
        """Nanoseconds wrap around after the year 2262, so they are used only where a file needs them."""
        with self._open("ns") as fine:
            names = [column.path for column in fine.schema if column.physical_type == "INT96"]
            if not names or b"org.apache.spark.version" in (fine.metadata.metadata or {}):
                return "us"
            unit = "us"
            with self._open("us") as wide:
                for exact, rounded in zip(
                    *(x.iter_batches(columns=names) for x in (fine, wide)), strict=True
                ):
                    try:
                        unit = unit if rounded.cast(exact.schema).equals(exact) else "ns"
                    except pa.ArrowInvalid:
                        return "us"
        return unit

    @contextmanager
    def _open(self, int96_unit: str) -> Iterator[pq.ParquetFile]:
        # With a buffer, a huge row group is read in pieces and not whole.
        with self._file.open() as file:
            yield pq.ParquetFile(
                file, pre_buffer=False, buffer_size=1 << 20, coerce_int96_timestamp_unit=int96_unit
            )


class ArrowTable:
    """An Arrow IPC file (Feather) or stream."""

    def __init__(self, file: InputFile) -> None:
        self._file = file
        with self._open() as (schema, _):
            self.schema = _with_distinct_names(schema)

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with self._open() as (_, batches):
            for batch in batches:
                yield batch.rename_columns(self.schema.names).select(columns)

    @contextmanager
    def _open(self) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
        with self._file.open() as file:
            is_stream = file.read(6) != b"ARROW1"
            file.seek(0)
            if is_stream:
                stream = pa.ipc.open_stream(file)
                yield stream.schema, iter(stream)
            else:
                reader = pa.ipc.open_file(file)
                yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))


def _with_distinct_names(schema: pa.Schema) -> pa.Schema:
    return pa.schema(map(pa.Field.with_name, schema, distinct_names(schema.names)))
