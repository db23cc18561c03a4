"""One spelling for each value, so that an answer equals its gold whatever file each came from."""

import json
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from batchgen.prompts.cells import read_column

_TRUTH = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0", "0.0"), False
)
_SEPARATORS = (";", "|", "\n", ",")
_EDGES = " .,;:!?\"'`()[]“”‘’«»。"
_dump = json.JSONEncoder(ensure_ascii=False, default=str).encode


@dataclass(frozen=True)
class Spelling:
    """Reads values as a field's type. One that is not of the type keeps its text, and so equals no answer."""

    type: pa.DataType
    is_set: bool = False
    loose: bool = False

    def column(self, values: pa.Array) -> pa.Array:
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        if pa.types.is_integer(values.type) and not pa.types.is_boolean(self.type) and self._is_flat:
            return values.cast(pa.string())
        try:
            distinct = pc.dictionary_encode(values)
        except pa.ArrowNotImplementedError:  # lists and structs
            return pa.array(map(self.text, read_column(values)), pa.string())
        return pa.array(map(self.text, read_column(distinct.dictionary)), pa.string()).take(distinct.indices)

    def text(self, value: object) -> str | None:
        """Text as it is, and anything else as JSON."""
        plain = self._plain(value, self.type, self.is_set)
        return plain if plain is None or isinstance(plain, str) else _dump(plain)

    @property
    def _is_flat(self) -> bool:
        return not pa.types.is_nested(self.type)

    def _plain(self, value: Any, type_: pa.DataType, is_set: bool = False) -> Any:
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        if isinstance(value, str):
            value = value.strip()
        if value is None or value == "" or value != value:  # the last is NaN, which is pandas' NULL
            return None
        with suppress(ValueError, TypeError, KeyError, ArithmeticError, RecursionError):
            if pa.types.is_list(type_):
                items = [self._plain(item, type_.value_type) for item in as_list(value)]
                if is_set:
                    items = list({_dump(item): item for item in items}.values())
                return sorted(items, key=_dump) if is_set or self.loose else items
            if pa.types.is_struct(type_):
                given = dict(json.loads(value) if isinstance(value, str) else value)
                members = {each.name: self._plain(given.get(each.name), each.type) for each in type_}
                return {name: member for name, member in members.items() if member is not None}
            if not pa.types.is_string(type_):
                return _scalar(value, type_)
        return self._as_text(value)

    def _as_text(self, value: object) -> str:
        if isinstance(value, float) and value.is_integer():  # as whole numbers beside NULLs are in pandas
            value = int(value)
        text = _dump(value) if isinstance(value, bool | list | dict) else str(value)
        if not self.loose:
            return text if text.isascii() else unicodedata.normalize("NFC", text)
        words = re.sub(r"[\s_]+|(?<=[^\W\d])-", " ", unicodedata.normalize("NFKC", text).casefold())
        return " ".join(words.strip(_EDGES).split()) or text


def as_list(value: Any) -> list[Any]:
    """People write a list in a cell as JSON, as Python prints it, or with a separator."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value]
    if value.startswith("[") and value.endswith("]"):
        with suppress(ValueError):
            return list(json.loads(value))
        return [item.strip().strip("'\"") for item in value[1:-1].split(",") if item.strip()]
    separator = next((each for each in _SEPARATORS if each in value), ";")
    return [item for item in value.split(separator) if item.strip()]


def _scalar(value: Any, type_: pa.DataType) -> object:
    if pa.types.is_boolean(type_):
        return _TRUTH[str(value).lower()]
    if pa.types.is_time(type_) and not isinstance(value, datetime):
        return _in_utc(datetime.combine(date(2000, 1, 2), time.fromisoformat(str(value)))).time().isoformat()
    if pa.types.is_temporal(type_):
        moment = datetime.fromisoformat(str(value))
        return moment.date().isoformat() if pa.types.is_date(type_) else _in_utc(moment).isoformat() + "Z"
    if isinstance(value, bool) or "_" in str(value):
        raise ValueError(value)
    number = Decimal(str(value))
    return int(number) if abs(number) < 10**38 and number == int(number) else float(number)


def _in_utc(moment: datetime) -> datetime:
    return (moment.astimezone(UTC) if moment.tzinfo else moment).replace(tzinfo=None)
