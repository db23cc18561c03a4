"""Merging into or replacing a DuckDB table that may be the user's own."""

import logging
import re

from batchgen.errors import JobError
from batchgen.io.duck import Session, identifier, split_table, table_sql

log = logging.getLogger(__name__)

# The first format that holds a type, latest first. Every DuckDB since 1.0 opens a file with none of them.
_FORMATS = {"v2.0.0": r"\b(TUPLE\(|TIMESTAMPTZ_NS)", "v1.5.0": r"\b(VARIANT|GEOMETRY|TIME_NS)\b"}
_OLDEST_FORMAT = "v1.0.0"
_HERE = "database_name = current_database() AND lower(schema_name) = lower(?)"
_INTEGERS = {
    sign + size for sign in ("", "U") for size in ("TINYINT", "SMALLINT", "INTEGER", "BIGINT", "HUGEINT")
}


def oldest_format(types: list[str]) -> str:
    """The storage version that the most programs can open."""
    return next((each for each, word in _FORMATS.items() if _mentions(word, " ".join(types))), _OLDEST_FORMAT)


def check_format(db: Session, types: dict[str, str], name: str) -> None:
    [(tags,)] = db.run("SELECT tags FROM duckdb_databases() WHERE database_name = current_database()")
    for column, type_ in types.items():
        # The other late types are stored as older ones.
        if _mentions(r"\b(VARIANT\b|TUPLE\()", type_) and tags.get("storage_version", "v9") < oldest_format(
            [type_]
        ):
            raise JobError(
                f"The column {column!r} is {type_}, which the older format of the file that holds {name}"
                " lacks. Leave it out of `keep`, or write to a new database."
            )


def check_replace(db: Session, table: str, name: str) -> None:
    own = ".".join(map(identifier, split_table(table))).lower()
    if referring := [each for each in _referring(db, table) if each.lower() != own]:
        raise JobError(
            f"A foreign key of {referring[0]} refers to {name}, so it cannot be replaced. Name another table."
        )
    if lost := [text for text, _ in _indexes(db, table)]:
        log.warning("Replacing %s drops these: %s. `mode: merge` keeps them.", name, "; ".join(lost))


def check_merge(db: Session, table: str, types: dict[str, str], key: str, name: str) -> None:
    """DuckDB updates a list or an indexed column by deleting the row, which a foreign key forbids."""
    referring = [each for each in _referring(db, table) if db.run(f"FROM {table_sql(db, each)} LIMIT 1")]
    indexed = {word.lower() for _, columns in _indexes(db, table) for word in columns}
    for column, type_ in types.items() if referring else ():
        if column != key and (
            column.lower() in indexed or _mentions(r"\]|\b(MAP|VARIANT|GEOMETRY)\b", type_)
        ):
            raise JobError(
                f"A foreign key of {referring[0]} refers to {name}, so DuckDB cannot update its column"
                f" {column!r}. Write to a table of its own, and join that on the key."
            )


def _mentions(pattern: str, type_: str) -> bool:
    """Whether a type's SQL matches outside its quoted labels and names, as in ENUM('CONTROL', 'VARIANT')."""
    return bool(re.search(pattern, re.sub(r"'[^']*'|\"[^\"]*\"", "", type_)))


def _referring(db: Session, table: str) -> list[str]:
    where = f"WHERE {_HERE} AND lower(referenced_table) = lower(?)"
    query = f"SELECT schema_name, table_name FROM duckdb_constraints() {where}"
    return [".".join(map(identifier, row)) for row in db.run(query, split_table(table))]


def _indexes(db: Session, table: str) -> list[tuple[str, list[str]]]:
    """Each key and index, with the names in it."""
    where = f"WHERE {_HERE} AND lower(table_name) = lower(?)"
    keys = db.run(
        f"SELECT constraint_text, constraint_column_names FROM duckdb_constraints() {where}"
        " AND constraint_type IN ('PRIMARY KEY', 'UNIQUE', 'FOREIGN KEY')",
        split_table(table),
    )
    indexes = db.run(
        f"SELECT index_name, expressions::VARCHAR FROM duckdb_indexes() {where}", split_table(table)
    )
    words = r'(?<=")[^"]+(?=")|\w+'
    return [
        *keys,
        *((f"the index {index}", re.findall(words, expressions)) for index, expressions in indexes),
    ]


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
