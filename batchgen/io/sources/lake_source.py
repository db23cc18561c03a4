"""A Delta Lake or Iceberg table. One snapshot is streamed to a spill file, and the whole run reads that."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import pyarrow as pa

from batchgen.errors import BatchgenError, JobError
from batchgen.io.batches import Spool, bounded, first_rows, spool
from batchgen.io.formats import format_of
from batchgen.io.remote import SCHEME, is_remote, s3
from batchgen.io.sources.casts import check_named, parse_types, retyped, typed_batch
from batchgen.io.sources.lake_folders import ICEBERG_METADATA, TITLES, lake_format, lister
from batchgen.io.sources.listing import missing_file
from batchgen.io.specs import FILE_OPTIONS, InputSpec

_LIBRARIES = {"delta": "deltalake", "iceberg": "pyiceberg"}


class LakeSnapshot(Protocol):
    """What the modules `delta` and `iceberg` give from `open_snapshot`."""

    @property
    def identity(self) -> str: ...

    @property
    def schema(self) -> pa.Schema: ...

    def batches(self) -> Iterator[pa.RecordBatch]: ...


@dataclass(frozen=True)
class LakeTable:
    format: str
    location: str
    spec: InputSpec

    def identity(self) -> str:
        with self._snapshot() as snapshot:
            return snapshot.identity

    def copy(self, scratch: Path, limit: int | None) -> Spool:
        types = parse_types(self.spec.types)
        with self._snapshot() as snapshot:
            # The libraries' notes on a column, such as its id, mean nothing outside the table.
            schema = pa.schema(field.remove_metadata() for field in snapshot.schema)
            check_named(types, schema)

            def batches() -> Iterator[pa.RecordBatch]:
                first = 1
                for batch in first_rows(bounded(snapshot.batches()), limit):
                    rows = range(first, first := first + batch.num_rows)
                    yield typed_batch(batch.cast(schema), types, lambda n: f"{self.location}, row {n}", rows)

            return spool(scratch, retyped(schema, types), batches())

    @contextmanager
    def _snapshot(self) -> Iterator[LakeSnapshot]:
        name = f"the {TITLES[self.format]} table {self.location}"
        try:
            importlib.import_module(_LIBRARIES[self.format])
        except ImportError as error:
            raise JobError(f"To read {name}, run: pip install 'batchgen[lake]'") from error
        reader = importlib.import_module(f"batchgen.io.sources.{self.format}")
        try:
            yield reader.open_snapshot(self.location, self.spec)
        except BatchgenError:
            raise
        except Exception as error:  # the libraries share no base class, and deltalake raises Exception itself
            may_pass = isinstance(error, OSError) and not isinstance(
                error, FileNotFoundError | PermissionError
            )
            cause = str(error).strip().rstrip(".")
            raise (BatchgenError if may_pass else JobError)(f"Cannot read {name}: {cause}.") from error


def find_lake_table(written: str, spec: InputSpec, base: Path) -> LakeTable | None:
    """None where the path names ordinary files."""
    remote = is_remote(written)
    location = written.rstrip("/") if remote else str((base / Path(written).expanduser()).resolve())
    format_: str | None = spec.format
    if format_ is None and location.endswith(ICEBERG_METADATA) and _is_in_metadata_folder(location):
        format_ = "iceberg"
    elif format_ is None and not (remote and format_of(written)):
        format_ = lake_format(location.removeprefix(SCHEME), lister(s3(spec) if remote else None))
    if format_ not in _LIBRARIES:
        return None
    if not remote and not Path(location).exists():
        raise missing_file(Path(location))
    for option in spec.changed(FILE_OPTIONS):
        if option not in ("format", "types", "version"):
            raise JobError(f"`{option}` does not apply to the {TITLES[format_]} table {written}. Remove it.")
    return LakeTable(format_, location, spec)


def _is_in_metadata_folder(location: str) -> bool:
    return Path(location).parent.name == "metadata" and "*" not in location
