"""Finds the schema inside what people copy from a request to a model's API, or write as a struct."""

from typing import Any

from batchgen.errors import JobError
from batchgen.grammar.schema.sites import ASSERTIONS, MAPS

_HOLDERS = (
    *("response_format", "format", "json_schema", "schema", "function", "parameters"),
    *("input_schema", "inputSchema", "text", "tools", "functions"),
)
_TYPES = (None, "json_schema", "json_object", "function", "custom")
_DATA = ("const", "enum", "default", "examples")
_NEVER_NULL = ASSERTIONS | {*MAPS, "$id", "$anchor"}


def unwrapped(given: Any) -> Any:
    """What has no keyword of its own, and so would allow any answer, may hold a schema that has."""
    if isinstance(given, list) and given and all(map(_holder, given)):
        if len(given) > 1:
            raise JobError(f"schema: this is a list of {len(given)} tools. Give one, or use `questions`")
        return unwrapped(given[0])
    if holder := _holder(given):
        return unwrapped(given[holder])
    return {"type": "object"} if given == {"type": "json_object"} else given


def without_padding(value: Any, *, holds_names: bool = False) -> Any:
    """Structs in one list or column share their fields, and each has NULL for those that it was not given."""
    if isinstance(value, list):
        return [without_padding(item) for item in value]
    if not isinstance(value, dict):
        return value
    if holds_names:
        return {name: without_padding(item) for name, item in value.items() if item is not None}
    is_null = all(value[key] is None for key in value.keys() & ASSERTIONS)  # then `const: NULL` is meant
    return {
        key: item if key in _DATA else without_padding(item, holds_names=key in MAPS)
        for key, item in value.items()
        if item is not None or key not in _NEVER_NULL or (key == "const" and is_null)
    }


def _holder(given: Any) -> str | None:
    """The key that leads to a schema. In `{name: {...}, text: {...}}` the keys are meant as properties."""
    if not isinstance(given, dict) or not isinstance(given.get("name", ""), str):
        return None
    if given.get("type") not in _TYPES or (given.keys() & ASSERTIONS) - {"type", "format"}:
        return None
    for key in _HOLDERS:
        inner = given.get(key)
        if key in ("tools", "functions"):
            if isinstance(inner, list) and inner and all(map(_holder, inner)):
                return key
        elif isinstance(inner, dict) and (key not in ("text", "format") or _is_format(inner)):
            return key
    return None


def _is_format(inner: dict[str, Any]) -> bool:
    """`text` and `format` are also common names for a property."""
    return inner.get("type") in ("json_schema", "json_object", "object") or isinstance(
        inner.get("format"), dict
    )
