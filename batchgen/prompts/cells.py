"""How a table's values look inside a template."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa

from batchgen.io.opaque import field_for, readable
from batchgen.prompts.cell_types import Unshown, converter
from batchgen.prompts.tokenizer import as_plain_text

_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1f]")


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


class _Decimal(Decimal):
    """Python would print a zero with eight places as 0E-8."""

    def __str__(self) -> str:
        return f"{self:f}"


NULL = _Null()


def rows_of(batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    names = batch.schema.names
    columns = map(read_column, batch.columns, batch.schema)
    cells = zip(*columns, strict=True) if names else repeat((), batch.num_rows)
    return (dict(zip(names, values, strict=True)) for values in cells)


def read_column(array: pa.Array, field: pa.Field | None = None) -> list[Any]:
    """Only its `field` tells a column of geometries from bytes, or one of periods from numbers."""
    field = field or field_for(array.type)
    array = readable(array, field)
    try:
        values: list[Any] = (
            array.to_pylist(maps_as_pydicts="lossy") if array.type.num_fields else array.to_pylist()
        )
    except (ValueError, OverflowError):  # nanoseconds, years and bytes that Python's types cannot hold
        values = [_read_odd_value(scalar) for scalar in array]
    convert = converter(field.with_type(array.type))
    return list(map(convert, values)) if convert else values


def _read_odd_value(scalar: pa.Scalar) -> object:
    try:
        return scalar.as_py(maps_as_pydicts="lossy")
    except (ValueError, OverflowError) as error:
        if isinstance(scalar, pa.DictionaryScalar):
            return _read_odd_value(scalar.value)
        if isinstance(scalar, pa.StructScalar):
            return {name: _read_odd_value(item) for name, item in scalar.items()}
        if isinstance(scalar, pa.MapScalar):
            return {_read_odd_value(entry[0]): _read_odd_value(entry[1]) for entry in scalar.values}
        if isinstance(scalar, pa.ListScalar):
            return [_read_odd_value(item) for item in scalar]
        if isinstance(scalar, pa.DurationScalar):
            return str(np.timedelta64(scalar.value, scalar.type.unit))
        if isinstance(error, UnicodeDecodeError):
            return scalar.cast(pa.large_binary()).as_py().decode(errors="replace")
        return scalar.cast(pa.string()).as_py()


def for_template(value: object, column: str | None = "") -> Any:
    """Bytes that are not text refuse to be printed, in the name of `column`. With None, they are escaped."""
    if isinstance(value, str):
        return as_plain_text(value)  # here too, since a `{% filter %}` block's arguments are never printed
    if value is None:
        return NULL
    if isinstance(value, list | tuple):
        return _List(for_template(item, column) for item in value)
    if isinstance(value, Mapping):
        keys = (as_plain_text(key) if isinstance(key, str) else key for key in value)
        return _Struct(zip(keys, (for_template(item, column) for item in value.values()), strict=True))
    if isinstance(value, bytes):
        return _read_bytes(value, column)
    if isinstance(value, Decimal):
        return _Decimal(value) if -100 < value.adjusted() < 0 else value
    return repr(value) if column is None and isinstance(value, Unshown) else value


def _read_bytes(data: bytes, column: str | None) -> str | Unshown:
    with suppress(UnicodeDecodeError):
        text = data.decode()
        if "\0" not in text and 4 * len(_CONTROLS.findall(text)) <= len(text):
            return as_plain_text(text)
    if column is None:
        return repr(data)
    reason = (
        f"{f'`{column}`' if column else 'a value'} holds bytes that are not UTF-8 text. If it is a "
        f"picture, show it with {{{{ image({column if column.isidentifier() else 'COLUMN'}) }}}}"
    )
    return Unshown(reason, data)


def printed(value: object) -> str:
    """What `{{ value }}` prints. Raises CannotShow."""
    return as_plain_text(str(for_template(value)))


def to_text(value: object) -> str:
    """The same, but with a stand-in for whatever has no text."""
    return as_plain_text(str(for_template(value, None)))


def to_json(value: object, indent: int | None = None) -> str:
    return json.dumps(_for_json(value), ensure_ascii=False, indent=indent, default=str)


def _for_json(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_for_json(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _for_json(item) for key, item in value.items()}
    return None if value is NULL else value
