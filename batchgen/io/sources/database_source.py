"""A DuckDB table or query, copied to a spill file so that the database is closed again at once."""

import difflib
import glob
from collections.abc import Mapping
from contextlib import chdir
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from batchgen.errors import BatchgenError, JobError
from batchgen.io.batches import Spool, conform, first_rows, spool
from batchgen.io.columns import distinct_names
from batchgen.io.disk import file_stamp
from batchgen.io.duck import Session, connect, literal, local_database, table_comment, table_sql
from batchgen.io.duck_types import exported, portable_field
from batchgen.io.sources.listing import missing_file
from batchgen.io.specs import InputSpec

_QUERIES = ("SELECT", "MULTI", "CALL", "PRAGMA", "EXECUTE")  # a PIVOT is a MULTI
_MACHINE_FAULTS = ("No space left", "Could not write", "Out of Memory", "File too large")


def snapshot(
    spec: InputSpec, base: Path, params: Mapping[str, Any], scratch: Path, limit: int | None
) -> Spool:
    database = _existing(spec.database, base) if spec.database else None
    scratch = scratch.absolute()
    try:
        with connect(scratch, database, read_only=True) as db:
            if spec.table is not None:
                return copy_rows(db, _table(db, spec.table, database), scratch, limit)
            # DuckDB's file_search_path would prefer a file of the same name in the working folder.
            with chdir(base):
                return copy_rows(db, _query(db, spec.query or "", params), scratch, limit)
    except duckdb.Error as error:
        if any(fault in str(error) for fault in _MACHINE_FAULTS):
            raise BatchgenError(
                f"Reading the input failed: {error}\nFree some space in {scratch}, or start the query with"
                " `SET memory_limit = '4GB';`, and run again."
            ) from error
        raise JobError(f"The input's {'query' if spec.query else 'table'} failed: {error}") from error


def copy_parquet(path: str, scratch: Path, limit: int | None) -> Spool:
    """For a file with types that only DuckDB decodes."""
    query = f"FROM read_parquet({literal(glob.escape(path))}, hive_partitioning = false)"
    return snapshot(InputSpec(query=query), Path.cwd(), {}, scratch, limit)


def table_identity(spec: InputSpec, base: Path, *, by_content: bool) -> list[str | None] | None:
    """None unless the input is a stored table: a view, like a query, can read anything."""
    if spec.database is None or spec.table is None:
        return None
    database = _existing(spec.database, base)
    with connect(None, database, read_only=True) as db:
        if table_comment(db, spec.table) is None:
            return None
        if by_content:
            table = table_sql(db, spec.table)
            sums = db.run(f"SELECT sum(hash(rowid, *COLUMNS(*))) FROM {table}")
            return [str(database), ascii([db.run(f"DESCRIBE {table}"), sums])]
        return [str(database), file_stamp(database), file_stamp(database.with_name(f"{database.name}.wal"))]


def _existing(written: str, base: Path) -> Path:
    database = local_database(written, base)
    if not database.exists():
        raise missing_file(database)
    return database


def _table(db: Session, table: str, database: Path | None) -> duckdb.DuckDBPyRelation:
    query = f"FROM {table_sql(db, table)}"
    try:
        return db.call(lambda: db.connection.sql(query))
    except duckdb.CatalogException as error:
        rows = db.run("SELECT table_schema, table_name FROM information_schema.tables ORDER BY ALL")
        names = [name if schema == "main" else f"{schema}.{name}" for schema, name in rows]
        if table in names:
            raise
        listed = difflib.get_close_matches(table, names, n=10, cutoff=0)
        raise JobError(
            f"{database} has no table {table!r}. It has: {', '.join(listed) or 'none'}."
        ) from error


def _query(db: Session, query: str, params: Mapping[str, Any]) -> duckdb.DuckDBPyRelation:
    """Runs any leading statements, such as SET or ATTACH, and returns the last one's rows."""
    relation = None
    for statement in db.connection.extract_statements(query):
        if missing := sorted(set(statement.named_parameters) - set(params)):
            raise JobError(
                f"The query uses ${missing[0]}, which has no value."
                f" Pass --param {missing[0]}=VALUE, or give it a default under `params`."
            )
        values = {name: params[name] for name in statement.named_parameters}
        relation = db.relation(statement.query, values)
        if statement.type.name not in _QUERIES:
            relation = None
    if relation is None:
        raise JobError("The query gives no table. End it with a SELECT.")
    return relation


def copy_rows(db: Session, relation: duckdb.DuckDBPyRelation, scratch: Path, limit: int | None) -> Spool:
    names, types = distinct_names(relation.columns), relation.types
    projection = ", ".join(f"{exported(f'#{n}', type_)} AS c{n}" for n, type_ in enumerate(types, 1))
    reader = db.call(lambda: relation.project(projection).to_arrow_reader(2048))
    schema = pa.schema(map(portable_field, names, reader.schema, types))
    batches = (conform(batch.rename_columns(names), schema) for batch in db.drain(reader))
    return spool(scratch, schema, first_rows(batches, limit))
