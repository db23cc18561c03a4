"""Answers of a Python type, which has the last word on what is valid and on what the columns hold."""

import dataclasses
import json
import typing
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, time
from decimal import Decimal
from enum import Enum
from functools import reduce
from operator import or_
from types import UnionType
from typing import Any

import pyarrow as pa
import typing_extensions
from pydantic import BaseModel, RootModel, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import to_jsonable_python

from batchgen.errors import JobError
from batchgen.grammar.json_answers.columns import Columns
from batchgen.grammar.json_answers.json_format import JsonFormat
from batchgen.grammar.regex.spelling import Dialect
from batchgen.grammar.schema.arrow_names import named_type
from batchgen.grammar.schema.document import SchemaDocument
from batchgen.grammar.schema.reader import read_schema
from batchgen.grammar.schema.string_formats import LOCAL_DATE_TIME

_MOST_FAULTS = 3
_DIALECT: Dialect = "rust"  # of the engine that Pydantic matches patterns with


class TypedFormat(JsonFormat):
    has_objections = True

    def __init__(self, kind: Any) -> None:
        self._adapter: TypeAdapter[Any] = TypeAdapter(_for_pydantic(kind, {}))
        super().__init__(self._adapter.json_schema(schema_generator=_AnswerSchema), _DIALECT)
        self._typed = self._columns
        if (stored := self._adapter.json_schema(schema_generator=_ColumnSchema)) != self.json_schema:
            self._typed = Columns(read_schema(SchemaDocument(stored, _DIALECT)))
        self.fields = self._typed.fields

    def objection(self, text: str) -> str | None:
        try:
            self._adapter.validate_json(text)
        except ValidationError as error:
            faults = error.errors(include_url=False)[:_MOST_FAULTS]
            places = (".".join(map(str, fault["loc"])) for fault in faults)
            reasons = (fault["msg"].removeprefix("Value error, ") for fault in faults)
            return "; ".join(f"{at}: {why}" if at else why for at, why in zip(places, reasons, strict=True))
        return None

    def render_example(self, value: object) -> str:
        try:
            return super().render_example(value)
        except (
            JobError
        ) as error:  # the type takes more spellings than its schema, such as a time with no zone
            try:
                return super().render_example(_as_json(self._adapter.validate_python(value)))
            except ValidationError:
                raise error from None

    def to_columns(self, texts: Sequence[str | None]) -> list[pa.Array]:
        rows = [None if text is None else self._validated(text) for text in texts]
        try:
            return self._typed.arrays(rows)
        except (ValueError, TypeError, AttributeError, ArithmeticError, pa.ArrowException):
            # A validator has given a value of another type than it declares, so that row stays as written.
            if len(texts) == 1:
                return self._typed.arrays(texts)
            return [
                pa.concat_arrays(parts) for parts in zip(*(self.to_columns([t]) for t in texts), strict=True)
            ]

    def _validated(self, text: str) -> str:
        with suppress(ValidationError):  # a row with only some of its fields, from its labels
            return json.dumps(_as_json(self._adapter.validate_json(text)))
        return text


class _AnswerSchema(GenerateJsonSchema):
    """JSON Schema's times have a zone, which a naive type would refuse in every answer."""

    def datetime_schema(self, schema: Any) -> JsonSchemaValue:
        naive = {"type": "string", "pattern": f"^{LOCAL_DATE_TIME}$"}
        return naive if schema.get("tz_constraint") == "naive" else super().datetime_schema(schema)


class _ColumnSchema(GenerateJsonSchema):
    """A Decimal may be written as a number or as text, but it is one kind of value."""

    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        name = f"decimal({schema.get('max_digits')},{schema.get('decimal_places')})"
        return {"type": "string"} | ({"x-arrow": name} if named_type(name) else {})


def _as_json(value: Any) -> Any:
    """A validated value under its schema's names. A dump would use the serializers' names and spellings."""
    if isinstance(value, RootModel):
        return _as_json(value.root)
    if isinstance(value, BaseModel) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        declared = (
            getattr(type(value), "__pydantic_fields__", None) or vars(type(value))["__dataclass_fields__"]
        )
        members = {_schema_name(name, field): getattr(value, name, None) for name, field in declared.items()}
        return _as_json(members | (getattr(value, "model_extra", None) or {}))
    if isinstance(value, Mapping):
        return {str(_as_json(key)): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = [_as_json(item) for item in value]
        return sorted(items, key=json.dumps) if isinstance(value, set | frozenset) else items
    if isinstance(value, Enum):
        return _as_json(value.value)
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, datetime | time) and value.tzinfo is None:
        value = value.replace(tzinfo=UTC)
    if hasattr(value, "get_secret_value"):
        value = value.get_secret_value()
    return to_jsonable_python(value, fallback=str)


def _schema_name(name: str, field: Any) -> str:
    alias = getattr(field, "validation_alias", None)
    choices = getattr(alias, "choices", [alias])
    return next((choice for choice in choices if isinstance(choice, str)), name)


def _for_pydantic(kind: Any, made: dict[Any, Any]) -> Any:
    """Before Python 3.12, Pydantic takes a TypedDict only from typing_extensions."""
    if typing.is_typeddict(kind):
        if kind not in made:
            made[kind] = twin = typing_extensions.TypedDict(kind.__name__, {})  # type: ignore[operator]
            hints = typing.get_type_hints(kind, include_extras=True)
            twin.__annotations__.update({name: _for_pydantic(hint, made) for name, hint in hints.items()})
            for name in ("__doc__", "__module__", "__total__", "__required_keys__", "__optional_keys__"):
                setattr(twin, name, getattr(kind, name))
        return made[kind]
    origin, given = typing.get_origin(kind), typing.get_args(kind)
    arguments = tuple(_for_pydantic(argument, made) for argument in given)
    if all(new is old for new, old in zip(arguments, given, strict=True)):
        return kind
    return (
        reduce(or_, arguments)
        if origin is UnionType
        else origin[arguments if arguments[1:] else arguments[0]]
    )
