"""Carrying DuckDB's own types through Arrow, which has no equal for some of them."""

from collections.abc import Collection
from typing import Any, cast

import duckdb
import pyarrow as pa
from duckdb.sqltypes import VARCHAR, DuckDBPyType

from batchgen.errors import JobError
from batchgen.io.arrow_types import ORIGINAL_TYPE, map_leaves

# Left alone, these would lose their offset, overflow, or become DuckDB's internal bytes.
_AS_TEXT = ("TIME WITH TIME ZONE", "BIT", "BIGNUM", "UHUGEINT")
_EXPORTED_AS = {"HUGEINT": "DECIMAL(38, 0)", "UUID": "BLOB"}
_EXTENSIONS = {"UUID": pa.uuid(), "JSON": pa.json_()}
_LOST = ("JSON", "ENUM", "INTERVAL", "UNION", "VARIANT", *_AS_TEXT, *_EXPORTED_AS)


def exported(column: str, type_: DuckDBPyType) -> str:
    """SQL for the column in a form that Arrow holds without loss."""
    target = _EXPORTED_AS.get(str(type_)) or _with_text(type_, _AS_TEXT)
    return column if str(target) == str(type_) else f"{column}::{target}"


def portable_field(name: str, arrow: pa.Field, original: DuckDBPyType) -> pa.Field:
    """The column's field, which notes any type that Arrow cannot tell, and is the same on every machine."""
    if str(original) in _EXTENSIONS:
        return pa.field(name, _EXTENSIONS[str(original)])
    noted = {ORIGINAL_TYPE: str(original)} if any(word in str(original) for word in _LOST) else {}
    return pa.field(name, in_utc(arrow.type), metadata=(arrow.metadata or {}) | noted or None)


def as_printed(array: pa.Array, field: pa.Field, kinds: Collection[str]) -> pa.Array:
    """The values, with each part whose DuckDB type is among `kinds` as the text that DuckDB prints."""
    table = pa.table([array], pa.schema([field.with_name("x").with_nullable(True)]))
    try:
        with duckdb.connect(config={"threads": 1}) as connection:
            rows = connection.from_arrow(table)
            printed = rows.project(f"x::{_with_text(rows.types[0], kinds)}").to_arrow_table().column(0)
    except (duckdb.Error, OSError) as error:
        raise JobError(f"The column {field.name!r} cannot be shown as text: {error}") from error
    return printed.combine_chunks().cast(in_utc(printed.type))


def _with_text(type_: Any, kinds: Collection[str]) -> DuckDBPyType:
    if type_.id.upper() in kinds:
        return VARCHAR
    if type_.id in ("list", "array"):
        child, *size = (value for _, value in type_.children)
        return (duckdb.array_type if size else duckdb.list_type)(_with_text(child, kinds), *size)
    if type_.id in ("struct", "map"):
        children = {name: _with_text(child, kinds) for name, child in type_.children}
        return duckdb.struct_type(children) if type_.id == "struct" else duckdb.map_type(*children.values())
    return cast(DuckDBPyType, type_)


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


def in_utc(type_: pa.DataType) -> pa.DataType:
    """DuckDB stores instants, and labels them with the time zone of the machine that reads them."""
    return map_leaves(
        type_, lambda x: pa.timestamp(x.unit, "UTC") if pa.types.is_timestamp(x) and x.tz else x
    )
