"""Pairs the output's rows with those of a table of gold, by key or by position, and checks the pairing."""

from collections.abc import Collection

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.io.arrow_types import is_text
from batchgen.io.columns import match_name
from batchgen.io.duck import Session
from batchgen.quality.tables import Column, Output, Table, as_key, as_text

_MOST_COMPARED = 8


def match_rows(db: Session, output: Output, table: Table, ignored: Collection[str]) -> list[str]:
    """Creates `pairs`, and returns notes. The table's `ignored` columns may differ from the output's.

    `pairs` has each row of the table as `m`, with its `key`, the output's row `n` or NULL, and whether the
    two are the `same` in the columns that they share.
    """
    key = _key(output, table)
    shared = _shared(output, table, {*ignored, key})
    rows = _copy(db, "output_rows", output, output.key if key else None, list(shared.values()))
    count = _copy(db, "table_rows", table, key, list(shared))
    if key:
        _check_unique(db, table, key)
    else:
        _check_count(output, rows, table, count)
    condition = "o.key = t.key" if key else f"o.n // {output.samples} = t.n"
    joined = f"table_rows t LEFT JOIN output_rows o ON {condition}"

    notes = []
    if not key and not shared:
        notes.append(
            f"The rows of {table.name} are matched by position, and share no column with {output.name} "
            "to check that by. Give the job a `key` that both have."
        )
    for number, column in enumerate(shared):
        [(differing, is_reordered)] = db.run(
            f"SELECT count(DISTINCT t.n) FILTER (o.h{number} <> t.h{number}),"
            f" sum(o.h{number}) = sum(t.h{number}) FROM {joined} WHERE o.n NOTNULL"
        )
        if differing and is_reordered and not key:
            raise JobError(
                f"`{column}` is in another order in {table.name} than in {output.name}, so their rows "
                "cannot be matched by position. Run the job again, or give it a `key` that both have."
            )
        if differing and not notes:
            notes.append(
                f"`{column}` differs between {table.name} and {output.name} in {count_rows(differing)}, "
                "so the gold there may not be for these answers. Run the job again if its input changed."
            )
    same = " AND ".join(f"o.h{number} = t.h{number}" for number in range(len(shared))) or "true"
    db.run(
        f"CREATE OR REPLACE TABLE pairs AS SELECT t.n AS m, {'t.key' if key else 'NULL'} AS key, o.n,"
        f" {same} AS same FROM {joined}"
    )
    db.run("DROP TABLE output_rows; DROP TABLE table_rows")
    return notes


def count_rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"


def _key(output: Output, table: Table) -> str | None:
    key = output.work.job.key
    if key is None or output.key is None:
        return None
    return match_name(table.columns, key) or match_name(table.columns, output.key)


def _shared(output: Output, table: Table, ignored: Collection[str | None]) -> dict[str, str]:
    """The table's name -> the output's. Only text and integers read the same from every format."""

    def is_plain(owner: Table, column: str) -> bool:
        return is_text(type_ := owner.type_of(column)) or pa.types.is_integer(type_)

    kept = [(name, output.kept(name)) for name in table.columns if name not in ignored]
    plain = [(name, own) for name, own in kept if own and is_plain(table, name) and is_plain(output, own)]
    return dict(plain[:_MOST_COMPARED])


def _copy(db: Session, name: str, table: Table, key: str | None, shared: list[str]) -> int:
    columns = {f"h{number}": Column((column,), _hashes) for number, column in enumerate(shared)}
    return table.copy(db, name, columns | ({"key": Column((key,), as_key)} if key else {}))


def _hashes(values: pa.Array) -> pa.Array:
    """They ignore spacing, and tell no NULL from empty text, as a spreadsheet does not."""
    return pa.array([hash("".join((text or "").split())) for text in as_text(values).to_pylist()], pa.int64())


def _check_unique(db: Session, table: Table, key: str) -> None:
    if repeat := db.run(
        "SELECT key FROM table_rows WHERE key NOTNULL GROUP BY key HAVING count(*) > 1 LIMIT 1"
    ):
        raise JobError(f"In {table.name}, two rows have the `{key}` {repeat[0][0][:80]!r}. Keep one.")


def _check_count(output: Output, rows: int, table: Table, count: int) -> None:
    limit = output.metadata.get("limit")
    if rows != output.samples * (count if limit is None else min(count, limit)):
        raise JobError(
            f"{output.name} has {rows // output.samples:,} rows and {table.name} has {count:,}, so they "
            "cannot be matched by position. Give the job a `key` that both have."
        )
