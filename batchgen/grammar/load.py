"""From what a job says to an answer format."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from batchgen.errors import JobError
from batchgen.grammar.answer_format import AnswerFormat
from batchgen.grammar.json_answers.json_format import JsonFormat
from batchgen.grammar.limits import MAX_SCHEMA_DEPTH, MAX_SOURCE_BYTES
from batchgen.grammar.python_types import from_type
from batchgen.grammar.regex.spelling import Dialect
from batchgen.grammar.row_choices import RowChoices
from batchgen.grammar.text_formats import Choices, FreeText, LarkText, RegexText
from batchgen.grammar.user_code import REFERENCE, imported
from batchgen.text.encoding import read_text
from batchgen.text.yamlfile import read_yaml


def load_format(
    *,
    schema: object = None,
    choices: Sequence[object] | Mapping[str, str] | None = None,
    listed: str | None = None,
    regex: str | None = None,
    grammar: str | None = None,
    base: Path,
    dialect: Dialect = "javascript",
) -> AnswerFormat:
    """At most one form is given, and none means free text. Paths and modules are looked up in `base`.

    `dialect` is that of the patterns in a schema that is given as a value.
    """
    if listed is not None or isinstance(choices, Mapping):
        return RowChoices(choices["column"] if isinstance(choices, Mapping) else str(listed))
    if choices is not None:
        return Choices(choices)
    if regex is not None:
        return RegexText(regex)
    if grammar is not None:
        is_path = "\n" not in grammar and grammar.lower().endswith((".lark", ".gbnf"))
        return LarkText(read_text(base / grammar, MAX_SOURCE_BYTES) if is_path else grammar)
    if schema is None:
        return FreeText()
    if isinstance(schema, dict | bool | list) or type(schema) in (int, float):
        return JsonFormat(schema, dialect)
    if isinstance(schema, str | Path):
        return _from_text(str(schema), base)
    return from_type(schema)


def _from_text(text: str, base: Path) -> AnswerFormat:
    if text.lstrip().startswith("{"):
        return JsonFormat(_parse_json(text, "the text"))
    if text.lower().endswith(".json"):
        return JsonFormat(_parse_json(read_text(base / text, MAX_SOURCE_BYTES), str(base / text)))
    if text.lower().endswith((".yaml", ".yml")):
        return JsonFormat(read_yaml(base / text).value)
    if REFERENCE.fullmatch(text):
        with imported(text, base, "schema") as kind:
            return from_type(kind)
    raise JobError(f"schema: {text[:80]!r} is not a JSON Schema, a .json or .yaml file, or `module:Name`")


def _parse_json(text: str, name: str) -> object:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for key, value in pairs:
            if key in members and members[key] != value:
                raise JobError(f"schema: {name} gives `{key}` two different values in one object. Keep one")
            members[key] = value
        return members

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        found = repr(rest[:20]) if (rest := text[error.pos :].partition("\n")[0]) else "the end"
        raise JobError(
            f"schema: {name}, line {error.lineno}: not valid JSON: {error.msg}, but found {found}. "
            "JSON has no comments, and no comma before a closing bracket"
        ) from error
    except ValueError as error:
        raise JobError(f"schema: {name} holds a number with too many digits") from error
    except RecursionError as error:
        raise JobError(f"schema: {name} is nested deeper than the limit of {MAX_SCHEMA_DEPTH}") from error
