"""Reads a job's `labels`: for each question, the right values of the rows that have any."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.gold.columns import BLANK, GoldColumn
from batchgen.gold.floats import read_cells
from batchgen.gold.scalars import answer_json
from batchgen.grammar import AnswerFormat
from batchgen.grammar.json_answers.json_format import JsonFormat
from batchgen.io.columns import match_name
from batchgen.io.sources.source import Source
from batchgen.job.spec import LabelsSpec
from batchgen.learning.embedder import digest
from batchgen.prompts.cells import read_column, to_text
from batchgen.questions.checks import Row
from batchgen.questions.prompter import Label

_NAMED_ROWS = 8
_UNCASTABLE = (pa.ArrowException, ValueError, TypeError, OverflowError)


@dataclass(slots=True)
class LabelledRow:
    number: int  # in the labels' table, from 1
    cells: Row  # those by which it is matched, in the input's types
    values: Mapping[str, Any]  # by field
    label: Label


def identity(row: Row, columns: Sequence[str]) -> bytes:
    """The same for rows with the same values. As in a CSV file, NULL and empty text are alike."""
    return digest(json.dumps([to_text(row[column]).replace("\r\n", "\n") for column in columns]))


class LabelReader:
    """`matched` are the input's columns by which a label finds its rows."""

    def __init__(
        self,
        spec: LabelsSpec,
        source: Source,
        answer_format: AnswerFormat,
        gold: Sequence[GoldColumn],
        matched: pa.Schema,
    ) -> None:
        names = source.schema.names
        self._source = source
        self._format = answer_format
        self._gold = gold
        self._matched = {field: match_name(names, field.name) or field.name for field in matched}
        is_output = "_status" in names
        self._statuses = [name for name in ("_status", "_filled") if name in names and not spec.prefix]
        # In a copy of an output with corrections typed into it, a blank is a cell that needed none.
        self._skip_null = is_output and bool(spec.prefix) if spec.skip_null is None else spec.skip_null
        self._labels: dict[str, Label] = {}  # most tables have few distinct answers
        self._faults: list[str] = []
        self._count = 0

    def read(self) -> dict[bytes, LabelledRow]:
        """By identity. Raises JobError with the rows whose labels are wrong or disagree."""
        rows: dict[bytes, LabelledRow] = {}
        for number, (cells, row) in enumerate(self._rows(), 1):
            try:
                if not (values := self._values(row)):
                    continue
                own = identity(cells, list(cells))
                if earlier := rows.get(own):
                    if other := next(
                        (n for n in values if earlier.values.get(n, values[n]) != values[n]), None
                    ):
                        both = f"{earlier.values[other]!r:.60} and {values[other]!r:.60}"
                        self._fault(
                            f"rows {earlier.number:,} and {number:,} are one row, with `{other}` as {both}"
                        )
                        continue
                    values = {**earlier.values, **values}
                rows[own] = LabelledRow(
                    earlier.number if earlier else number, cells, values, self._label(values)
                )
            except (ValueError, JobError) as error:
                self._fault(f"row {number:,}: {str(error).replace('the output', 'the label', 1)}")
        self.refuse()
        return rows

    def refuse(self, faults: Iterable[str] = ()) -> None:
        """Raises JobError if there are any, among these or those that reading found."""
        for fault in faults:
            self._fault(fault)
        if self._faults:
            more = [f"and {self._count - _NAMED_ROWS:,} more"] * (self._count > _NAMED_ROWS)
            heading = "correct or remove these labels. Rows count from the first below the header."
            raise JobError("\n  ".join([heading, *self._faults, *more]))

    def _fault(self, text: str) -> None:
        self._count += 1
        self._faults += [text] * (self._count <= _NAMED_ROWS)

    def _rows(self) -> Iterator[tuple[Row, Row]]:
        """Each row's matching cells, and its labels' cells."""
        others = list(dict.fromkeys([*(each.name for each in self._gold), *self._statuses]))
        for batch in self._source.batches(list(dict.fromkeys([*self._matched.values(), *others]))):
            matching = {
                field.name: _as_type(batch[name], field.type) for field, name in self._matched.items()
            }
            labels = {name: read_cells(batch[name]) for name in others}
            for row in range(batch.num_rows):
                yield (
                    {n: cells[row] for n, cells in matching.items()},
                    {n: cells[row] for n, cells in labels.items()},
                )

    def _values(self, row: Row) -> dict[str, Any]:
        values = {}
        for column in self._gold:
            if not self._was_answered(row, column):
                continue
            try:
                values[column.field] = column.read(row[column.name])
            except ValueError as error:
                raise ValueError(f"in `{column.name}`, {error}") from None
        # A blank that cannot be null shows that the row is labelled only in part.
        skip = self._skip_null or any(
            value is BLANK and not field.nullable for field, value in values.items()
        )
        kept = {field: value for field, value in values.items() if value is not BLANK or not skip}
        return {field.own_name: None if value is BLANK else value for field, value in kept.items()}

    def _was_answered(self, row: Row, column: GoldColumn) -> bool:
        """Where another job's output is the labels, what that job failed at or filled in is no label."""
        if not self._statuses:
            return True
        own = row[column.name] if column.of_question and isinstance(row[column.name], Mapping) else row
        filled = to_text(own.get("_filled"))
        names = (json.dumps(name, ensure_ascii=False) for name in (column.name, column.field.own_name))
        return own.get("_status") not in ("error", "skipped") and not any(name in filled for name in names)

    def _label(self, values: Mapping[str, Any]) -> Label:
        if (key := repr(values)) not in self._labels:
            form, optional = self._format, {each.field.own_name for each in self._gold if each.field.optional}
            given = {
                name: value for name, value in values.items() if value is not None or name not in optional
            }
            if len(values) < len(form.fields) and isinstance(form, JsonFormat):
                form.check_fields(answer_json(given))
                self._labels[key] = Label(answer_json(values), whole=False)
            else:
                value = given if form.is_record else next(iter(values.values()))
                text = form.render_example(value)
                if any(pa.types.is_decimal(field.type) for field in form.fields):  # an example has floats
                    text = answer_json(value)
                if objection := form.objection(text):
                    raise ValueError(objection)
                self._labels[key] = Label(text, whole=True)
        return self._labels[key]


def _as_type(array: pa.Array, type_: pa.DataType) -> list[Any]:
    """A cell that is not of the input's type stays as it is, and so matches no row."""
    type_ = type_.value_type if pa.types.is_dictionary(type_) else type_
    with suppress(*_UNCASTABLE):
        return read_column(array.cast(type_))
    return [_cell_as_type(cell, type_) for cell in read_column(array)]


def _cell_as_type(cell: object, type_: pa.DataType) -> object:
    with suppress(*_UNCASTABLE):
        return read_column(pa.array([cell]).cast(type_))[0]
    with suppress(*_UNCASTABLE):  # a list, a record, or a whole number written as 3.0
        return read_column(pa.array([json.loads(str(cell))], type_))[0]
    return cell
