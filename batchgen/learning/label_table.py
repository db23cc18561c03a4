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
from batchgen.gold.printed import as_record
from batchgen.gold.scalars import answer_json
from batchgen.gold.values import is_blank
from batchgen.grammar import AnswerFormat
from batchgen.grammar.json_answers.json_format import JsonFormat
from batchgen.io.columns import match_name
from batchgen.io.sinks.text_writers import ESCAPED_FORMULA
from batchgen.io.sources.file_source import FileSource
from batchgen.io.sources.source import Source
from batchgen.job.sections import LabelsSpec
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
    place: str  # as a message names it: with several files, in its own


def identity(row: Row, columns: Sequence[str]) -> bytes:
    """The same for rows with the same values. As in a CSV file, NULL and empty text are alike."""
    texts = (to_text(_unescaped(row[column])) for column in columns)
    return digest(json.dumps([text.replace("\r\n", "\n") for text in texts]))


def label_files(source: Source) -> list[tuple[str, Source]]:
    """Each by name. A column that one file lacks says nothing about its rows, where a blank one might."""
    return list(source.each_file()) if isinstance(source, FileSource) else [("the table", source)]


class LabelReader:
    """`matched` are the input's columns by which a label finds its rows. With `in_input`, it holds them."""

    def __init__(
        self,
        spec: LabelsSpec,
        source: Source,
        answer_format: AnswerFormat,
        gold: Sequence[GoldColumn],
        matched: pa.Schema,
        in_input: bool = False,
    ) -> None:
        names = source.schema.names
        self._files = label_files(source)
        self._starts: list[tuple[int, str]] = []  # for each file that has been read, the rows before it
        self._format = answer_format
        self._gold = gold
        self._matched = {field: match_name(names, field.name) or field.name for field in matched}
        # Whether an output's labels are its own answers, and not columns that were typed in beside them.
        self._are_answers = not spec.prefix or all(each.name == each.field.path[0] for each in gold)
        self._skip_null = spec.skip_null
        self._in_input = in_input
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
                        places = f"{self._place(earlier.number)} and {self._place(number)}"
                        places = places if self._files[1:] else f"rows {earlier.number:,} and {number:,}"
                        self._fault(f"{places} are one row, with `{other}` as {both}")
                        continue
                    values = {**earlier.values, **values}
                first = earlier.number if earlier else number
                rows[own] = LabelledRow(first, cells, values, self._label(values), self._place(first))
            except (ValueError, JobError) as error:
                self._fault(f"{self._place(number)}: {str(error).replace('the output', 'the label', 1)}")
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

    def _place(self, number: int) -> str:
        if len(self._files) == 1:
            return f"row {number:,}"
        before, name = next(each for each in reversed(self._starts) if each[0] < number)
        return f"row {number - before:,} of {name}"

    def _rows(self) -> Iterator[tuple[Row, Row]]:
        """Each row's matching cells, and its labels' cells: only those of the columns that its file has."""
        count = 0
        for file, source in self._files:
            names = source.schema.names
            if not (gold := [each.name for each in self._gold if each.name in names]):
                continue
            if lacking := [name for name in self._matched.values() if name not in names]:
                raise JobError(
                    f"{file} has no column `{lacking[0]}`, by which the other files' labels find their rows. "
                    "Add it."
                )
            self._starts.append((count, file))
            others = list(dict.fromkeys([*gold, *(name for name in ("_status", "_filled") if name in names)]))
            for batch in source.batches(list(dict.fromkeys([*self._matched.values(), *others]))):
                matching = {field.name: _as_type(batch[name], field) for field, name in self._matched.items()}
                labels = {name: read_cells(batch[name]) for name in others}
                if "_status" in names:
                    for cells in (*matching.values(), *labels.values()):
                        cells[:] = map(_unescaped, cells)
                count += batch.num_rows
                for row in range(batch.num_rows):
                    yield (
                        {n: cells[row] for n, cells in matching.items()},
                        {n: cells[row] for n, cells in labels.items()},
                    )

    def _values(self, row: Row) -> dict[str, Any]:
        skip = self._skip_null
        if skip is None:  # in a copy of an output, a blank is a cell that needed no correction
            skip = "_status" in row and not self._are_answers
        gold = [column for column in self._gold if column.name in row]
        if self._skip_null is None and self._in_input and all(is_blank(row[each.name]) for each in gold):
            return {}  # it is one of the rows that the job is for
        values = {}
        for column in gold:
            if skip and is_blank(row[column.name]):
                continue
            try:
                if not self._are_answers or _was_answered(row, column):
                    values[column.field] = column.read(row[column.name])
            except ValueError as error:
                raise ValueError(f"in `{column.name}`, {error}") from None
        # A blank that cannot be null shows that the row is labelled only in part.
        skip = skip or any(value is BLANK and not field.nullable for field, value in values.items())
        kept = {field: value for field, value in values.items() if value is not BLANK or not skip}
        return {field.own_name: None if value is BLANK else value for field, value in kept.items()}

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
                if form.is_record and all(each is None for each in values.values()):
                    only_null_fits = form.problem(answer_json(value)) and not form.problem("null")
                    value = None if only_null_fits else value
                text = form.render_example(value)
                if any(pa.types.is_decimal(field.type) for field in form.fields):  # an example has floats
                    text = answer_json(value)
                if objection := form.objection(text):
                    raise ValueError(objection)
                self._labels[key] = Label(text, whole=True)
        return self._labels[key]


def _was_answered(row: Row, column: GoldColumn) -> bool:
    """What a job filled in is no label, nor is a blank where it failed. A value there has been typed in."""
    cell = row[column.name]
    own = row
    if column.of_question:
        with suppress(ValueError):
            own = as_record(cell)  # which is text in a CSV file
    if own.get("_status") in ("error", "skipped"):
        return not is_blank(column.own_cell(cell))
    filled = to_text(own.get("_filled"))
    return not any(
        json.dumps(name, ensure_ascii=False) in filled for name in (column.name, column.field.own_name)
    )


def _unescaped(cell: object) -> object:
    """Without the quote that a CSV output puts before text that a spreadsheet would take for a formula."""
    return ESCAPED_FORMULA.sub(r"\1", cell) if isinstance(cell, str) and cell.startswith("'") else cell


def _as_type(array: pa.Array, field: pa.Field) -> list[Any]:
    """A cell that is not of the input's type stays as it is, and so matches no row."""
    type_ = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    with suppress(*_UNCASTABLE):
        return read_column(array.cast(type_), field.with_type(type_))
    return [_cell_as_type(cell, type_) for cell in read_column(array)]


def _cell_as_type(cell: object, type_: pa.DataType) -> object:
    with suppress(*_UNCASTABLE):
        return read_column(pa.array([cell]).cast(type_))[0]
    with suppress(*_UNCASTABLE):  # a list, a record, or a whole number written as 3.0
        return read_column(pa.array([json.loads(str(cell))], type_))[0]
    return cell
