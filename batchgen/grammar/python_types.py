"""Python types as answer formats: Pydantic models, dataclasses, enums, literals and Outlines types."""

import enum
import json
import typing
from typing import Any

from batchgen.errors import JobError
from batchgen.grammar.answer_format import AnswerFormat
from batchgen.grammar.json_answers.json_format import JsonFormat
from batchgen.grammar.text_formats import Choices, LarkText, RegexText


def from_type(kind: Any) -> AnswerFormat:
    if isinstance(kind, dict):
        return JsonFormat(kind)
    if isinstance(kind, enum.EnumMeta):
        return Choices([member.value for member in typing.cast("type[enum.Enum]", kind)])
    if typing.get_origin(kind) is typing.Literal:
        return Choices([getattr(value, "value", value) for value in typing.get_args(kind)])
    if any(parent.__module__.startswith("outlines.") for parent in type(kind).__mro__):
        return _from_outlines(kind)

    from pydantic import PydanticUserError

    from batchgen.grammar.typed_format import TypedFormat

    try:
        return TypedFormat(kind)
    except (PydanticUserError, TypeError, NameError, AttributeError) as error:
        reason = str(error).partition("\n")[0]
        raise JobError(
            f"schema: {kind!r:.80} has no JSON Schema: {reason:.200} "
            "Give a JSON Schema, a Pydantic model, a dataclass or an Outlines type"
        ) from error


def _from_outlines(term: Any) -> AnswerFormat:
    from outlines.types import dsl

    if isinstance(term, dsl.JsonSchema):
        return JsonFormat(json.loads(term.schema))
    if isinstance(term, dsl.CFG):
        return LarkText(term.definition)
    if isinstance(term, dsl.Choice) and all(isinstance(item, str | int | float) for item in term.items):
        return Choices(term.items)
    try:
        return RegexText(dsl.to_regex(term))
    except (TypeError, ValueError) as error:
        raise JobError(f"schema: this Outlines type has no regular expression: {error}") from error
