"""Finds the right answers: the column for each field, and the table that has it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.gold.columns import GoldColumn, gold_columns
from batchgen.gold.fields import AnswerField
from batchgen.io.columns import match_name
from batchgen.io.duck import Session
from batchgen.io.sources.opening import open_source
from batchgen.io.specs import InputSpec
from batchgen.quality.matching import match_rows
from batchgen.quality.spelling import Spelling, member_type
from batchgen.quality.tables import Output, Table
from batchgen.text.suggestions import suggest


class NoGold(JobError):
    """Nothing says what the right answers are."""


@dataclass(frozen=True)
class GoldOptions:
    prefix: str = "gold_"
    columns: Mapping[str, str] = field(default_factory=dict)  # field -> column, where the prefix will not do
    file: str | None = None  # joined on the job's `key`
    loose: bool = False
    skip_null: bool = False


@dataclass(frozen=True)
class ScoredField:
    column: GoldColumn
    spelling: Spelling
    kept: str | None  # the column's name in the output
    apart: str | None  # its name in the input, or in the file of labels

    @property
    def field(self) -> AnswerField:
        return self.column.field

    @property
    def name(self) -> str:
        return self.kept or self.apart or ""

    def texts(self, cells: pa.Array) -> pa.Array:
        return self.spelling.column(cells, self.column.own_cell)


@dataclass(frozen=True)
class Gold:
    columns: list[ScoredField]
    table: Table | None  # has the columns that are `apart`
    options: GoldOptions
    notes: list[str]

    @property
    def fields(self) -> list[AnswerField]:
        return [each.field for each in self.columns]


def find_gold(db: Session, output: Output, options: GoldOptions) -> Gold:
    """In the named file; else in the input, which may be newer, and among the output's kept columns.

    With a `table`, DuckDB has its rows matched to the output's in `pairs`.
    """
    if options.file is not None:
        spec, scratch = InputSpec(path=options.file), output.work.state.scratch
        table = Table(
            open_source(spec, base=Path.cwd(), params={}, scratch=scratch, limit=None), options.file
        )
    else:
        try:
            table = Table(output.work.tables.source, "the input")
        except JobError as error:
            if columns := _columns(output, None, options):
                return Gold(columns, None, options, [])
            raise NoGold(
                f"{output.name} has no gold columns, and the input cannot be read: {error}"
            ) from error
    columns = _columns(output, table, options)
    if not columns:
        raise _missing(output, table, options)
    apart = [each.apart for each in columns if each.apart]
    if not apart:
        return Gold(columns, None, options, [])
    marked = [name for name in table.columns if options.prefix and name.startswith(options.prefix)]
    try:
        return Gold(columns, table, options, match_rows(db, output, table, apart + marked))
    except JobError as error:
        kept = [replace(each, apart=None) for each in columns if each.kept]
        if not kept:
            raise
        return Gold(kept, None, options, [f"Only the gold that the output kept is used. {error}"])


def _columns(output: Output, table: Table | None, options: GoldOptions) -> list[ScoredField]:
    """Empty when a column that the user named is missing."""
    named = _named(output.fields, options.columns)
    own = output.input_columns if options.file is None else []
    theirs = table.columns if table else []
    # A job needs `prefix` when the input has a column named as a field, which is then likely its label.
    bare = options.file is not None or bool(output.work.job.prefix)
    places = list(dict.fromkeys([*own, *theirs])), own, theirs
    found = [gold_columns(output.fields, names, options.prefix, bare=bare) for names in places]
    columns = []
    for each in output.fields:
        if each in named:
            if not (name := next(filter(None, (match_name(names, named[each]) for names in places)), None)):
                return []
            column = GoldColumn(each, name, of_question=each.question is not None)
        elif matches := [match for among in found if (match := among[each])]:
            column, name = matches[0], matches[0].name
        else:
            continue
        if name in own:
            kept: str | None = name
            apart = match_name(theirs, output.origin(name))
        else:
            kept, apart = output.kept(name) if own else None, name
        stored = table.type_of(apart) if table and apart else output.type_of(name)
        if column.of_question and pa.types.is_struct(stored) and match_name(stored.names, each.own_name):
            stored = member_type(stored, each.own_name)
        columns.append(ScoredField(column, Spelling.of(each, stored, loose=options.loose), kept, apart))
    return columns


def _missing(output: Output, table: Table, options: GoldOptions) -> JobError:
    if missing := [name for name in options.columns.values() if match_name(table.columns, name) is None]:
        hint = suggest(missing[0], table.columns, "columns")
        return JobError(f"--gold-column: {table.name} has no column `{missing[0]}`. {hint}")
    first = output.fields[0]
    expected = options.prefix + "_".join(filter(None, [first.question, first.own_name]))
    return NoGold(
        f"There are no gold columns, such as `{expected}`, in {table.name}. Its columns are "
        f"{', '.join(table.columns[:20])}. Add one, pass --gold-column {first.name}=COLUMN, "
        "or name a file of labels with --gold."
    )


def _named(fields: Sequence[AnswerField], columns: Mapping[str, str]) -> dict[AnswerField, str]:
    named: dict[AnswerField, str] = {}
    for name, column in columns.items():
        found = [each for each in fields if name == each.name] or [
            each for each in fields if name in (each.own_name, each.question, "")
        ]
        if not found or (len(found) > 1 and any(each.question != name for each in found)):
            listed = ", ".join(each.name for each in fields)
            raise JobError(f"--gold-column takes FIELD=COLUMN, where FIELD is one of {listed}.")
        named |= dict.fromkeys(found, column)
    return named
