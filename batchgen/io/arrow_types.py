"""Telling Arrow types apart, and walking nested ones."""

from collections.abc import Callable, Collection

import pyarrow as pa

ORIGINAL_TYPE = b"duckdb.type"
EXTENSION_NAME = b"ARROW:extension:name"
WKB = b"geoarrow.wkb"
# DuckDB's names for the types whose values in Arrow are not what a person would read.
OPAQUE = frozenset({"VARIANT", "GEOMETRY", "INTERVAL", "UNION"})


def map_leaves(type_: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """`type_` with `change` applied to all that is not a list, struct or map."""

    def inner(field: pa.Field) -> pa.Field:
        return field.with_type(map_leaves(field.type, change))

    if pa.types.is_struct(type_):
        return pa.struct(map(inner, type_))
    if pa.types.is_map(type_):
        return pa.map_(inner(type_.key_field), inner(type_.item_field), type_.keys_sorted)
    if pa.types.is_list(type_):
        return pa.list_(inner(type_.value_field))
    if pa.types.is_large_list(type_):
        return pa.large_list(inner(type_.value_field))
    if pa.types.is_fixed_size_list(type_):
        return pa.list_(inner(type_.value_field), type_.list_size)
    return change(type_)


def is_text(type_: pa.DataType) -> bool:
    return type_ in (pa.string(), pa.large_string(), pa.string_view())


def opaque_kinds(field: pa.Field) -> set[str]:
    """Those of OPAQUE that the column holds, at any depth."""
    type_, extension = field.type, (field.metadata or {}).get(EXTENSION_NAME)
    if extension in (WKB, b"arrow.parquet.variant"):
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
