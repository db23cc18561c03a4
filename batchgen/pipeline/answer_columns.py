"""The columns that answers become: typed fields, then the status columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchgen.grammar import AnswerFormat
from batchgen.job.sections import QuestionSpec
from batchgen.job.spec import Job
from batchgen.learning.merging import LABEL, MODEL, STUDENT, merge_labels
from batchgen.pipeline.spans import SPANS, joined_spans, spans_of
from batchgen.questions.checks import Row

STATUSES = ("ok", "truncated", "skipped", "error")  # from best to worst

_STATUS = pa.field("_status", pa.string())
_ERROR = pa.field("_error", pa.string())
_FILLED = pa.field("_filled", pa.list_(pa.string()))
_THINKING = pa.field("_thinking", pa.string())
_SOURCE = pa.field("_source", pa.string())
STATUS_COLUMNS = ("_status", "_error", "_filled", "_thinking", "_confidence")


@dataclass(frozen=True)
class _Part:
    """One question's columns."""

    format: AnswerFormat
    spec: QuestionSpec
    prefix: str

    @cached_property
    def fields(self) -> list[pa.Field]:
        own = [field.with_name(self.prefix + field.name) for field in self.format.fields]
        fields = [*own, _STATUS, _ERROR, _FILLED, *[SPANS] * bool(self.format.quoted)]
        fields += [_THINKING] * bool(self.spec.thinking)
        if self.spec.confidence:
            fields.append(pa.field("_confidence", pa.struct([(each.name, pa.float64()) for each in own])))
        return fields

    def arrays(self, answers: pa.RecordBatch, rows: Sequence[Row]) -> list[pa.Array]:
        arrays = self.format.to_columns(answers["text"].to_pylist())
        arrays += [answers["status"].cast(_STATUS.type), answers["error"].cast(_ERROR.type)]
        arrays.append(_filled(answers["filled"], self.prefix))
        if self.format.quoted and SPANS.name in answers.schema.names:  # those of pieces bring their own
            arrays.append(answers[SPANS.name])
        elif self.format.quoted:
            arrays.append(spans_of(self.format, answers["text"].to_pylist(), rows))
        if self.spec.thinking:
            arrays.append(answers["thinking"].cast(_THINKING.type))
        if self.spec.confidence:
            lists, fields = answers["confidence"], list(self.fields[-1].type)
            each = [pc.list_element(lists, number).cast(pa.float64()) for number in range(len(fields))]
            arrays.append(pa.StructArray.from_arrays(each, fields=fields, mask=answers["text"].is_null()))
        return arrays


class AnswerColumns:
    """Without `questions`, the one question's columns. With them, a struct for each, then the status."""

    def __init__(self, job: Job, formats: Mapping[str | None, AnswerFormat]) -> None:
        self._names = [job.prefix + name for name in job.questions or ()]
        self._parts = [
            _Part(formats[name], spec, job.prefix if name is None else "") for name, spec in job.asked.items()
        ]
        self.slots_per_row = len(self._parts)
        self.quoted = list(dict.fromkeys(name for part in self._parts for name in part.format.quoted))
        self._quoting = [n for n, part in enumerate(self._parts) if part.format.quoted]
        self._questions = list(job.questions or ())
        self.fields = self._parts[0].fields
        if self._names:
            structs = (pa.struct(part.fields) for part in self._parts)
            self.fields = [*map(pa.field, self._names, structs), _STATUS, _ERROR, _FILLED]
            self.fields += [SPANS] * bool(self.quoted)
        self._has_source = bool(job.labels or job.cascade)
        self.fields = [*self.fields, *[_SOURCE] * self._has_source]
        for name, part in zip(job.questions or (), self._parts, strict=False):
            if clash := first_clash([field.name for field in part.fields]):
                problem = f"its field `{clash[0]}` clashes with `{clash[1]}`. Rename the field."
                raise job.error(("questions", name), problem)

    def settled(self, answers: pa.RecordBatch) -> pa.RecordBatch:
        """With labels in their places. It has `slots_per_row` entries for each row."""
        return merge_labels(answers, [part.format for part in self._parts])

    def sources(self, answers: pa.RecordBatch) -> pa.Array:
        """Each row's `_source`: `label` if any field is, then `student` likewise. A skipped row has none."""
        ranks = (severity(answers["status"]) != STATUSES.index("skipped")).astype(np.int8)
        if "by_student" in answers.schema.names:  # a SQL function has no student
            ranks[answers["by_student"].to_numpy(zero_copy_only=False)] = 2
        ranks[answers["label"].is_valid().to_numpy(zero_copy_only=False)] = 3
        return pa.array([None, MODEL, STUDENT, LABEL]).take(ranks.reshape(-1, self.slots_per_row).max(axis=1))

    def arrays(self, answers: pa.RecordBatch, rows: Sequence[Row] = ()) -> list[pa.Array]:
        """`answers` are `settled`. `rows` has the `quoted` cells of each output row, if there are any."""
        return self._answers(answers, rows) + ([self.sources(answers)] if self._has_source else [])

    def _answers(self, answers: pa.RecordBatch, rows: Sequence[Row]) -> list[pa.Array]:
        if not self._names:
            return self._parts[0].arrays(answers, rows)
        step = self.slots_per_row
        each = [answers.take(np.arange(first, answers.num_rows, step)) for first in range(step)]
        structs = [
            pa.StructArray.from_arrays(part.arrays(own, rows), fields=part.fields)
            for part, own in zip(self._parts, each, strict=True)
        ]
        worst = severity(answers["status"]).reshape(-1, step).max(axis=1)
        errors: list[str | None] = [None] * len(worst)
        filled: list[list[str] | None] = [None] * len(worst)
        for row in map(int, worst.nonzero()[0]):
            found = list(zip(self._names, answers.slice(row * step, step).to_pylist(), strict=True))
            errors[row] = "; ".join(f"{name}: {own['error']}" for name, own in found if own["error"])
            filled[row] = [f"{name}.{field}" for name, own in found for field in own["filled"]] or None
        status = pa.array(STATUSES).take(worst)
        arrays = [*structs, status, pa.array(errors, _ERROR.type), pa.array(filled, _FILLED.type)]
        spans = [(self._questions[n], structs[n].field(SPANS.name)) for n in self._quoting]
        return [*arrays, joined_spans(spans)] if spans else arrays


def severity(statuses: pa.Array) -> np.ndarray:
    """Each status as its index in STATUSES."""
    numbers: np.ndarray = pc.index_in(statuses, pa.array(STATUSES)).to_numpy()
    return numbers


def first_clash(names: Sequence[str]) -> tuple[str, str] | None:
    """Two names that SQL, which ignores letter case, cannot tell apart."""
    seen: dict[str, str] = {}
    for name in names:
        if name.lower() in seen:
            return seen[name.lower()], name
        seen[name.lower()] = name
    return None


def _filled(lists: pa.Array, prefix: str) -> pa.Array:
    if len(lists.flatten()) == 0:
        return pa.nulls(len(lists), _FILLED.type)
    return pa.array([[prefix + name for name in names] or None for names in lists.to_pylist()], _FILLED.type)
