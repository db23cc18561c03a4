"""The types whose values in Arrow are not what a person would read. They go by DuckDB's names."""

from collections.abc import Collection

import pyarrow as pa

from batchgen.io.arrow_types import EXTENSION_NAME, WKB

OPAQUE = frozenset({"VARIANT", "GEOMETRY", "INTERVAL", "UNION"})
_VARIANT_NAME = b"arrow.parquet.variant"
_VARIANT = pa.struct([pa.field("metadata", pa.binary(), nullable=False), ("value", pa.binary())])


def field_for(type_: pa.DataType) -> pa.Field:
    """For an array that has come without its field, as the arguments of a function in SQL do."""
    return pa.field("", type_, metadata={EXTENSION_NAME: _VARIANT_NAME} if type_ == _VARIANT else None)


def opaque_kinds(field: pa.Field) -> set[str]:
    """Those of OPAQUE that the column holds, at any depth."""
    type_, extension = field.type, (field.metadata or {}).get(EXTENSION_NAME)
    if extension in (WKB, _VARIANT_NAME):
        return {"GEOMETRY" if extension == WKB else "VARIANT"}
    if pa.types.is_interval(type_) or pa.types.is_union(type_):
        return {"UNION" if pa.types.is_union(type_) else "INTERVAL"}
    return {kind for index in range(type_.num_fields) for kind in opaque_kinds(type_.field(index))}


def readable(array: pa.Array, field: pa.Field, kinds: Collection[str] = OPAQUE) -> pa.Array:
    """The values, with those of `kinds` as the text that DuckDB prints."""
    if not opaque_kinds(field).intersection(kinds):
        return array
    from batchgen.io.duck_types import as_printed

    return as_printed(array, field, kinds)
