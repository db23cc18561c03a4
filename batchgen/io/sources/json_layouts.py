"""The rows of a JSON file that is a single object: a wrapped list, a table by columns, or one row."""

import logging
import re
from collections.abc import Iterable, Sequence
from typing import Any

from batchgen.errors import JobError

log = logging.getLogger(__name__)

_USUAL_KEYS = ("data", "rows", "records", "items", "results", "value")
_AS_ONE_ROW = "set `records: ''` to read the object as one row"


def rows_of(value: Any, file: str, orient: str | None, *, alone: bool) -> list[Any]:
    """`alone` is whether the job names this file itself. Among others, an object is more likely a row."""
    if not isinstance(value, dict) or not value:
        return [value]
    if {"columns", "data"} <= set(value) <= {"columns", "data", "index"} and _is_grid(value):
        return _from_grid(value, file)
    if orient:
        if not all(isinstance(part, dict) for part in value.values()):
            raise JobError(f"`orient` is for an object of objects, and {file} is not one. Remove it.")
        return _oriented(value, orient)
    if not alone:
        [key, *others] = value
        return value[key] if not others and key in _USUAL_KEYS and _holds_objects(value[key]) else [value]
    for layout in (_from_numbered, _from_labelled, _from_columns, _from_wrapped):
        if (rows := layout(value, file)) is not None:
            return rows
    return [value]


def _is_grid(value: dict[str, Any]) -> bool:
    names, rows = value["columns"], value["data"]
    if not isinstance(names, list) or not isinstance(rows, list):
        return False
    return all(isinstance(row, list) and len(row) == len(names) for row in rows)


def _from_grid(value: dict[str, Any], file: str) -> list[Any]:
    """pandas' `split` layout."""
    names, index = [str(name) for name in value["columns"]], value.get("index")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise JobError(f"{file} has two columns named {repeated[0]!r}. Rename one.")
    rows = [dict(zip(names, row, strict=True)) for row in value["data"]]
    return _indexed(rows, index) if isinstance(index, list) and len(index) == len(rows) else rows


def _from_numbered(value: dict[str, Any], file: str) -> list[Any] | None:
    """pandas' `index` and `columns` layouts, which differ in where the rows' numbers are."""
    parts = list(value.values())
    if not all(isinstance(part, dict) for part in parts):
        return None
    by_row = all(map(str.isdigit, value))
    by_column = all(part.keys() == parts[0].keys() for part in parts) and all(map(str.isdigit, parts[0]))
    if by_row and by_column and parts[0]:
        raise JobError(
            f"{file} has numbers for both its rows and its columns, so either could be which."
            f" Set `orient: columns` or `orient: index`, as it was given to pandas, or {_AS_ONE_ROW}."
        )
    return _oriented(value, "index" if by_row else "columns") if by_row or by_column else None


def _from_labelled(value: dict[str, Any], file: str) -> list[Any] | None:
    """The same layouts with an index of text. A column is the way along which values have one type."""
    parts = list(value.values())
    if not all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        return None
    if len(parts) == len(parts[0]) == 1:
        return None
    fits_columns = all(_is_one_type(part.values()) for part in parts)
    fits_index = all(_is_one_type(part[key] for part in parts) for key in parts[0])
    if len(parts) == 1 and not fits_columns:
        return None
    if fits_columns != fits_index:
        return _oriented(value, "columns" if fits_columns else "index")
    # Rows are named with digits more often than columns are, and there are more of them.
    outer, inner = ((all(re.search(r"\d", key) for key in keys), len(keys)) for keys in (value, parts[0]))
    orient, other = ("index", "columns") if outer > inner else ("columns", "index")
    log.warning(
        "%s was read as pandas' `%s` layout. If that is wrong, set `orient: %s`, or %s.",
        *(file, orient, other, _AS_ONE_ROW),
    )
    return _oriented(value, orient)


def _oriented(value: dict[str, Any], orient: str) -> list[Any]:
    if orient == "index":
        return _indexed(list(value.values()), list(value))
    index = list(dict.fromkeys(key for column in value.values() for key in column))
    return _indexed([{name: column.get(key) for name, column in value.items()} for key in index], index)


def _is_one_type(values: Iterable[Any]) -> bool:
    return (
        len({int if isinstance(value, float) else type(value) for value in values if value is not None}) < 2
    )


def _from_columns(value: dict[str, Any], file: str) -> list[Any] | None:
    if not all(isinstance(part, list) for part in value.values()):
        return None
    columns = {name: part for name, part in value.items() if part}
    if len(set(map(len, columns.values()))) > 1 or (columns and all(map(_holds_objects, columns.values()))):
        return None
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _from_wrapped(value: dict[str, Any], file: str) -> list[Any] | None:
    """An empty list is taken for the rows only under a usual key, since a row may have one too."""
    lists = [key for key, part in value.items() if _holds_objects(part) and (part or key in _USUAL_KEYS)]
    if len(usual := [key for key in lists if key in _USUAL_KEYS and value[key]]) == 1:
        lists = usual
    if len(lists) > 1:
        raise JobError(
            f"{file} holds several lists that could be the rows: {', '.join(lists)}."
            f" Choose one with `records: {lists[0]}`, or {_AS_ONE_ROW}."
        )
    return list(value[lists[0]]) if lists else None


def _indexed(rows: list[dict[str, Any]], index: Sequence[Any]) -> list[Any]:
    """An index that only counts the rows says nothing. Any other may be their ids."""
    if all(str(label) == str(number) for number, label in enumerate(index)):
        return rows
    name = "index"
    while any(name in row for row in rows):
        name += "_"
    return [{name: label} | row for label, row in zip(index, rows, strict=True)]


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
