"""The ways to ask a server for an answer of some form. It refuses those that it does not know."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from batchgen.grammar import AnswerFormat
from batchgen.grammar.json_answers.json_format import JsonFormat
from batchgen.grammar.regex.patterns import parse_pattern
from batchgen.grammar.text_formats import Choices
from batchgen.server import schemas
from batchgen.server.patterns import portable_pattern
from batchgen.server.schemas import Detail, Schema


@dataclass(frozen=True)
class RequestForm:
    name: str  # for the log
    body: dict[str, Any] = field(default_factory=dict)  # what it adds to a request
    wraps: bool = False  # whether the answer is the one property of an object
    labels: dict[str, list[str]] = field(default_factory=dict)  # each listed property's values, as JSON
    per_row: bool = False  # whether it lists one row's own choices


_NONE = RequestForm("no constraint")
_ALL_VALUES: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}


def constraints(form: AnswerFormat) -> list[RequestForm]:
    """From the tightest to none at all."""
    if isinstance(form, JsonFormat):
        return [*_for_schema(form), _NONE]
    if isinstance(form, Choices):
        return [_among(form.texts), _NONE]
    if form.listed is not None:
        return of_row(())
    if (regex := form.form.get("regex")) is not None:
        pattern = portable_pattern(parse_pattern(regex, search=False, dialect="python").required[0])
        return [_schema("the regex", schemas.wrapped({"type": "string", "pattern": pattern})), _NONE]
    if (grammar := form.form.get("grammar")) is not None:
        return [RequestForm("the grammar", {"structured_outputs": {"grammar": grammar}}), _NONE]  # vLLM's
    return [_NONE]


def of_row(choices: Sequence[str]) -> list[RequestForm]:
    """For a row that has its own choices."""
    return [replace(_among(choices), per_row=True), _NONE]


def _among(choices: Sequence[str]) -> RequestForm:
    return _schema("the choices", schemas.wrapped({"type": "string", "enum": list(choices)}))


def _for_schema(form: JsonFormat) -> list[RequestForm]:
    root, found = form.root, list[RequestForm]()
    wraps, names = schemas.needs_wrapper(root), ("types", "types and bounds", "keywords")
    for strict in (True, False) if schemas.can_be_strict(root) else (False,):
        for detail in reversed(Detail):
            name = f"the schema's {names[detail]}{'' if strict else ', not strictly'}"
            constraint = _schema(name, schemas.portable_schema(root, detail, strict=strict), wraps, strict)
            if all(constraint.body != earlier.body for earlier in found):
                found.append(constraint)
    return (
        found if wraps else [*found, RequestForm("JSON mode", {"response_format": {"type": "json_object"}})]
    )


def _schema(name: str, schema: Schema, wraps: bool = True, strict: bool = True) -> RequestForm:
    described = {"name": "answer", "schema": schema, "strict": strict}
    labels = {key: values for key, member in schema["properties"].items() if (values := _labels(member))}
    body = {"response_format": {"type": "json_schema", "json_schema": described}}
    return RequestForm(name, body, wraps, labels)


def _labels(schema: Schema) -> list[str]:
    values: list[Any] = []
    for option in schema.get("anyOf", [schema]):
        listed = option.get("enum") or _ALL_VALUES.get(option.get("type"))
        if listed is None:
            return []
        values += listed
    return [json.dumps(value, ensure_ascii=False) for value in values]
