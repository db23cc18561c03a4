"""Reads the columns that DuckDB passes to a function."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from duckdb.sqltypes import VARCHAR

from batchgen.io.duck_types import portable_field
from batchgen.prompts.cells import read_column


def read_rows(columns: Sequence[pa.ChunkedArray]) -> list[tuple[Any, ...]]:
    """The same values as a job would read from the database, whatever the session's time zone."""
    portable = (column.cast(portable_field("", column.type, VARCHAR).type) for column in columns)
    return list(zip(*map(read_column, portable), strict=True))
