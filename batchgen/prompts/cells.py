"""How a table's values look inside a template."""

import json
from collections.abc import Iterator, Mapping
from itertools import repeat
from typing import Any

import pyarrow as pa

from batchgen.io.opaque import field_for, readable
from batchgen.prompts.tokenizer import as_plain_text


class _Null(str):
    """NULL is empty text, so that no filter or concatenation can turn it into "None"."""

    def __eq__(self, other: object) -> bool:
        return other is None or other == "" if other is not self else True

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class _List(list[Any]):
    def __str__(self) -> str:
        return to_json(self)


class _Struct(dict[Any, Any]):
    def __str__(self) -> str:
        return to_json(self)


NULL = _Null()


def rows_of(batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    names = batch.schema.names
    columns = map(read_column, batch.columns, batch.schema)
    cells = zip(*columns, strict=True) if names else repeat((), batch.num_rows)
    return (dict(zip(names, values, strict=True)) for values in cells)


def read_column(array: pa.Array, field: pa.Field | None = None) -> list[Any]:
    """Only its `field` tells a column of geometries from bytes."""
    array = readable(array, field or field_for(array.type))
    try:
        values: list[Any] = (
            array.to_pylist(maps_as_pydicts="lossy") if array.type.num_fields else array.to_pylist()
        )
    except (ValueError, OverflowError):  # nanoseconds, years and bytes that Python's types cannot hold
        values = [_read_odd_value(scalar) for scalar in array]
    return values


def _read_odd_value(scalar: pa.Scalar) -> object:
    try:
        return scalar.as_py()
    except UnicodeDecodeError:
        return scalar.cast(pa.large_binary()).as_py()
    except (ValueError, OverflowError):
        if isinstance(scalar, pa.StructScalar):
            return {name: _read_odd_value(item) for name, item in scalar.items()}
        if isinstance(scalar, pa.ListScalar):
            return [_read_odd_value(item) for item in scalar]
        return scalar.cast(pa.string()).as_py()


def for_template(value: object) -> Any:
    if isinstance(value, str):
        return value
    if value is None:
        return NULL
    if isinstance(value, list | tuple):
        return _List(map(for_template, value))
    if isinstance(value, Mapping):
        return _Struct({key: for_template(item) for key, item in value.items()})
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def to_text(value: object) -> str:
    """What `{{ value }}` prints."""
    return as_plain_text(str(for_template(value)))


def to_json(value: object, indent: int | None = None) -> str:
    return json.dumps(_for_json(value), ensure_ascii=False, indent=indent, default=str)


def _for_json(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_for_json(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _for_json(item) for key, item in value.items()}
    return None if value is NULL else value
