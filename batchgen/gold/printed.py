"""Reads a list or a record from a cell's text: JSON, or what Python, NumPy and pandas print."""

import ast
import json
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

_SEPARATORS = (";", "|", "\n", ",")
_TOKEN = re.compile(
    r"""(?P<noise>,\s*dtype=[^()]*(?=\))|\b(?:array|np\.\w+)(?=\())"""
    r"""|'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s\[\]{}(),:'"]+|\S"""
)


def as_list(value: Any) -> list[Any]:
    """People also write a list with a separator, and without quotes."""
    if not isinstance(value, str):
        return list(value) if isinstance(value, list | tuple) else [value]
    if value.startswith("{") and value.endswith("}"):
        with suppress(ValueError):  # one record, or a set as Python prints it
            return sorted(found, key=str) if isinstance(found := parse(value), set) else as_list(found)
    if value.startswith("[") and value.endswith("]"):
        with suppress(ValueError):
            return list(parse(value))
        return [item.strip().strip("'\"") for item in value[1:-1].split(",") if item.strip()]
    separator = next((each for each in _SEPARATORS if each in value), ";")
    return [item for item in value.split(separator) if item.strip()]


def as_record(value: Any) -> dict[str, Any]:
    """Raises ValueError for anything else."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(ValueError):
            value = parse(value)
    if not isinstance(value, dict):
        raise ValueError(f'{str(value)[:60]!r} is not a record, such as {{"name": "value"}}')
    return {str(key): member for key, member in value.items()}


def parse(text: str) -> Any:
    """Raises ValueError for text that is in none of the forms."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_float=Decimal)
    tokens: list[str] = []
    for token in (found[0] for found in _TOKEN.finditer(text) if not found["noise"]):
        if tokens and tokens[-1] not in "[{(,:" and token not in "]}),:":
            tokens.append(",")  # NumPy prints none, and Python would join 'x' 'y' into one string
        tokens.append("None" if token == "nan" else token)
    try:
        return ast.literal_eval("".join(tokens))
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError(text) from error
