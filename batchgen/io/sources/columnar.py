"""Reading Parquet and Arrow files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.io.batches import BATCH_BYTES, BATCH_ROWS, only_rows
from batchgen.io.columns import distinct_names
from batchgen.io.files import InputFile


class ParquetTable:
    def __init__(self, file: InputFile) -> None:
        self._file = file
        with self._open() as parquet:
            self._stored = parquet.schema_arrow.names
            self.schema = _with_distinct_names(parquet.schema_arrow)

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        # Parquet picks columns by dotted path, which cannot tell repeats apart, nor "a.b" from a's field b.
        by_name = self._stored == self.schema.names and not any("." in name for name in columns)
        with self._open() as parquet:
            for index in range(parquet.num_row_groups):
                group = parquet.metadata.row_group(index)
                if not columns or not group.num_rows:
                    yield only_rows(group.num_rows)
                    continue
                rows = min(BATCH_ROWS, 1 + BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1))
                for batch in parquet.iter_batches(rows, [index], columns if by_name else None, False):
                    yield batch if by_name else batch.rename_columns(self.schema.names).select(columns)

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        # With a buffer, a huge row group is read in pieces and not whole.
        with self._file.open() as file:
            yield pq.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)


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
