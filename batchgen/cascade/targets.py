"""The questions that a student can learn: those whose fields all have a closed set of values."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from batchgen.gold.fields import AnswerField, answer_fields
from batchgen.gold.values import member_nodes
from batchgen.grammar import AnswerFormat
from batchgen.grammar.schema.document import SchemaDocument
from batchgen.grammar.schema.numbers import Numbers
from batchgen.grammar.schema.reader import read_schema
from batchgen.grammar.schema.shapes import Array, Constants, Object, Shape, reachable, to_json
from batchgen.job.spec import Job
from batchgen.questions.binding import Formats
from batchgen.questions.prompter import Label

Values = Mapping[str, Any]  # by field. One that is missing is not known, and one that is left out is None


@dataclass(frozen=True, eq=False)
class Target:
    """Turns one question's answers into their fields' values, and back."""

    format: AnswerFormat
    fields: Sequence[AnswerField]

    def values(self, text: str) -> Values:
        value: Any = text if self.format.json_schema is None else json.loads(text)
        if not self.format.is_record:
            return {self.fields[0].own_name: value}
        return {field.own_name: (value or {}).get(field.own_name) for field in self.fields}

    def label_values(self, label: Label) -> Values:
        return self.values(label.text) if label.whole else dict(json.loads(label.text))

    def text(self, values: Values) -> str | None:
        """None when the values are not valid together."""
        value = values[self.fields[0].own_name]
        if self.format.json_schema is None:
            return str(value)
        if self.format.is_record:
            optional = {field.own_name for field in self.fields if field.optional}
            value = {name: each for name, each in values.items() if each is not None or name not in optional}
        texts = [to_json(value), *["null"] * all(each is None for each in values.values())]
        return next((text for text in texts if not self.format.problem(text)), None)

    def agree(self, one: str | None, other: str | None) -> bool:
        """Whether two answers are equal in every field. A failure equals nothing."""
        if one is None or other is None:
            return False
        return one == other or to_json(self.values(one)) == to_json(self.values(other))


def find_targets(job: Job, formats: Formats) -> list[Target | None]:
    """One for each question, or None for an open one. Raises when the cascade could not do its work."""
    fields, targets, first_open = answer_fields(job), list[Target | None](), None
    for name, answer_format in formats.items():
        own = [field for field in fields if field.question == name]
        found = next((field for field in own if not _is_closed(field, answer_format)), None)
        targets.append(None if found else Target(answer_format, own))
        first_open = first_open or found
    if first_open and (job.taught_by_labels or not any(targets)):
        raise job.error(
            ("cascade",),
            f"the field `{first_open.name}` has no closed set of values, so a student cannot learn it. A "
            "student takes labels, booleans, small integer ranges, null and lists of labels. Remove "
            "`cascade` or that field, or train a small model for the job with `batchgen tune`.",
        )
    return targets


def _is_closed(field: AnswerField, answer_format: AnswerFormat) -> bool:
    if answer_format.json_schema is None:
        return "choices" in answer_format.form
    root = read_schema(SchemaDocument(answer_format.json_schema))
    nodes = member_nodes([root], field.own_name)[0] if answer_format.is_record else [root]
    return all(_is_listed(shape) for node in nodes for inner in reachable(node) for shape in inner.shapes)


def _is_listed(shape: Shape) -> bool:
    if isinstance(shape, Numbers):
        return shape.few_integers() is not None
    return isinstance(shape, Constants | Array) or (isinstance(shape, Object) and not shape.extras)
