"""Merging rows into a DuckDB table that may be the user's own, changing nothing else in it."""

from batchgen.errors import JobError
from batchgen.io.duck import Session, identifier

_INTEGERS = {
    sign + size for sign in ("", "U") for size in ("TINYINT", "SMALLINT", "INTEGER", "BIGINT", "HUGEINT")
}


def merge_statements(
    db: Session, incoming: str, target: str, key: str, name: str, *, insert: bool
) -> list[str]:
    """Adds missing columns, updates the rows whose key is there, and inserts the others."""
    new = {row[0]: row[1] for row in db.run(f"DESCRIBE {incoming}")}
    old = {row[0].lower(): row[1] for row in db.run(f"DESCRIBE {target}")}
    if key.lower() not in old:
        raise JobError(f"{name} has no column {key!r} to merge on. Add it, or use `mode: replace`.")
    statements = []
    for column, type_ in new.items():
        if column.lower() not in old:
            statements.append(f"ALTER TABLE {target} ADD COLUMN {identifier(column)} {type_}")
        elif not _keeps_values(type_, old[column.lower()]):
            raise JobError(
                f"The column {column!r} is {old[column.lower()]} in {name}, but the job gives {type_},"
                " so a merge could change its values. Change the type on one side, or use `mode: replace`."
            )
    columns = list(map(identifier, new))
    # Setting the key to itself would make DuckDB delete and insert the row, which foreign keys forbid.
    updates = ", ".join(f"{column} = s.{column}" for column in columns if column != identifier(key))
    values = ", ".join(f"s.{column}" for column in columns)
    statements.append(
        f"MERGE INTO {target} AS t USING ({incoming}) AS s"
        f" ON t.{identifier(key)} IS NOT DISTINCT FROM s.{identifier(key)}"
        f" WHEN MATCHED THEN UPDATE SET {updates}"
        + f" WHEN NOT MATCHED THEN INSERT ({', '.join(columns)}) VALUES ({values})"
        * insert
    )
    return statements


def _keeps_values(new: str, old: str) -> bool:
    """Whether DuckDB either stores a value as it is or refuses it. It would round, or turn `007` into 7."""
    if new in (old, '"NULL"') or {new, old} <= _INTEGERS or (new, old) == ("FLOAT", "DOUBLE"):
        return True
    if new.startswith("ENUM") or new in ("VARCHAR", "JSON", "UUID"):
        return old.startswith("ENUM") or old in ("VARCHAR", "JSON", "UUID")
    return False
