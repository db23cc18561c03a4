"""Telling Arrow types apart, and walking nested ones."""

from collections.abc import Callable

import pyarrow as pa

ORIGINAL_TYPE = b"duckdb.type"
EXTENSION_NAME = b"ARROW:extension:name"
WKB = b"geoarrow.wkb"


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
