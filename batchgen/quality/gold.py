"""Finds the right answers: the column for each field, and the table that has it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from batchgen.errors import JobError
from batchgen.io.columns import match_name
from batchgen.io.duck import Session
from batchgen.io.sources.opening import open_source
from batchgen.io.specs import InputSpec
from batchgen.quality.fields import AnswerField
from batchgen.quality.floats import narrowed
from batchgen.quality.matching import match_rows
from batchgen.quality.tables import Output, Table
from batchgen.quality.values import Spelling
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
class GoldColumn:
    field: AnswerField
    spelling: Spelling  # for the gold and the answers alike
    kept: str | None  # its name in the output
    apart: str | None  # its name in the input, or in the file of labels

    @property
    def name(self) -> str:
        return self.kept or self.apart or ""


@dataclass(frozen=True)
class Gold:
    columns: list[GoldColumn]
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


def _columns(output: Output, table: Table | None, options: GoldOptions) -> list[GoldColumn]:
    """Empty when a column that the user named is missing."""
    named = _named(output.fields, options.columns)
    own = output.input_columns if options.file is None else []
    theirs = table.columns if table else []
    every = list(dict.fromkeys([*own, *theirs]))
    columns = []
    for each in output.fields:
        found = (_column_for(each, output, names, options, named) for names in (every, own, theirs))
        if (name := next(filter(None, found), None)) is None:
            if each in named:
                return []
            continue
        if name in own:
            kept: str | None = name
            apart = match_name(theirs, output.origin(name))
        else:
            kept, apart = output.kept(name) if own else None, name
        stored = table.type_of(apart) if table and apart else output.type_of(name)
        spelling = replace(each.spelling(loose=options.loose), type=narrowed(each.type, stored))
        columns.append(GoldColumn(each, spelling, kept, apart))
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
    named = {}
    for name, column in columns.items():
        found = [each for each in fields if name == each.name] or [
            each for each in fields if name in (each.own_name, each.question, "")
        ]
        if len(found) != 1:
            listed = ", ".join(each.name for each in fields)
            raise JobError(f"--gold-column takes FIELD=COLUMN, where FIELD is one of {listed}.")
        named[found[0]] = column
    return named


def _column_for(
    wanted: AnswerField,
    output: Output,
    columns: Sequence[str],
    options: GoldOptions,
    named: Mapping[AnswerField, str],
) -> str | None:
    if wanted in named:
        return match_name(columns, named[wanted])
    names = [wanted.name, ".".join(filter(None, [wanted.question, wanted.own_name]))]
    if wanted.question and sum(each.question == wanted.question for each in output.fields) == 1:
        names.append(wanted.question)
    if sum(each.own_name == wanted.own_name for each in output.fields) == 1:
        names.append(wanted.own_name)
    # A job needs `prefix` when the input has a column named as a field, which is then likely its label.
    is_bare = options.file is not None or bool(output.work.job.prefix)
    spellings = [options.prefix + name for name in names] + (names[1:] if is_bare else [])
    if found := next(filter(None, (match_name(columns, name) for name in spellings)), None):
        return found
    # A lone `result` has no name to go by.
    stem = options.prefix.casefold().rstrip("_")
    marked = [
        c for c in columns if stem and (c.casefold() == stem or c.casefold().startswith(options.prefix))
    ]
    return marked[0] if len(output.fields) == len(marked) == 1 and wanted.own_name == "result" else None
