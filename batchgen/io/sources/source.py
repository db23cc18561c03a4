"""Where rows come from."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.io.batches import bounded, only_rows

# A source with this column gives in it why a row could not be read, and that row fails with the reason.
UNREADABLE = pa.field("_error", pa.string(), metadata={"batchgen": "unreadable"})


class Source(Protocol):
    """A table that gives the same rows in the same order each time it is read."""

    @property
    def schema(self) -> pa.Schema: ...

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Bounded in rows and bytes. With no columns, the batches still count the rows."""


def has_unreadable(table: pa.Schema) -> bool:
    """Not for an earlier job's output, whose `_error` is a column like any other."""
    return any(field.equals(UNREADABLE, check_metadata=True) for field in table)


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
