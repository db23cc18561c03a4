"""One snapshot of an Iceberg table, through pyiceberg and without a catalog."""

import re
from collections.abc import Iterator

import pyarrow as pa
from pyiceberg.expressions import AlwaysTrue
from pyiceberg.io.pyarrow import ArrowScan, PyArrowFileIO, schema_to_pyarrow
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import DataScan

from batchgen.errors import JobError
from batchgen.io.remote import SCHEME, endpoint_and_region, is_remote, s3
from batchgen.io.sources.lake_folders import ICEBERG_METADATA, lister
from batchgen.io.specs import InputSpec


class IcebergSnapshot:
    def __init__(self, scan: DataScan) -> None:
        self._scan = scan
        snapshot, schema = scan.snapshot(), scan.projection()
        self.identity = (
            f"{scan.table_metadata.table_uuid} {snapshot and snapshot.snapshot_id} {schema.schema_id}"
        )
        self.schema = schema_to_pyarrow(schema, include_field_ids=False)

    def batches(self) -> Iterator[pa.RecordBatch]:
        scan = self._scan
        reader = ArrowScan(scan.table_metadata, scan.io, scan.projection(), AlwaysTrue())
        # Given all the files at once, the library reads ahead without a bound.
        for task in scan.plan_files():
            yield from reader.to_record_batches([task])


def open_snapshot(location: str, spec: InputSpec) -> IcebergSnapshot:
    settings = {}
    if is_remote(location):
        endpoint, region = endpoint_and_region(spec)
        settings = {"s3.region": region} | ({"s3.endpoint": endpoint} if endpoint else {})
    files = PyArrowFileIO(settings)
    if not location.endswith(ICEBERG_METADATA):
        location = _latest_metadata(f"{location}/metadata", spec)
    metadata = FromInputFile.table_metadata(files.new_input(location))
    if spec.version is not None and metadata.snapshot_by_id(spec.version) is None:
        latest = ", ".join(str(snapshot.snapshot_id) for snapshot in metadata.snapshots[-5:]) or "none"
        raise JobError(f"`version`: {location} has no snapshot {spec.version}. Its latest are: {latest}.")
    return IcebergSnapshot(DataScan(metadata, files, snapshot_id=spec.version))


def _latest_metadata(folder: str, spec: InputSpec) -> str:
    """Every commit writes a file with the next number, as `v7.metadata.json` or `00007-ID.metadata.json`."""
    by_number: dict[int, list[str]] = {}
    for name in lister(s3(spec) if is_remote(folder) else None)(folder.removeprefix(SCHEME)) or ():
        if name.endswith(ICEBERG_METADATA) and (number := re.match(r"v?(\d+)[-.]", name)):
            by_number.setdefault(int(number[1]), []).append(name)
    if not by_number:
        raise JobError(
            f"{folder} holds no numbered Iceberg metadata file. Name the table's own as the input."
        )
    # Two last files come from a commit that failed, and two first ones from a table that was made again.
    for rivals in (by_number[max(by_number)], by_number[min(by_number)]):
        if len(rivals) > 1:
            raise JobError(
                f"{folder} holds both {' and '.join(sorted(rivals)[:2])}, so only the table's catalog"
                " knows which metadata file is current. Name that file as the input."
            )
    return f"{folder}/{by_number[max(by_number)][0]}"
