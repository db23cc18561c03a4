"""The fields of a job's answers: where each lies in the output, and what the schema says about it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from batchgen.grammar import AnswerFormat
from batchgen.grammar.schema.document import SchemaDocument
from batchgen.grammar.schema.reader import read_schema
from batchgen.grammar.schema.shapes import Array, Constants, Object, SchemaNode, admits, constants
from batchgen.io.arrow_types import is_text
from batchgen.job.spec import Job, QuestionSpec
from batchgen.quality.values import Spelling
from batchgen.questions.binding import load_formats

Path = tuple[str, ...]  # a column, then fields of structs


@dataclass(frozen=True)
class AnswerField:
    path: Path
    type: pa.DataType
    question: str | None
    own_name: str  # as in the schema, without the job's `prefix`
    labels: tuple[object, ...] | None = None  # what the value, or each item of a list, is chosen from
    nullable: bool = False
    is_set: bool = False  # a list whose order means nothing

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def status(self) -> Path:
        return (*self.path[:-1], "_status")

    @property
    def confidence(self) -> Path:
        return (*self.path[:-1], "_confidence", self.path[-1])

    def spelling(self, *, loose: bool = False) -> Spelling:
        may_be_empty = is_text(self.type) and (self.labels is None or "" in self.labels)
        return Spelling(self.type, self.is_set, loose, tuple(self.labels or ()), may_be_empty)


def answer_fields(job: Job) -> list[AnswerField]:
    formats = load_formats(job)
    return [field for name, spec in job.asked.items() for field in _fields(job, name, spec, formats[name])]


def _fields(job: Job, name: str | None, spec: QuestionSpec, form: AnswerFormat) -> Iterator[AnswerField]:
    root = None if form.json_schema is None else read_schema(SchemaDocument(form.json_schema))
    for field in form.fields:
        path = (job.prefix + field.name,) if name is None else (job.prefix + name, field.name)
        place = (path, field.type, name, field.name)
        if root is None:
            labels = spec.choices or form.labels or None
            yield AnswerField(*place, labels, nullable=None in (labels or ()))
            continue
        nodes, optional = _nodes_of(root, field.name)
        shapes = [shape for node in nodes for shape in node.shapes]
        if lists := [shape for shape in shapes if isinstance(shape, Array)]:
            labels = _labels([node for each in lists for node in (*each.first, each.rest) if node])
            is_set = all(not each.first and (each.unique or _is_named(labels)) for each in lists)
        else:
            labels, is_set = _labels(nodes), False
        nullable = optional or admits(root, None) or any(admits(node, None) for node in nodes)
        is_list = pa.types.is_list(field.type)
        yield AnswerField(*place, labels if is_set or not lists else None, nullable, is_set and is_list)


def _nodes_of(root: SchemaNode, name: str) -> tuple[list[SchemaNode], bool]:
    """What the schema allows for a column, and whether an answer may leave it out."""
    variants = [shape for shape in root.shapes if isinstance(shape, Object)]
    found = [each for shape in variants for each in shape.properties if each.name == name]
    if not found:
        return [root], False
    return [each.node for each in found], sum(each.required for each in found) < len(variants)


def _labels(nodes: list[SchemaNode]) -> tuple[object, ...] | None:
    listed = [constants(node) for node in nodes]
    if not listed or None in listed:
        return None
    is_range = not all(isinstance(shape, Constants) for node in nodes for shape in node.shapes)
    texts = dict.fromkeys(text for texts in listed for text in texts or ())
    return None if is_range and len(texts) > 11 else tuple(map(json.loads, texts))  # a scale, such as 0 to 10


def _is_named(labels: tuple[object, ...] | None) -> bool:
    return labels is not None and all(isinstance(label, str) for label in labels)
