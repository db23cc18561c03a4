"""Finds the right answers, and sets them beside a job's own in DuckDB."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from batchgen.errors import JobError
from batchgen.io import InputSpec, open_source
from batchgen.io.columns import match_name
from batchgen.io.duck import Session
from batchgen.job_problems import suggest
from batchgen.quality.fields import AnswerField
from batchgen.quality.tables import Column, Output, Table, as_key
from batchgen.quality.values import Spelling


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
class Gold:
    table: Table
    fields: list[AnswerField]
    columns: list[str]  # one for each field
    options: GoldOptions


def find_gold(output: Output, options: GoldOptions) -> Gold:
    """In the named file; else among the output's kept columns; else in the input, which may be newer."""
    work, named = output.work, _named(output.fields, options.columns)

    def within(table: Table, columns: Sequence[str]) -> Gold | None:
        found = {each: _column_for(each, output, columns, options, named) for each in output.fields}
        if any(found[each] is None for each in named):
            return None
        pairs = {each: column for each, column in found.items() if column is not None}
        return Gold(table, list(pairs), list(pairs.values()), options) if pairs else None

    if options.file is not None:
        spec = InputSpec(path=options.file)
        table = Table(
            open_source(spec, base=Path.cwd(), params={}, scratch=work.scratch, limit=None), options.file
        )
    elif gold := within(output, output.input_columns):
        return gold
    else:
        try:
            table = Table(work.source, "the input")
        except JobError as error:
            raise NoGold(
                f"{output.name} has no gold columns, and the input cannot be read: {error}"
            ) from error
    if gold := within(table, table.columns):
        return gold
    if missing := [column for column in named.values() if match_name(table.columns, column) is None]:
        hint = suggest(missing[0], table.columns, "columns")
        raise JobError(f"--gold-column: {table.name} has no column `{missing[0]}`. {hint}")
    first = output.fields[0]
    expected = options.prefix + "_".join(filter(None, [first.question, first.own_name]))
    raise NoGold(
        f"There are no gold columns, such as `{expected}`, in {table.name}. Its columns are "
        f"{', '.join(table.columns[:20])}. Add one, pass --gold-column {first.name}=COLUMN, "
        "or name a file of labels with --gold."
    )


def load_cells(db: Session, output: Output, gold: Gold) -> int:
    """Creates the view `cells`, with a row for each answer that has gold, and returns the output's rows.

    Its columns are n, unit (the input row's number), field (a number), gold, answer, answered, correct and
    confidence. The table `scored` has the same side by side.
    """
    options = gold.options
    columns = {
        f"g{number}": Column((column,), Spelling(each.type, each.is_set, options.loose).column)
        for number, (each, column) in enumerate(zip(gold.fields, gold.columns, strict=True))
    }
    some_gold = " OR ".join(f"{name} IS NOT NULL" for name in columns)
    if gold.table is output:
        rows = output.copy_answers(db, "scored", gold.fields, loose=options.loose, more=columns)
    else:
        rows = output.copy_answers(db, "answers", gold.fields, loose=options.loose)
        condition = _copy_apart(db, output, rows, gold.table, columns)
        db.run(
            f"CREATE TABLE scored AS SELECT answers.*, {', '.join(columns)}"
            f" FROM answers JOIN gold ON {condition}"
        )
        db.run("DROP TABLE answers; DROP TABLE gold")

    # A NULL is a label where the field may be null, unless a field that may not shows the row unlabelled.
    labelled = "status <> 'skipped'" if all(each.nullable for each in gold.fields) else f"({some_gold})"
    selects = [
        f"SELECT n, n // {output.samples} AS unit, {n} AS field, g{n} AS gold, a{n} AS answer,"
        f" ok{n} AS answered, ok{n} AND a{n} IS NOT DISTINCT FROM g{n} AS correct,"
        f" c{n} AS confidence FROM scored"
        f" WHERE g{n} IS NOT NULL OR {labelled if each.nullable and not options.skip_null else 'false'}"
        for n, each in enumerate(gold.fields)
    ]
    db.run(f"CREATE VIEW cells AS {' UNION ALL '.join(selects)}")
    if not db.run("SELECT 1 FROM cells LIMIT 1"):
        hint = "" if gold.table is output else f" Check that its rows are those of {output.name}."
        raise NoGold(f"No row has a gold value in `{gold.columns[0]}` of {gold.table.name}.{hint}")
    return rows


def _copy_apart(db: Session, output: Output, rows: int, table: Table, columns: dict[str, Column]) -> str:
    """Copies gold from a table of its own, and returns the condition that joins it to the answers."""
    job = output.work.job
    key = (
        job.key
        and output.key
        and (match_name(table.columns, job.key) or match_name(table.columns, output.key))
    )
    count = table.copy(db, "gold", columns | ({"key": Column((key,), as_key)} if key else {}))
    if key:
        if repeat := db.run(
            "SELECT key FROM gold WHERE key NOTNULL GROUP BY key HAVING count(*) > 1 LIMIT 1"
        ):
            raise JobError(f"In {table.name}, two rows have the `{key}` {repeat[0][0][:80]!r}. Keep one.")
        return "answers.key = gold.key"
    limit = output.metadata.get("limit")
    if rows != output.samples * (count if limit is None else min(count, limit)):
        raise JobError(
            f"{output.name} has {rows // output.samples:,} rows and {table.name} has {count:,}, so they "
            "cannot be matched by position. Give the job a `key` that both have."
        )
    return f"answers.n // {output.samples} = gold.n"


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
