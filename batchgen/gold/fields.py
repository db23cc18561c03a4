"""The fields of a job's answers: where each lies in the output, and what the schema says about it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from batchgen.gold.values import CellReader, item_nodes, member_nodes
from batchgen.grammar import AnswerFormat
from batchgen.grammar.schema.document import SchemaDocument
from batchgen.grammar.schema.reader import read_schema
from batchgen.grammar.schema.shapes import Array, Constants, SchemaNode, admits, constants
from batchgen.job.sections import QuestionSpec
from batchgen.job.spec import Job
from batchgen.questions.binding import load_formats

Path = tuple[str, ...]  # a column, then fields of structs


@dataclass(frozen=True, eq=False)
class AnswerField:
    path: Path
    type: pa.DataType
    question: str | None
    own_name: str  # as in the schema, without the job's `prefix`
    reader: CellReader
    labels: tuple[object, ...] | None = None  # what the value, or each item of a list, is chosen from
    nullable: bool = False
    is_set: bool = False  # a list whose order means nothing
    optional: bool = False  # an answer says null by leaving the field out

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def status(self) -> Path:
        return (*self.path[:-1], "_status")

    @property
    def confidence(self) -> Path:
        return (*self.path[:-1], "_confidence", self.path[-1])


def answer_fields(job: Job) -> list[AnswerField]:
    formats = load_formats(job)
    return [field for name, spec in job.asked.items() for field in _fields(job, name, spec, formats[name])]


def _fields(job: Job, name: str | None, spec: QuestionSpec, form: AnswerFormat) -> Iterator[AnswerField]:
    dialect = form.form.get("dialect", "javascript")
    root = None if form.json_schema is None else read_schema(SchemaDocument(form.json_schema, dialect))
    for field in form.fields:
        path = (job.prefix + field.name,) if name is None else (job.prefix + name, field.name)
        place = (path, field.type, name, field.name)
        if root is None:
            labels = None if isinstance(spec.choices, dict) else spec.choices or form.labels or None
            listed = [SchemaNode("", (Constants(tuple(map(_as_json, labels))),))] if labels else []
            nullable = None in (labels or ())
            yield AnswerField(*place, CellReader(field.type, listed, nullable), labels, nullable)
            continue
        nodes, optional = member_nodes([root], field.name) if form.is_record else ([root], False)
        if lists := [shape for node in nodes for shape in node.shapes if isinstance(shape, Array)]:
            labels = _labels(item_nodes(nodes))
            is_set = all(not each.first and (each.unique or _is_named(labels)) for each in lists)
        else:
            labels, is_set = _labels(nodes), False
        takes_null = any(admits(node, None) for node in nodes)
        nullable = takes_null or optional or admits(root, None)
        yield AnswerField(
            *place,
            CellReader(field.type, nodes, nullable),
            labels if is_set or not lists else None,
            nullable,
            is_set and pa.types.is_list(field.type),
            optional and not takes_null,
        )


def _labels(nodes: list[SchemaNode]) -> tuple[object, ...] | None:
    listed = [constants(node) for node in nodes]
    if not listed or None in listed:
        return None
    is_range = not all(isinstance(shape, Constants) for node in nodes for shape in node.shapes)
    texts = dict.fromkeys(text for texts in listed for text in texts or ())
    return None if is_range and len(texts) > 11 else tuple(map(json.loads, texts))  # a scale, such as 0 to 10


def _as_json(choice: object) -> str:
    """YAML may give a choice as a date."""
    return json.dumps(choice, ensure_ascii=False, default=str)


def _is_named(labels: tuple[object, ...] | None) -> bool:
    return labels is not None and all(isinstance(label, str) for label in labels)
