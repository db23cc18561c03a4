"""Carrying DuckDB's own types through Arrow, which has no equal for some of them."""

import duckdb
import pyarrow as pa
from duckdb.sqltypes import DuckDBPyType

from batchgen.io.arrow_types import map_leaves

ORIGINAL_TYPE = b"duckdb.type"

# Left alone, these would lose their offset, overflow, or become DuckDB's internal bytes.
_EXPORTED_AS = dict.fromkeys(("TIME WITH TIME ZONE", "BIT", "BIGNUM", "UHUGEINT"), "VARCHAR")
_EXPORTED_AS |= {"HUGEINT": "DECIMAL(38, 0)", "UUID": "BLOB"}
_EXTENSIONS = {"UUID": pa.uuid(), "JSON": pa.json_()}
_LOST = ("JSON", "ENUM", *_EXPORTED_AS)


def exported(column: str, type_: DuckDBPyType) -> str:
    """SQL for the column in a form that Arrow holds without loss."""
    return f"{column}::{_EXPORTED_AS[str(type_)]}" if str(type_) in _EXPORTED_AS else column


def portable_field(name: str, arrow: pa.DataType, original: DuckDBPyType) -> pa.Field:
    """The column's field, which notes any type that Arrow cannot tell, and is the same on every machine."""
    if str(original) in _EXTENSIONS:
        return pa.field(name, _EXTENSIONS[str(original)])
    noted = {ORIGINAL_TYPE: str(original)} if any(word in str(original) for word in _LOST) else None
    return pa.field(name, map_leaves(arrow, _in_utc), metadata=noted)


def original_type(connection: duckdb.DuckDBPyConnection, field: pa.Field) -> str | None:
    """The noted type as SQL. The note may come from any file, so it is parsed and never pasted."""
    noted = (field.metadata or {}).get(ORIGINAL_TYPE)
    try:
        return str(connection.sqltype(noted.decode())) if noted else None
    except (duckdb.Error, UnicodeDecodeError):
        return None


def duckdb_readable(type_: pa.DataType) -> pa.DataType:
    """The same values in a type that DuckDB accepts, where there is one."""

    def widen(leaf: pa.DataType) -> pa.DataType:
        if pa.types.is_decimal256(leaf) and leaf.precision <= 38:
            return pa.decimal128(leaf.precision, leaf.scale)
        return pa.float32() if pa.types.is_float16(leaf) else leaf

    return map_leaves(type_, widen)


def _in_utc(type_: pa.DataType) -> pa.DataType:
    # DuckDB stores instants, and labels them with the time zone of the machine that reads them.
    return pa.timestamp(type_.unit, "UTC") if pa.types.is_timestamp(type_) and type_.tz else type_
