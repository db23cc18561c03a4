"""Turns a cell, as any source gives it, into the JSON value that an answer would hold."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Any

import pyarrow as pa

from batchgen.gold.floats import is_narrow, shortest
from batchgen.gold.labels import LabelSpellings
from batchgen.gold.printed import as_list, as_record, parse
from batchgen.gold.scalars import as_text, in_utc, read_moment, read_number, read_time, read_truth
from batchgen.grammar.schema.numbers import Numbers
from batchgen.grammar.schema.shapes import Array, Constants, Object, SchemaNode, Shape, Text, admits
from batchgen.io.arrow_types import is_text
from batchgen.io.columns import match_name

_SHOWN_LABELS = 12


@dataclass(frozen=True)
class CellReader:
    """Reads values of one Arrow type. It leaves bounds, lengths and patterns to the schema's validator."""

    type: pa.DataType
    nodes: Sequence[SchemaNode] = ()  # what the schema allows here, if that is known
    may_be_null: bool = False  # whether the text `null` is null
    lenient: bool = False  # whether a part that cannot be read keeps its text, in place of a ValueError
    is_answer: bool = False  # the model's "null" in quotes is text, however deep it lies

    def __call__(self, cell: Any) -> Any:
        value = cell.decode(errors="replace") if isinstance(cell, bytes) else cell
        value = value.strip() if isinstance(value, str) else value
        if is_blank(value):
            return "" if value == "" and self.takes_empty_text else None
        if self._labels and (label := self._labels.match(value)) is not None:
            return label
        if self.may_be_null and not self.is_answer and self._says_null(value):
            return None
        try:
            return self._read(value)
        except (ValueError, OverflowError, RecursionError) as error:
            if self.lenient:
                return as_text(value)
            if type(error) is ValueError:
                raise
            raise ValueError("the value is too large, or is nested too deeply") from error

    @cached_property
    def takes_empty_text(self) -> bool:
        is_free = not self.nodes or any(isinstance(shape, Text) for shape in self._shapes)
        return is_text(self.type) and (is_free or self._admits(""))

    def _read(self, value: Any) -> Any:
        if pa.types.is_list(self.type):
            return [self.item(item) for item in as_list(value)]
        if pa.types.is_struct(self.type):
            return self._record(value)
        if self._holds_json:
            value = self._json(value)
            if self._labels and (label := self._labels.match(value)) is not None:
                return label
        if self._has_only_labels and self._labels and not self.lenient and self.type != pa.bool_():
            texts = self._labels.texts
            listed = ", ".join(texts[:_SHOWN_LABELS]) + ", ..." * (len(texts) > _SHOWN_LABELS)
            raise _not(value, f"one of {listed}")
        if is_text(self.type):
            return value if self._holds_json else as_text(value)
        return self._scalar(as_text(value))

    def _scalar(self, text: str) -> Any:
        type_ = self.type
        if pa.types.is_boolean(type_):
            if (truth := read_truth(text)) is None:
                raise _not(text, "true or false")
            return truth
        if pa.types.is_time(type_):
            if (clock := read_time(text)) is None:
                raise _not(text, "a time of day, such as 09:30")
            return f"{clock.isoformat()}Z"
        if pa.types.is_temporal(type_):
            if (moment := read_moment(text)) is None:
                raise _not(text, "a date with its year first, such as 2026-01-31")
            return moment.date().isoformat() if pa.types.is_date(type_) else f"{in_utc(moment).isoformat()}Z"
        if (number := read_number(text)) is None:
            raise _not(text, "a number with a decimal point and no separators or units")
        return self._number(number)

    def _number(self, number: Decimal) -> Any:
        if pa.types.is_decimal(self.type):
            is_quoted = self.nodes and not any(isinstance(shape, Numbers) for shape in self._shapes)
            return as_text(number) if is_quoted and not self.lenient else number
        if is_narrow(self.type):
            number = Decimal(str(shortest(float(number), self.type)))
        if abs(number) < 10**38 and number == int(number):
            return int(number)
        if pa.types.is_integer(self.type) and not self.lenient:
            raise _not(number, "a whole number")
        if abs(float(number)) == float("inf"):
            raise OverflowError
        return float(number)

    def _record(self, value: object) -> dict[str, Any]:
        given = as_record(value)
        keys = {name: match_name(list(given), name) for name in self._members}
        strays = [key for key in given if key not in keys.values() and not is_blank(given[key])]
        # Beside a missing member, a key that is not known may be that one, misspelt.
        if strays and (not any(keys.values()) if self.lenient else None in keys.values()):
            raise ValueError(f"the record has the key `{strays[0][:60]}`. Its keys are {', '.join(keys)}")
        record = {}
        for name, read in self._members.items():
            try:
                member = None if (key := keys[name]) is None else read(given[key])
            except ValueError as error:
                raise ValueError(f"in `{name}`, {error}") from None
            if member is not None or read._admits(None):
                record[name] = member
        return record

    def _json(self, value: Any) -> Any:
        """For a column that holds JSON text, since its values have no one type."""
        if isinstance(value, str):
            with suppress(ValueError):
                parsed = _plain(parse(value))
                if self._admits(parsed) or not self._admits(value):
                    return parsed
            return value
        return plain if self._admits(plain := _plain(value)) else _plain(value, nulls=False)

    def _says_null(self, value: object) -> bool:
        """`None` is an ordinary word in free text."""
        words = ("null",) if self.takes_empty_text else ("null", "none", "nan")
        return isinstance(value, str) and value.lower() in words

    def _admits(self, value: object) -> bool:
        return any(admits(node, value) for node in self.nodes)

    def _inner(self, type_: pa.DataType, nodes: list[SchemaNode], *, optional: bool = False) -> "CellReader":
        may_be_null = optional or any(admits(node, None) for node in nodes)
        return replace(self, type=type_, nodes=nodes, may_be_null=may_be_null)

    @cached_property
    def item(self) -> "CellReader":
        return self._inner(self.type.value_type, item_nodes(self.nodes))

    @cached_property
    def _members(self) -> dict[str, "CellReader"]:
        found = {each: member_nodes(self.nodes, each.name) for each in self.type}
        return {
            f.name: self._inner(f.type, nodes, optional=optional) for f, (nodes, optional) in found.items()
        }

    @cached_property
    def _shapes(self) -> list[Shape]:
        return [shape for node in self.nodes for shape in node.shapes]

    @cached_property
    def _listed(self) -> list[object]:
        texts = [text for shape in self._shapes if isinstance(shape, Constants) for text in shape.texts]
        return [json.loads(text) for text in dict.fromkeys(texts) if text != "null"]

    @cached_property
    def _labels(self) -> LabelSpellings | None:
        return LabelSpellings(self._listed) if self._listed else None

    @cached_property
    def _has_only_labels(self) -> bool:
        return all(isinstance(shape, Constants) for shape in self._shapes)

    @cached_property
    def _holds_json(self) -> bool:
        return is_text(self.type) and (
            any(node.arrow == "json" for node in self.nodes)
            or not all(isinstance(shape, Text | Constants) for shape in self._shapes)
            or not all(isinstance(label, str) for label in self._listed)
        )


def is_blank(cell: object) -> bool:
    """NaN is pandas' NULL."""
    return cell is None or cell != cell or (isinstance(cell, str | bytes) and not cell.strip())


def item_nodes(nodes: Sequence[SchemaNode]) -> list[SchemaNode]:
    lists = [shape for node in nodes for shape in node.shapes if isinstance(shape, Array)]
    return [node for each in lists for node in (*each.first, each.rest) if node]


def member_nodes(nodes: Sequence[SchemaNode], name: str) -> tuple[list[SchemaNode], bool]:
    """What the schema allows for a member, and whether an answer may leave it out."""
    variants = [shape for node in nodes for shape in node.shapes if isinstance(shape, Object)]
    found = [each for shape in variants for each in shape.properties if each.name == name]
    return [each.node for each in found], sum(each.required for each in found) < len(variants)


def _plain(value: Any, *, nulls: bool = True) -> Any:
    """In JSON's own types. An Arrow struct has a NULL for each member that its row lacks."""
    if isinstance(value, dict):
        members = sorted(value.items(), key=lambda member: str(member[0]))
        return {str(k): _plain(v, nulls=nulls) for k, v in members if nulls or v is not None}
    if isinstance(value, list | tuple):
        return [_plain(item, nulls=nulls) for item in value]
    if is_blank(value) and not isinstance(value, str):
        return None
    if isinstance(value, Decimal | float):
        return int(value) if -1e38 < value < 1e38 and value == int(value) else float(as_text(value))
    return value if isinstance(value, str | int) else str(value)


def _not(value: object, kind: str) -> ValueError:
    return ValueError(f"{as_text(value)[:60]!r} is not {kind}")
