"""Where rows come from. Each kind of source is imported only by the jobs that use it."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.io.batches import bounded, only_rows
from batchgen.io.listing import list_files
from batchgen.io.specs import InputSpec


class Source(Protocol):
    """A table that gives the same rows in the same order each time it is read."""

    @property
    def schema(self) -> pa.Schema: ...

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Bounded in rows and bytes. With no columns, the batches still count the rows."""


class ArrowSource:
    def __init__(self, table: pa.Table) -> None:
        names = table.schema.names
        if repeated := [name for name in names if names.count(name) > 1]:
            raise JobError(f"The input has two columns named {repeated[0]!r}. Rename or drop one.")
        self._table = table.replace_schema_metadata()
        self.schema = self._table.schema

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        table = self._table
        return bounded(table.select(columns).to_batches() if columns else [only_rows(table.num_rows)])


def open_source(
    spec: InputSpec,
    *,
    base: Path,
    params: Mapping[str, Any],
    scratch: Path,
    limit: int | None,
    exclude: Sequence[Path] = (),
) -> Source:
    """The first `limit` rows of the input. A folder or glob passes over `exclude`."""
    if spec.path is None:
        from batchgen.io.database_source import snapshot

        return snapshot(spec, base, params, scratch, limit)
    from batchgen.io.file_source import FileSource

    return FileSource(list_files(spec, base, exclude), spec, scratch, limit)


def source_stamp(
    spec: InputSpec,
    *,
    base: Path,
    params: Mapping[str, Any],
    exclude: Sequence[Path] = (),
    by_content: bool = False,
) -> str | None:
    """Changes whenever the rows may have changed. None for a query or a view.

    It reads no row, unless a table is stamped `by_content` because its file changes for other reasons.
    """
    if spec.path is None:
        from batchgen.io.database_source import table_identity

        identity: object = table_identity(spec, base, by_content=by_content)
    else:
        identity = [(file.name, file.stamp) for file in list_files(spec, base, exclude).files]
    return None if identity is None else hashlib.sha256(ascii((spec, identity)).encode()).hexdigest()[:32]
