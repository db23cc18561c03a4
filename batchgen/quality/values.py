"""One spelling for each value, so that an answer equals its gold whatever file each came from."""

import json
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from batchgen.io.arrow_types import is_text
from batchgen.prompts.cells import read_column
from batchgen.quality.floats import has_narrow, is_narrow, shortest
from batchgen.quality.labels import TRUTH, Labels
from batchgen.quality.printed import as_list, parse

_EDGES = " .,;:!?\"'`()[]“”‘’«»。"
_OPENING = re.compile(rf"^(?:(?!\.\d)[{re.escape(_EDGES)}])+")  # the point of .5 is not punctuation
_dump = json.JSONEncoder(ensure_ascii=False, default=str).encode


@dataclass(frozen=True)
class Spelling:
    """Reads values as a field's type. One that is not of the type keeps its text, and so equals no answer."""

    type: pa.DataType
    is_set: bool = False
    loose: bool = False
    labels: tuple[object, ...] = ()
    keeps_empty: bool = False  # whether empty text is a value, or stands for NULL

    def column(self, values: pa.Array) -> pa.Array:
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        is_as_written = not self.labels and (is_text(self.type) or pa.types.is_integer(self.type))
        if pa.types.is_integer(values.type) and is_as_written:
            return values.cast(pa.string())
        try:
            distinct = pc.dictionary_encode(values)
        except pa.ArrowNotImplementedError:  # lists and structs
            return self._texts(values)
        return self._texts(distinct.dictionary).take(distinct.indices)

    def text(self, value: object) -> str | None:
        """Text as it is, and anything else as JSON."""
        plain = self._plain(value, self.type, self.is_set)
        return plain if plain is None or isinstance(plain, str) else _dump(plain)

    def _texts(self, values: pa.Array) -> pa.Array:
        cells = read_column(values)
        if has_narrow(values.type):
            cells = [shortest(cell, values.type) for cell in cells]
        return pa.array(map(self.text, cells), pa.string())

    @cached_property
    def _labels(self) -> Labels:
        return Labels(self._as_text(label) for label in self.labels if label is not None)

    def _plain(self, value: Any, type_: pa.DataType, is_set: bool = False) -> Any:
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        if isinstance(value, str):
            value = value.strip()
        if value == "":
            return "" if self.keeps_empty and is_text(type_) else None
        if value is None or value != value:  # the last is NaN, which is pandas' NULL
            return None
        with suppress(ValueError, TypeError, KeyError, ArithmeticError, RecursionError):
            if pa.types.is_list(type_):
                items = [self._plain(item, type_.value_type) for item in as_list(value)]
                if is_set:
                    items = list({_dump(item): item for item in items}.values())
                return sorted(items, key=_dump) if is_set or self.loose else items
            if pa.types.is_struct(type_):
                given = dict(parse(value) if isinstance(value, str) else value)
                members = {each.name: self._plain(given.get(each.name), each.type) for each in type_}
                return {name: member for name, member in members.items() if member is not None}
            if not is_text(type_):
                return _scalar(value, type_)
        return self._as_label(value) if self.labels else self._as_text(value)

    def _as_label(self, value: object) -> str:
        text = self._as_text(value)
        label = self._labels.match(text)
        # Labels of mixed types are stored as JSON, in which a string has quotes.
        if label is None and isinstance(value, str) and value[0] in '"[{':
            with suppress(ValueError, RecursionError):
                label = self._labels.match(self._as_text(json.loads(value)))
        return text if label is None else label

    def _as_text(self, value: object) -> str:
        if isinstance(value, float) and value.is_integer():  # as whole numbers beside NULLs are in pandas
            value = int(value)
        text = _dump(value) if isinstance(value, bool | list | dict) else str(value)
        if not self.loose:
            return text if text.isascii() else unicodedata.normalize("NFC", text)
        words = re.sub(r"[\s_]+|(?<=[^\W\d])-", " ", unicodedata.normalize("NFKC", text).casefold())
        return " ".join(_OPENING.sub("", words).rstrip(_EDGES).split()) or text


def _scalar(value: Any, type_: pa.DataType) -> object:
    if pa.types.is_boolean(type_):
        return TRUTH[str(value).lower()]
    if pa.types.is_time(type_) and not isinstance(value, datetime):
        return _in_utc(datetime.combine(date(2000, 1, 2), time.fromisoformat(str(value)))).time().isoformat()
    if pa.types.is_temporal(type_):
        moment = datetime.fromisoformat(str(value))
        return moment.date().isoformat() if pa.types.is_date(type_) else _in_utc(moment).isoformat() + "Z"
    if isinstance(value, bool) or "_" in str(value):
        raise ValueError(value)
    number = Decimal(str(value))
    if is_narrow(type_):
        number = Decimal(str(shortest(float(number), type_)))
    return int(number) if abs(number) < 10**38 and number == int(number) else float(number)


def _in_utc(moment: datetime) -> datetime:
    return (moment.astimezone(UTC) if moment.tzinfo else moment).replace(tzinfo=None)
