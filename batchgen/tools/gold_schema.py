"""Guesses the JSON Schema of a field from its right answers, which in a CSV file are all text."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from batchgen.gold.printed import as_list, as_record
from batchgen.gold.scalars import as_text
from batchgen.gold.values import is_blank
from batchgen.io.columns import pair_names

Schema = dict[str, Any]

_MOST_LABELS = 100
_MOST_MEMBERS = 50  # a record with more is a map, whose keys are data
_LONGEST_BOUND = 400
_DEEPEST = 6
_DAY, _TIME = r"\d{4}-\d\d-\d\d", r"\d\d:\d\d:\d\d(\.\d+)?(Z|[+-][\d:]+)?"
_FORMATS = {"date": f"{_DAY}( 00:00:00)?", "date-time": f"{_DAY}[T ]{_TIME}", "time": _TIME}


def schema_for(cells: Sequence[Any], depth: int = 0) -> Schema:
    values = [cell.strip() if isinstance(cell, str) else cell for cell in cells if not says_null(cell)]
    nested = values and depth < _DEEPEST and (_list_schema(values, depth) or _record_schema(values, depth))
    schema = nested or _scalar_schema(values)
    return or_null(schema) if len(values) < len(cells) else schema


def says_null(cell: object) -> bool:
    return is_blank(cell) or (isinstance(cell, str) and cell.strip().lower() == "null")


def or_null(schema: Schema) -> Schema:
    if "enum" in schema:
        return schema | {"enum": list(dict.fromkeys([*schema["enum"], None]))}
    return schema | {"type": [schema["type"], "null"]} if isinstance(schema["type"], str) else schema


def _list_schema(values: list[Any], depth: int) -> Schema | None:
    if not all(isinstance(v, list) or (isinstance(v, str) and v[0] + v[-1] == "[]") for v in values):
        return None
    lists = [as_list(value) for value in values]
    items = schema_for([item for each in lists for item in each], depth + 1)
    is_set = "enum" in items and all(len(set(map(as_text, each))) == len(each) for each in lists)
    unique = {"uniqueItems": True} if is_set else {}
    return {"type": "array", "items": items, "maxItems": max(2, *map(len, lists))} | unique


def _record_schema(values: list[Any], depth: int) -> Schema | None:
    """Keys that differ only in case or spacing are one member, which is null where a record lacks it."""
    members: dict[str, list[Any]] = {}
    for value in values:
        try:
            record = as_record(value)
        except ValueError:
            return None
        for name, key in pair_names(list(members), list(record)).items():
            members.setdefault(name, []).append(record[key])
        if len(members) > _MOST_MEMBERS:
            return {"type": "object"}
    properties = {
        name: schema_for(cells + [None] * (len(values) - len(cells)), depth + 1)
        for name, cells in members.items()
    }
    return {"type": "object"} | ({"properties": properties, "required": list(members)} if members else {})


def _scalar_schema(values: list[Any]) -> Schema:
    texts = Counter(map(as_text, values))

    def all_match(pattern: str) -> bool:
        return bool(texts) and all(re.fullmatch(pattern, text, re.IGNORECASE) for text in texts)

    # The commonest spelling stands for those in another case, which are read as it.
    labels = sorted({text.casefold(): text for text, _ in reversed(texts.most_common())}.values())
    are_labels = (
        1 < len(labels) <= min(_MOST_LABELS, max(texts.total() * 0.7, 2)) and max(map(len, labels)) <= 60
    )
    if all_match("true|false"):
        return {"type": "boolean"}
    if all_match(r"0|-?[1-9][0-9]{0,14}"):
        return {"enum": sorted(map(int, texts))} if are_labels and len(texts) <= 11 else {"type": "integer"}
    if all_match(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?") and not all_match("[0-9]+"):
        return {"type": "number"}
    if form := next((form for form, pattern in _FORMATS.items() if all_match(pattern)), None):
        return {"type": "string", "format": form}
    if are_labels:
        return {"enum": labels}
    bound = max([40, *map(len, texts)]) // 20 * 20 + 20
    return {"type": "string"} | ({"maxLength": bound} if bound <= _LONGEST_BOUND else {})
