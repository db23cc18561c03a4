"""One spelling for each value, so that an answer equals its gold whatever file each came from."""

import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from batchgen.gold.fields import AnswerField
from batchgen.gold.floats import is_narrow, read_cells
from batchgen.gold.scalars import answer_json, as_text
from batchgen.gold.values import CellReader
from batchgen.io.arrow_types import is_text
from batchgen.io.columns import match_name

_EDGES = " .,;:!?\"'`()[]“”‘’«»。"
_OPENING = re.compile(rf"^(?:(?!\.\d)[{re.escape(_EDGES)}])+")  # the point of .5 is not punctuation
_MOMENT = re.compile(r"[\d:.T-]+Z")  # a time as the reader writes it


@dataclass(frozen=True)
class Spelling:
    """A value that cannot be read as its field's type keeps its text, and so equals no answer."""

    reader: CellReader
    is_set: bool = False
    loose: bool = False

    @classmethod
    def of(cls, field: AnswerField, gold: pa.DataType | None = None, *, loose: bool = False) -> "Spelling":
        """For a field's gold, whose column has the type `gold`."""
        type_ = field.type if gold is None else _compared_as(field.type, gold)
        return cls(replace(field.reader, type=type_, lenient=True), field.is_set, loose)

    @classmethod
    def of_type(cls, type_: pa.DataType, *, loose: bool = False) -> "Spelling":
        return cls(CellReader(type_, lenient=True), loose=loose)

    @property
    def for_answers(self) -> "Spelling":
        return replace(self, reader=replace(self.reader, is_answer=True))

    def column(self, values: pa.Array, part: Callable[[object], object] = lambda cell: cell) -> pa.Array:
        """`part` takes the value out of a cell that holds more."""
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        if pa.types.is_integer(values.type) and pa.types.is_integer(self.reader.type):
            return values.cast(pa.string())

        def text(cell: object) -> str | None:
            with suppress(ValueError):
                cell = part(cell)
            return self.text(cell)

        try:
            distinct = pc.dictionary_encode(values)
        except pa.ArrowNotImplementedError:  # lists and structs
            return pa.array(map(text, read_cells(values)), pa.string())
        return pa.array(map(text, read_cells(distinct.dictionary)), pa.string()).take(distinct.indices)

    def text(self, cell: object) -> str | None:
        """Text as it is, and anything else as JSON."""
        value = self.reader(cell)
        if self.loose and isinstance(value, str) and value and is_text(self.reader.type):
            value = self.reader(_loosened(value))  # `Yes.` may be a label once it is `yes`
        plain = self._plain(value, self.is_set)
        if isinstance(plain, str) and pa.types.is_time(self.reader.type):
            return plain.removesuffix("Z")
        return plain if plain is None or isinstance(plain, str) else answer_json(plain)

    def _plain(self, value: Any, is_set: bool = False) -> Any:
        """Inside a list or a record, empty text equals null, and a null member equals none."""
        if isinstance(value, str):
            if self.loose and not _MOMENT.fullmatch(value):
                return _loosened(value)
            return value if value.isascii() else unicodedata.normalize("NFC", value)
        if isinstance(value, list):
            items = [None if item == "" else self._plain(item) for item in value]
            if is_set:
                items = list({answer_json(item): item for item in items}.values())
            return sorted(items, key=answer_json) if is_set or self.loose else items
        if isinstance(value, dict):
            return {name: self._plain(each) for name, each in value.items() if each not in (None, "")}
        if isinstance(value, Decimal):
            digits = as_text(value if value else Decimal())
            return Decimal(digits.rstrip("0") if "." in digits else digits)
        return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e38 else value


def _loosened(text: str) -> str:
    words = re.sub(r"[\s_]+|(?<=[^\W\d])-", " ", unicodedata.normalize("NFKC", text).casefold())
    return " ".join(_OPENING.sub("", words).rstrip(_EDGES).split()) or text


def _compared_as(own: pa.DataType, gold: pa.DataType) -> pa.DataType:
    """The field's type, but no finer than the gold's: a decimal does not tell `12.5` from `12.50`."""
    types = pa.types
    if types.is_floating(own) and is_narrow(gold):
        return min(own, gold, key=lambda each: each.bit_width)
    kinds = (
        types.is_decimal,
        types.is_floating,
        types.is_boolean,
        types.is_date,
        types.is_time,
        types.is_timestamp,
    )
    if is_text(own) and any(is_kind(gold) for is_kind in kinds):
        return gold
    if types.is_list(own) and isinstance(gold, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return pa.list_(_compared_as(own.value_type, gold.value_type))
    if types.is_struct(own) and types.is_struct(gold):
        return pa.struct({each.name: _compared_as(each.type, member_type(gold, each.name)) for each in own})
    return own


def member_type(struct: pa.DataType, name: str) -> pa.DataType:
    found = match_name(struct.names, name)
    return pa.null() if found is None else struct.field(found).type
