"""Reading JSON and JSON Lines. A column's type comes from all of its values, so none is changed to fit."""

import json
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.io.batches import BATCH_BYTES, BATCH_ROWS, only_rows, spool
from batchgen.io.sources.casts import parse_types, retyped, typed_batch
from batchgen.io.sources.json_records import Record, records
from batchgen.io.sources.source import Source
from batchgen.io.sources.text import TextFile
from batchgen.io.specs import InputSpec
from batchgen.text.digits import SpelledFloat

MAX_COLUMNS = 10_000
# An object with more keys than this is a map from names to values, and not a record.
MAX_FIELDS = 256
MAX_DEPTH = 32


class _Shape:
    """What the values in one place have looked like. One that no Arrow type holds becomes JSON text."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._kinds: set[type] = set()
        self._largest = 0
        self.inner: dict[str, _Shape] = {}
        """An object's fields; a list's items are under ""."""

    def add(self, value: Any) -> int:
        """Returns roughly how many bytes the value takes."""
        kind = type(value)
        if value is not None:
            self._kinds.add(kind)
        if kind is str:
            return len(value) if value.isascii() else len(value.encode())
        if kind is int:
            self._largest = max(self._largest, value if value >= 0 else ~value)
        elif kind is dict or kind is list:
            if self._depth >= MAX_DEPTH or (self._depth and len(self.inner) > MAX_FIELDS):
                self._kinds.add(str)
                return len(_dump(value).encode())
            if kind is list:
                return sum(map(self._field("").add, value))
            return sum(self._field(name).add(item) for name, item in value.items())
        return 8

    @cached_property
    def type(self) -> pa.DataType:
        kinds = self._kinds
        if not kinds:
            return pa.null()
        if kinds == {bool}:
            return pa.bool_()
        if kinds == {int} and self._largest < 10**38:
            return pa.int64() if self._largest < 2**63 else pa.decimal128(38, 0)
        if kinds <= {int, float} and self._largest < 2**53:
            return pa.float64()
        if kinds == {list}:
            return pa.list_(self._field("").type)
        if kinds == {dict} and 0 < len(self.inner) <= MAX_FIELDS:
            return pa.struct((name, shape.type) for name, shape in self.inner.items())
        return pa.string()

    def fitted(self, value: Any) -> Any:
        if value is None or not self._has_json_text:
            return value
        if self.type == pa.string():
            return _text(value)
        if isinstance(value, list):
            return [self.inner[""].fitted(item) for item in value]
        return {name: self.inner[name].fitted(item) for name, item in value.items()}

    @cached_property
    def _has_json_text(self) -> bool:
        if self.type == pa.string():
            return self._kinds != {str}
        return any(shape._has_json_text for shape in self.inner.values())

    def _field(self, name: str) -> "_Shape":
        if name not in self.inner:
            name.encode()  # fails for a lone surrogate, as a value would
            self.inner[name] = _Shape(self._depth + 1)
        return self.inner[name]


def read_json_table(
    text: TextFile, spec: InputSpec, scratch: Path, limit: int | None, *, is_document: bool, alone: bool
) -> Source:
    types = parse_types(spec.types)

    def rows(*, spelled: bool = False) -> Iterator[Record]:
        found = records(text, spec, is_document=is_document, alone=alone, spelled=spelled)
        return islice(found, limit)

    columns, sizes = _survey(text, rows())
    wanted = retyped(pa.schema((name, shape.type) for name, shape in columns.items()), types)
    # These are made from a value's own text, so that no digit is lost and a nested value is JSON.
    as_text = {x.name for x in wanted if x.type != columns[x.name].type and _is_made_from_text(x.type)}
    fitters = {name: _text if name in as_text else shape.fitted for name, shape in columns.items()}
    schema = pa.schema((name, pa.string() if name in as_text else columns[name].type) for name in columns)

    def batches() -> Iterator[pa.RecordBatch]:
        unread = rows(spelled=bool(as_text))
        for size in sizes:
            lines, held = zip(*islice(unread, size), strict=True)
            values = [[fitted(row.get(name)) for row in held] for name, fitted in fitters.items()]
            batch = pa.record_batch(values, schema=schema) if values else only_rows(size)
            yield typed_batch(batch, types, text.where, lines)

    try:
        return spool(scratch, wanted, batches())
    except (KeyError, ValueError, TypeError, AttributeError, OverflowError):
        text.file.check_unchanged()  # the only way for the second reading to disagree with the first
        raise


def _survey(text: TextFile, rows: Iterator[Record]) -> tuple[dict[str, _Shape], list[int]]:
    """Each column's shape, and how many rows to put in each batch."""
    table, sizes, size = _Shape(), list[int](), BATCH_BYTES
    for line, row in rows:
        if size >= BATCH_BYTES or sizes[-1] == BATCH_ROWS:
            sizes.append(0)
            size = 0
        try:
            size += table.add(row)
        except UnicodeEncodeError as error:
            half = f"\\u{ord(error.object[error.start]):04x}"
            raise text.error(
                line, f"{half} is half of a character, such as a cut emoji. Remove it."
            ) from error
        sizes[-1] += 1
        if len(table.inner) > MAX_COLUMNS:
            raise JobError(
                f"{text.file.name} has over {MAX_COLUMNS:,} columns. Write its rows as a list of objects."
            )
    return table.inner, sizes


def _is_made_from_text(type_: pa.DataType) -> bool:
    return bool(pa.types.is_string(type_) or pa.types.is_decimal(type_))


def _text(value: Any) -> str | None:
    if isinstance(value, SpelledFloat):
        return value.text
    return value if value is None or isinstance(value, str) else _dump(value)


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
