"""Writing CSV, TSV and JSON Lines, with every digit of a decimal and a timestamp."""

import base64
import codecs
import json
import math
import re
from collections.abc import Iterable
from decimal import Decimal
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from batchgen.io.arrow_types import is_text
from batchgen.io.specs import OutputSpec

# A spreadsheet runs a cell that starts with one of these, also after spaces and in their full-width forms.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
ESCAPED_FORMULA = re.compile(f"^'({_FORMULA.pattern})")  # its group is the cell's own start
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
# Semicolons and tabs are quoted too, because a spreadsheet in another locale splits cells on them.
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]|^\s|\s$|^$')
_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}

_quoted = json.JSONEncoder(ensure_ascii=False).encode


def write_json_lines(file: Any, batches: Iterable[pa.RecordBatch]) -> None:
    for batch in batches:
        lines = "".join(f"{row}\n" for row in _json(batch.to_struct_array()))
        # Some readers take these for the end of a line.
        file.write(re.sub("[\x85\u2028\u2029]", lambda found: json.dumps(found[0])[1:-1], lines).encode())


def write_delimited(
    file: Any, schema: pa.Schema, batches: Iterable[pa.RecordBatch], spec: OutputSpec, *, delimiter: str
) -> None:
    def cell(text: str | None, *, is_text: bool) -> str:
        if text is None:
            return ""
        if is_text and spec.escape_formulas and _FORMULA.match(text) and not _NUMBER.fullmatch(text):
            text = "'" + text
        return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text

    file.write(codecs.BOM_UTF8 * spec.bom)
    file.write((delimiter.join(cell(name, is_text=True) for name in schema.names) + "\n").encode())
    for batch in batches:
        columns = []
        for array in map(plain, batch.columns):
            holds_text = is_text(array.type) or _is_binary(array.type)
            columns.append([cell(text, is_text=holds_text) for text in cell_texts(array)])
        file.write("".join(delimiter.join(row) + "\n" for row in zip(*columns, strict=True)).encode())


def cell_texts(array: pa.Array) -> list[Any]:
    """Each value of a plain array as text, or None. A nested one is JSON."""
    return _json(array, null=None) if pa.types.is_nested(array.type) else _texts(array)


def _json(array: pa.Array, null: str | None = "null") -> list[Any]:
    """Each value as JSON text."""
    array = plain(array)
    type_ = array.type
    if pa.types.is_struct(type_):
        fields = [
            [f"{key}: {text}" for text in _json(values)]
            for key, values in zip(map(_quoted, type_.names), array.flatten(), strict=True)
        ]
        texts = ["{" + ", ".join(row) + "}" for row in zip(*fields, strict=True)] or ["{}"] * len(array)
    elif pa.types.is_map(type_):
        entries = array.cast(pa.list_(pa.struct([type_.key_field, type_.item_field])))
        keys, values = map(_json, entries.flatten().flatten())
        keys = [key if key.startswith('"') else _quoted(key) for key in keys]
        pairs = [f"{key}: {value}" for key, value in zip(keys, values, strict=True)]
        texts = _grouped(entries, pairs, "{}")
    elif pa.types.is_union(type_):
        raise pa.ArrowNotImplementedError("a union has no JSON form")
    elif pa.types.is_nested(type_):
        texts = _grouped(array, _json(array.flatten()), "[]")
    elif pa.types.is_floating(type_):
        texts = [text if text and math.isfinite(float(text)) else "null" for text in _texts(array)]
    elif pa.types.is_integer(type_) or pa.types.is_decimal(type_) or pa.types.is_boolean(type_):
        texts = _texts(array)
    else:
        texts = list(map(_quoted, _texts(array)))
    if not array.null_count:
        return texts
    return [
        text if is_valid else null for text, is_valid in zip(texts, array.is_valid().to_pylist(), strict=True)
    ]


def _grouped(lists: pa.Array, items: list[str], brackets: str) -> list[str]:
    unused = iter(items)
    lengths = pc.list_value_length(lists).to_pylist()
    return [brackets[0] + ", ".join(islice(unused, length or 0)) + brackets[1] for length in lengths]


def _texts(array: pa.Array) -> list[Any]:
    """Each value of a flat type as text, or None."""
    type_ = array.type
    if _is_binary(type_):
        return [None if data is None else base64.b64encode(data).decode() for data in array.to_pylist()]
    if pa.types.is_duration(type_):
        counts = array.cast(pa.int64()).to_pylist()
        return [None if n is None else f"PT{_seconds(n, _DIGITS[type_.unit])}S" for n in counts]
    if pa.types.is_interval(type_):
        spans = array.to_pylist()
        return [s and f"P{s.months}M{s.days}DT{_seconds(s.nanoseconds, 9)}S" for s in spans]
    texts: list[Any] = (array if is_text(type_) else array.cast(pa.string())).to_pylist()
    if pa.types.is_timestamp(type_):
        return [text and re.sub(r"([+-]\d\d)(\d\d)$", r"\1:\2", text.replace(" ", "T")) for text in texts]
    if pa.types.is_floating(type_):
        # With its point, a whole number is read back as a float.
        return [f"{text}.0" if text and text.lstrip("-").isdigit() else text for text in texts]
    if pa.types.is_decimal(type_):
        return [format(Decimal(text), "f") if text and "E" in text else text for text in texts]
    return texts


def _seconds(count: int, digits: int) -> str:
    return format(Decimal(count).scaleb(-digits).normalize(), "f")


def plain(array: pa.Array) -> pa.Array:
    """Without a dictionary, run-end encoding or extension type."""
    type_ = array.type
    if pa.types.is_dictionary(type_):
        return plain(array.dictionary_decode())
    if pa.types.is_run_end_encoded(type_):
        return plain(pc.run_end_decode(array))
    if type_ == pa.uuid():
        return pa.array([value and str(value) for value in array.to_pylist()], pa.string())
    if type_ == pa.bool8():
        return array.storage.cast(pa.bool_())
    return plain(array.storage) if isinstance(type_, pa.BaseExtensionType) else array


def _is_binary(type_: pa.DataType) -> bool:
    return type_ in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(type_)
