"""The `types` option: giving an input column the type that the job asks for."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.io.arrow_types import is_text
from batchgen.io.columns import match_name

_NAMES = {
    "text": pa.string(),
    "varchar": pa.string(),
    "integer": pa.int64(),
    "int": pa.int64(),
    "bigint": pa.int64(),
    "number": pa.float64(),
    "float": pa.float64(),
    "date": pa.date32(),
    "time": pa.time64("us"),
    "timestamp": pa.timestamp("us"),
    "timestamptz": pa.timestamp("us", "UTC"),
}
_BOOLEANS = dict.fromkeys(("t", "y", "yes", "on", "1.0"), "1") | dict.fromkeys(
    ("f", "n", "no", "off", "0.0"), "0"
)
_FAILURES = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError)


def parse_types(types: Mapping[str, str] | None) -> dict[str, pa.DataType]:
    return {column: _parse(column, text) for column, text in (types or {}).items()}


def _parse(column: str, text: str) -> pa.DataType:
    name = text.strip().lower()
    try:
        if decimal := re.fullmatch(r"decimal\(\s*(\d+)\s*,\s*(\d+)\s*\)", name):
            return pa.decimal128(int(decimal[1]), int(decimal[2]))
        return _NAMES[name] if name in _NAMES else pa.type_for_alias(name)
    except ValueError:
        raise JobError(
            f"`types`: {text!r}, for the column {column!r}, is not a type. Use string, integer, number,"
            " boolean, date, time, timestamp, timestamptz or decimal(P,S) with P up to 38."
        ) from None


def check_named(types: Mapping[str, pa.DataType], schema: pa.Schema) -> None:
    for name in types:
        if match_name(schema.names, name) is None:
            raise JobError(f"`types` names {name!r}, but the columns are {', '.join(schema.names)}.")


def retyped(schema: pa.Schema, types: Mapping[str, pa.DataType]) -> pa.Schema:
    wanted = {match_name(schema.names, name): type_ for name, type_ in types.items()}
    return pa.schema(
        field.with_type(wanted[field.name]).remove_metadata() if field.name in wanted else field
        for field in schema
    )


def typed_batch(
    batch: pa.RecordBatch, types: Mapping[str, pa.DataType], where: Callable[[int], str], lines: Sequence[int]
) -> pa.RecordBatch:
    """Applies the job's `types` while each row's line is still known."""
    schema = retyped(batch.schema, types)
    if schema == batch.schema:
        return batch
    columns = [cast(batch[f.name], f.type, f.name, lambda row: where(lines[row])) for f in schema]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def cast(values: pa.Array, type_: pa.DataType, column: str, where: Callable[[int], str]) -> pa.Array:
    """`values` as `type_`, or an error that gives the first value that does not fit and its place."""
    if values.type == type_:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), type_)
    is_number = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
    if is_number and pa.types.is_temporal(type_):
        row = values.is_valid().index(True).as_py()
        raise JobError(
            f"{where(row)}: the number {values[row]} in the column {column!r} cannot be read as {type_},"
            " since it does not give its unit. Write it as ISO 8601 text (pandas' `date_format='iso'`),"
            " or convert it in a DuckDB `query`."
        )
    if pa.types.is_integer(values.type) and pa.types.is_decimal(type_):
        values = values.cast(pa.string())  # Arrow would want room for any integer of that type
    try:
        return _convert(values, type_)
    except _FAILURES as error:
        row = next((row for row in range(len(values)) if not _fits(values.slice(row, 1), type_)), 0)
        raise JobError(
            f"{where(row)}: {str(values[row])[:80]!r} in the column {column!r} cannot be read as {type_}."
            " Correct the value, or give the column another type in `types`."
        ) from error


def _respelled(text: str, type_: pa.DataType) -> str:
    """What databases and pandas write for a value, as Arrow reads it."""
    if pa.types.is_boolean(type_):
        return _BOOLEANS.get(text.lower(), text)
    if pa.types.is_integer(type_):
        return re.sub(r"^\+(?=\d)|(?<=\d)\.0*$", "", text)
    if pa.types.is_temporal(type_):
        text = re.sub(r"(?<=\d) ?(Z|UTC|GMT|[+-]00:?00)$", "Z", re.sub(r"(?<=:\d\d)\+00$", "Z", text))
        text = re.sub(r" (?=[+-]\d\d(:?\d\d)?$)", "", text)
        text = re.sub(r"(\.\d*?)0*(?!\d)", lambda found: found[1].rstrip("."), text)
        text = text if getattr(type_, "tz", None) else text.removesuffix("Z")
    if pa.types.is_date(type_):
        return re.sub(r"[ T]00:00(:00)?$", "", text)
    # Arrow reads a time only as part of a timestamp.
    return f"1970-01-01 {text}" if pa.types.is_time(type_) else text


def _convert(values: pa.Array, type_: pa.DataType) -> pa.Array:
    if is_text(values.type) and (pa.types.is_primitive(type_) or pa.types.is_decimal(type_)):
        with suppress(*_FAILURES):
            return values.cast(type_)
        texts = ((text or "").strip() for text in values.to_pylist())
        values = pa.array([_respelled(text, type_) if text else None for text in texts], pa.string())
        if pa.types.is_time(type_):
            values = values.cast(pa.timestamp(type_.unit))
    return values.cast(type_)


def _fits(value: pa.Array, type_: pa.DataType) -> bool:
    try:
        _convert(value, type_)
    except _FAILURES:
        return False
    return True
