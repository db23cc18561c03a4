"""Python types as answer formats: Pydantic models, dataclasses, enums, literals and Outlines types."""

import enum
import importlib
import json
import sys
import typing
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

from batchgen.errors import JobError
from batchgen.grammar.answer_format import AnswerFormat
from batchgen.grammar.json_answers.json_format import JsonFormat
from batchgen.grammar.text_formats import Choices, LarkText, RegexText


def import_type(reference: str, base: Path) -> AnswerFormat:
    """The format of `module:Name`, where a module beside the job file comes before an installed one."""
    module_name, _, name = reference.partition(":")
    folder = str(base.resolve())
    top = module_name.partition(".")[0]
    importlib.invalidate_caches()
    local = PathFinder.find_spec(top, [folder])
    is_local = local is not None and local.origin is not None
    # Two jobs in one process may each have a `models.py`, so a local module is only lent its name.
    hidden = _take_modules(top) if is_local else {}
    sys.path.insert(0, folder)
    try:
        try:
            if local and local.loader and is_local:
                sys.modules[top] = module_from_spec(local)
                local.loader.exec_module(sys.modules[top])
            found: Any = importlib.import_module(module_name)
        except (Exception, SystemExit) as error:  # the user's own code runs here
            raise JobError(
                f"schema: cannot import `{module_name}`: {type(error).__name__}: {error}. "
                f"It should be a working module in {folder}, or an installed one"
            ) from error
        for part in name.split("."):
            if not hasattr(found, part):
                raise JobError(f"schema: the module `{module_name}` has no `{name}`. Check the spelling")
            found = getattr(found, part)
        return from_type(found)
    finally:
        sys.path.remove(folder)
        if is_local:
            _take_modules(top)
            sys.modules.update(hidden)


def from_type(kind: Any) -> AnswerFormat:
    if isinstance(kind, dict):
        return JsonFormat(kind)
    if isinstance(kind, enum.EnumMeta):
        return Choices([member.value for member in typing.cast("type[enum.Enum]", kind)])
    if typing.get_origin(kind) is typing.Literal:
        return Choices([getattr(value, "value", value) for value in typing.get_args(kind)])
    if any(parent.__module__.startswith("outlines.") for parent in type(kind).__mro__):
        return _from_outlines(kind)

    from pydantic import PydanticUserError, TypeAdapter

    try:
        schema = TypeAdapter(kind).json_schema()
    except (PydanticUserError, TypeError, NameError, AttributeError) as error:
        reason = str(error).partition("\n")[0]
        raise JobError(
            f"schema: {kind!r:.80} has no JSON Schema: {reason:.200} "
            "Give a JSON Schema, a Pydantic model, a dataclass or an Outlines type"
        ) from error
    return JsonFormat(schema)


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


def _take_modules(top: str) -> dict[str, Any]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == top}
