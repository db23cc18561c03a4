"""Words pydantic's findings about a job for the person who wrote it."""

from collections.abc import Callable
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from batchgen.text.suggestions import suggest
from batchgen.text.yamlfile import Location

MOST_SHOWN = 8
_KINDS = {"string_type": "text", "dict_type": "a mapping", "model_type": "a mapping", "tuple_type": "a list"}


def explain(error: ValidationError, root: type[BaseModel], where: Callable[[Location], str]) -> str:
    # A misspelt key also shows up as a missing one, so it comes first.
    problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    return "\n".join(
        f"{where(problem['loc'])}: {_describe(problem, root)}" for problem in problems[:MOST_SHOWN]
    )


def _describe(problem: ErrorDetails, root: type[BaseModel]) -> str:
    location, kind = problem["loc"], problem["type"]
    key = ".".join(map(str, location))
    if kind == "extra_forbidden":
        return f"unknown key `{key}`. {suggest(str(location[-1]), _keys_at(root, location[:-1]), 'keys')}"
    if kind == "missing":
        return f"`{key}` is missing. Add it."
    if kind == "value_error":
        message = problem["msg"].removeprefix("Value error, ").rstrip(".")
    else:
        expected = f"should be {_KINDS[kind]}" if kind in _KINDS else problem["msg"].removeprefix("Input ")
        message = f"{expected}, not {repr(problem['input'])[:60]}"
    return f"{key}: {message}." if key else f"{message}."


def _keys_at(model: type[BaseModel], location: Location) -> list[str]:
    # A step that is no key is a list's index or a question's name.
    for step in location:
        if field := model.model_fields.get(str(step)):
            model = _model_in(field.annotation) or model
    return [field.alias or name for name, field in model.model_fields.items()]


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)
