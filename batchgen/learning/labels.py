"""Gives a job's prompters its `labels`: each row's own, and its nearest labelled rows as examples."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.gold.columns import GoldColumn, gold_columns
from batchgen.gold.fields import AnswerField, answer_fields
from batchgen.grammar import AnswerFormat
from batchgen.io.columns import match_name
from batchgen.io.sinks.writers import TRIAL, tagged
from batchgen.io.sources.opening import open_source, source_stamp
from batchgen.io.sources.source import ArrowSource, Source
from batchgen.io.specs import InputSpec
from batchgen.job.locations import Locations, labels_input
from batchgen.job.sections import LabelsSpec
from batchgen.job.spec import Job
from batchgen.learning.embedder import Embedder
from batchgen.learning.label_table import LabelledRow, LabelReader, identity, label_files
from batchgen.learning.nearest import Search
from batchgen.prompts.cells import rows_of, to_text
from batchgen.prompts.frames import read_frame
from batchgen.prompts.template import find_column
from batchgen.questions.checks import Row
from batchgen.questions.prompter import Label, Prompter, Turns, Wording

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelledRows:
    """One question's. A row is matched by `columns`, which are the prompt's or else the key."""

    rows: Mapping[bytes, LabelledRow]
    columns: Sequence[str]
    wording: Wording
    nearest: int
    table: Source | None  # the input, which has the cells of a row that is labelled by its key
    embedder: Embedder

    def label(self, row: Row) -> Label | None:
        found = self.rows.get(identity(row, self.columns))
        if found and (fault := self.stray(found, row)):
            raise JobError(f"labels: {fault}. Correct or remove it.")
        return found.label if found else None

    def stray(self, labelled: LabelledRow, row: Row) -> str | None:
        """What is wrong with a label that quotes, or chooses, what its row does not have."""
        problem = self.wording.drawn.problem(labelled.label.text, row) if self.wording.drawn else None
        return problem and f"{labelled.place}: {problem}"

    def examples(self, rows: Sequence[Row]) -> Sequence[Turns]:
        if not self.nearest or not rows:
            return [()] * len(rows)
        found = self._search.nearest([self.embedded_text(row) for row in rows])
        return [self._turns(row, positions) for row, positions in zip(rows, found.tolist(), strict=True)]

    @cached_property
    def with_cells(self) -> list[LabelledRow]:
        """Those whose `cells` have all the prompt's columns, in an order that does not follow the table's."""
        columns, rows = self.wording.columns, list(self.rows.values())
        if tuple(self.columns) != columns:
            batches = self.table.batches(list(dict.fromkeys([*self.columns, *columns]))) if self.table else ()
            matches = (
                (row, self.rows.get(identity(row, self.columns))) for b in batches for row in rows_of(b)
            )
            rows = [replace(found, cells=row) for row, found in matches if found]
        return sorted(rows, key=lambda row: (identity(row.cells, columns), row.label))

    @cached_property
    def whole(self) -> list[LabelledRow]:
        """Those of them that have every field, with one of each prompt."""
        found = (row for row in self.with_cells if row.label.whole)
        return list({identity(row.cells, self.wording.columns): row for row in found}.values())

    def embedded_text(self, row: Row) -> str:
        """The cells alone. The prompt's fixed text would make all rows alike, and change with each edit."""
        return "\n".join(to_text(row[column]) for column in sorted(self.wording.columns))

    @cached_property
    def _search(self) -> Search:
        # One more, since a row may find itself.
        return Search([self.embedded_text(row.cells) for row in self.whole], self.nearest + 1, self.embedder)

    def _turns(self, row: Row, positions: Sequence[int]) -> Turns:
        columns, own = self.wording.columns, identity(row, self.wording.columns)
        others = [
            each for each in map(self.whole.__getitem__, positions) if identity(each.cells, columns) != own
        ]
        return [(self.asked(each), each.label.text) for each in reversed(others[: self.nearest])]

    def asked(self, row: LabelledRow) -> str:
        try:
            return self.wording.render(row.cells)
        except Exception as error:  # a template runs the user's expressions
            raise JobError(
                f"labels: the prompt cannot be filled in with row {row.number:,}: {error}."
            ) from error


def with_labels(
    job: Job,
    prompters: Sequence[Prompter],
    schema: pa.Schema,
    table: Source | None,
    scratch: Path,
    embedder: Embedder,
) -> list[Prompter]:
    """`schema` is the input's. There is no `table` where rows come a few at a time, as in SQL."""
    if job.labels is None:
        return list(prompters)
    questions = [(each.name, each.wording, each.question.format) for each in prompters]
    labelled = read_labels(job, questions, schema, table, scratch, embedder)
    return [replace(each, labels=rows) for each, rows in zip(prompters, labelled, strict=True)]


def read_labels(
    job: Job,
    questions: Sequence[tuple[str | None, Wording, AnswerFormat]],
    schema: pa.Schema,
    table: Source | None,
    scratch: Path,
    embedder: Embedder,
) -> list[LabelledRows]:
    spec = job.labels
    assert spec is not None
    with job.blame("labels"):
        source = _open(job, spec, scratch)
        names = source.schema.names
        found = gold_columns(answer_fields(job), names, spec.prefix)
        if names and not any(found.values()):  # an empty file has no labels yet
            wanted = ", ".join(f"`{spec.prefix}{field.name}`" for field in list(found)[:8])
            raise JobError(
                f"it has no column of labels, such as {wanted}. Its columns are: {', '.join(names[:40])}. "
                "Rename one, or set `labels.prefix`."
            )
        in_input = isinstance(spec.input, InputSpec) and spec.input == job.input
        _warn_of_unread(source, found, spec.prefix)
        labelled = []
        for name, wording, answer_format in questions:
            gold = [column for field, column in found.items() if column and field.question == name]
            matched = _matched(job, wording, names, schema, has_key=table is not None) if gold else []
            reader = LabelReader(
                spec, source, answer_format, gold, pa.schema(map(schema.field, matched)), in_input
            )
            rows = LabelledRows(
                reader.read() if gold else {}, matched, wording, spec.nearest, table, embedder
            )
            if wording.drawn and gold:
                in_order = sorted(rows.with_cells, key=lambda row: row.number)
                reader.refuse(filter(None, (rows.stray(row, row.cells) for row in in_order)))
            labelled.append(rows if rows.nearest and gold and rows.whole else replace(rows, nearest=0))
        if spec.nearest and not any(rows.nearest for rows in labelled):
            raise JobError("`nearest` needs rows that have a label for every field, and there are none.")
    return labelled


def labels_stamp(job: Job) -> str | None:
    """Changes with the labels. None when they cannot be told unchanged."""
    if not (job.labels and isinstance(job.labels.input, InputSpec)):
        return None
    spec = labels_input(job, job.labels.input)
    with job.blame("labels"):
        _refuse_output(job, spec)
        return source_stamp(spec, base=job.base, params=job.params, exclude=_outputs(job))


def _open(job: Job, spec: LabelsSpec, scratch: Path) -> Source:
    if not isinstance(spec.input, InputSpec):
        return ArrowSource(read_frame(spec.input).table)
    place = labels_input(job, spec.input)
    _refuse_output(job, place)
    return open_source(
        place, base=job.base, params=job.params, scratch=scratch, limit=None, exclude=_outputs(job)
    )


def _refuse_output(job: Job, place: InputSpec) -> None:
    if job.input and job.output and (output := Locations.of(job).output).mode != "merge":
        files = [
            (job.base / Path(each.path or each.database or "").expanduser()).resolve()
            for each in (place, output)
        ]
        if files[0] == files[1] and (place.path or place.table == output.table):
            raise JobError(
                "they are in the job's output, which the run would replace. Copy it, and name the copy."
            )


def _outputs(job: Job) -> list[Path]:
    """What a folder or a glob of labels must not take in: the job would be learning from its own answers."""
    path = Locations.of(job).output.path if job.input and job.output else None
    return [job.base / Path(each).expanduser() for each in (path, tagged(path, TRIAL))] if path else []


def _warn_of_unread(source: Source, found: Mapping[AnswerField, GoldColumn | None], prefix: str) -> None:
    read = {column.name for column in found.values() if column}
    for file, table in label_files(source):
        if table.schema.names and read.isdisjoint(table.schema.names):
            log.warning(
                "labels: %s has no column of labels, such as `%s`, so it is passed over.", file, min(read)
            )
    strays = [
        n for n in source.schema.names if prefix and n.lower().startswith(prefix.lower()) and n not in read
    ]
    if strays and (lacking := [field.name for field, column in found.items() if not column]):
        log.warning("labels: `%s` is no field's column, and the field `%s` has none.", strays[0], lacking[0])


def _matched(
    job: Job, wording: Wording, names: Sequence[str], schema: pa.Schema, *, has_key: bool
) -> list[str]:
    lacking = [column for column in wording.columns if match_name(names, column) is None]
    if wording.columns and not lacking:
        return list(wording.columns)
    if job.key is not None and has_key and match_name(names, job.key):
        return [find_column(schema, job.key)]
    key = "set `key` to a column that both tables have" if job.key is None else f"the `key`, `{job.key}`"
    raise JobError(
        f"nothing says which row a label belongs to. Add the prompt's column `{next(iter(lacking), 'text')}`"
        + (f", or {key}." if has_key else ". A SQL function has no `key` to go by.")
    )
