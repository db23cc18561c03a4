"""Sets each answer beside its gold in DuckDB."""

from collections.abc import Iterator

from batchgen.errors import JobError
from batchgen.io.duck import Session
from batchgen.quality.gold import Gold, NoGold
from batchgen.quality.matching import count_rows
from batchgen.quality.tables import Column, Output, Table


def load_cells(db: Session, output: Output, gold: Gold) -> tuple[int, int, list[str]]:
    """Creates the view `cells`, with a row for each answer that has gold.

    Its columns are n, unit (the input row's number), field (a number), gold, answer, answered, correct and
    confidence. The table `scored` has the same side by side. Rows that took their answer from a label are
    left out. Returns how many rows the output has, how many of them those are, and notes.
    """
    kept = {f"k{n}": Column((each.kept,), each.texts) for n, each in enumerate(gold.columns) if each.kept}
    spelled = [(each.field, each.spelling) for each in gold.columns]
    rows = output.copy_answers(db, "answers", spelled, more=kept)
    source, notes = "answers", list(gold.notes)
    if gold.table is not None:
        notes += _copy_apart(db, output, gold, gold.table)
        source += f" {'LEFT' if kept else ''} JOIN (FROM pairs JOIN gold USING (m)) USING (n)"
    chosen = ", ".join(_chosen(db, gold, n) for n in range(len(gold.columns)))
    db.run(f"CREATE TABLE scored AS SELECT answers.*, {chosen} FROM {source} WHERE NOT is_label")
    [(label_rows,)] = db.run("SELECT count(*) FROM answers WHERE is_label")
    if label_rows:
        reason = "a label says nothing about the model"
        notes.insert(0, f"Left out {count_rows(label_rows)} whose `_source` is `label`: {reason}.")
    db.run("DROP TABLE answers; DROP TABLE IF EXISTS gold")
    notes += _corrections(db, output, gold)

    # A NULL is a label where the field may be null, unless a field that may not shows the row unlabelled.
    some_gold = " OR ".join(f"g{n} NOTNULL" for n in range(len(gold.columns)))
    labelled = "status <> 'skipped'" if all(each.nullable for each in gold.fields) else f"({some_gold})"
    selects = [
        f"SELECT n, n // {output.samples} AS unit, {n} AS field, g{n} AS gold, a{n} AS answer,"
        f" ok{n} AS answered, ok{n} AND {equal(f'a{n}', f'g{n}')} AS correct,"
        f" c{n} AS confidence FROM scored WHERE g{n} NOTNULL"
        + (f" OR has{n} AND {labelled}" if each.nullable and not gold.options.skip_null else "")
        for n, each in enumerate(gold.fields)
    ]
    db.run(f"CREATE VIEW cells AS {' UNION ALL '.join(selects)}")
    if not db.run("SELECT 1 FROM cells LIMIT 1"):
        if label_rows:
            raise JobError(
                f"No row of {output.name} has gold, apart from those whose `_source` is `label`, which are "
                "left out. Keep some gold out of `labels`, or name other gold with --gold."
            )
        hint = "" if kept else f" Check that its rows are those of {output.name}."
        raise NoGold(
            f"No row has a gold value in `{gold.columns[0].name}` of {(gold.table or output).name}.{hint}"
        )
    return rows, label_rows, notes


def equal(left: str, right: str) -> str:
    """As SQL. Empty text equals null, since a CSV file holds the two alike."""
    return f"(nullif({left}, '') IS NOT DISTINCT FROM nullif({right}, ''))"


def _copy_apart(db: Session, output: Output, gold: Gold, table: Table) -> list[str]:
    """Creates the table `gold`, and returns a note on those of its rows that have no answer."""
    columns = {
        f"t{n}": Column((each.apart,), each.texts) for n, each in enumerate(gold.columns) if each.apart
    }
    table.copy(db, "gold", columns)
    db.run("ALTER TABLE gold RENAME n TO m")
    [(count, key)] = db.run(
        "SELECT count(*), arg_min(key, m) FROM pairs JOIN gold USING (m)"
        f" WHERE n IS NULL AND coalesce({', '.join(columns)}) NOTNULL"
    )
    is_trial = gold.options.file is None and output.metadata.get("limit") is not None
    if not count or is_trial:
        return []
    example = "" if key is None else f", such as the key {key[:60]!r}"
    return [f"Gold in {table.name} that matches no row of {output.name}: {count_rows(count)}{example}."]


def _chosen(db: Session, gold: Gold, n: int) -> str:
    """Selects a field's gold as `g{n}`, and as `has{n}` whether the row has a gold cell, even a NULL one."""
    column = gold.columns[n]
    if not column.kept:
        return f"t{n} AS g{n}, m NOTNULL AS has{n}"
    if column.apart and db.run(f"SELECT 1 FROM gold WHERE t{n} NOTNULL LIMIT 1"):
        return f"CASE WHEN same THEN t{n} ELSE k{n} END AS g{n}, true AS has{n}"
    return f"k{n} AS g{n}, true AS has{n}"


def _corrections(db: Session, output: Output, gold: Gold) -> Iterator[str]:
    for n, column in enumerate(gold.columns):
        if column.kept and column.apart:
            same = equal(f"k{n}", f"g{n}")
            [(count,)] = db.run(f"SELECT count(DISTINCT n // {output.samples}) FROM scored WHERE NOT {same}")
            if count:
                yield (
                    f"`{column.apart}` differs between the input and {output.name} in {count_rows(count)}. "
                    "The input's is used."
                )
