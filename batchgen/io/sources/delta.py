"""One version of a Delta Lake table, through deltalake."""

from collections.abc import Iterator

import pyarrow as pa
from deltalake import DeltaTable, QueryBuilder

from batchgen.errors import JobError
from batchgen.io.remote import endpoint_and_region, is_remote
from batchgen.io.specs import InputSpec

# One file at a time, so that memory stays small and a version's rows always come in the same order.
_SETTINGS = {"datafusion.execution.target_partitions": "1", "datafusion.execution.batch_size": "2048"}


class DeltaSnapshot:
    def __init__(self, table: DeltaTable) -> None:
        self._table = table
        self.identity = f"{table.metadata().id} {table.version()}"
        self.schema = pa.schema(table.schema().to_arrow())

    def batches(self) -> Iterator[pa.RecordBatch]:
        # Unlike the library's pyarrow datasets, its queries follow deletion vectors and renamed columns.
        rows = QueryBuilder(_SETTINGS).register("input", self._table).execute("SELECT * FROM input")
        for batch in pa.RecordBatchReader.from_stream(rows):
            yield batch.select(self.schema.names)


def open_snapshot(location: str, spec: InputSpec) -> DeltaSnapshot:
    options = {}
    if is_remote(location):
        endpoint, region = endpoint_and_region(spec)
        options = {"aws_region": region}
        if endpoint:
            options |= {"aws_endpoint_url": endpoint, "allow_http": "true"}
    table = DeltaTable(location, storage_options=options)
    if spec.version is not None:
        if spec.version > table.version():
            raise JobError(
                f"`version`: {location} has no version {spec.version}. Its latest is {table.version()}."
            )
        table.load_as_version(spec.version)
    return DeltaSnapshot(table)
