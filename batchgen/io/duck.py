"""A DuckDB connection that spills to disk, stops on Ctrl-C and closes promptly."""

import csv
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import pyarrow as pa

from batchgen.errors import JobError, Unfinished
from batchgen.io.batches import bounded
from batchgen.io.disk import remove, writing

MEMORY_LIMIT = "768MB"
# Each thread needs buffers of its own, which do not spill.
MAX_THREADS = 4
# Long enough for another process's short query to end.
BUSY_SECONDS = 2.0

T = TypeVar("T")


class Session:
    """Runs each call on a helper thread: DuckDB does not return to Python to let a signal handler run."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self.connection = connection
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="batchgen-duckdb")

    def call(self, work: Callable[[], T]) -> T:
        future = self._thread.submit(work)
        try:
            while not future.done():
                wait([future], timeout=0.1)
        finally:
            while not future.done():
                self.connection.interrupt()
                wait([future], timeout=0.05)
        return future.result()

    def run(self, sql: str, params: object = None) -> list[tuple[Any, ...]]:
        return self.call(lambda: self.connection.execute(sql, params).fetchall())

    def relation(self, sql: str, params: object = None) -> duckdb.DuckDBPyRelation | None:
        """The rows of a query, not yet fetched. Any other statement is run at once."""
        return self.call(lambda: self.connection.sql(_without_ending(sql), params=params or None))

    def drain(self, reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
        def fetch() -> pa.RecordBatch | None:
            try:
                return next(reader, None)
            except OSError as error:  # how Arrow reports a query that fails in mid-stream
                raise duckdb.Error(str(error)) from error

        return bounded(iter(lambda: self.call(fetch), None))

    def close(self) -> None:
        try:
            self.call(self.connection.close)
        finally:
            self._thread.shutdown()


@contextmanager
def connect(
    scratch: Path | None, database: Path | None = None, *, read_only: bool = False, storage: str | None = None
) -> Iterator[Session]:
    """Opens `database`, or a private one in memory. With no `scratch`, nothing spills.

    `storage` is the oldest version of DuckDB that should open a new file.
    """
    spill = scratch / f"duckdb-{secrets.token_hex(4)}" if scratch else None
    config: dict[str, Any] = {
        "temp_directory": str(spill or ""),
        "autoinstall_known_extensions": False,
        "python_enable_replacements": False,
        "memory_limit": MEMORY_LIMIT,
        "threads": min(MAX_THREADS, os.cpu_count() or 1),
    }
    if storage:
        config["storage_compatibility_version"] = storage
    if scratch:
        with writing(scratch):
            scratch.mkdir(parents=True, exist_ok=True)
    session = Session(_open(database, read_only, config) if database else duckdb.connect(config=config))
    try:
        session.run("SET enable_progress_bar = false")
        yield session
    finally:
        session.close()
        if spill:
            remove(spill)


def _without_ending(sql: str) -> str:
    """A relation is built around the statement's text, so a `;` before a last comment would break it."""
    data = sql.encode()
    for start, kind in reversed(duckdb.tokenize(sql)):
        if kind != duckdb.token_type.comment and not data.startswith(b";", start):
            break
        data = data[:start]
    return data.decode()


def _open(database: Path, read_only: bool, config: dict[str, Any]) -> duckdb.DuckDBPyConnection:
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            return duckdb.connect(database, read_only=read_only, config=config)
        except duckdb.ConnectionException:
            return _share(database)
        except duckdb.Error as error:
            if "lock" not in str(error).replace(str(database), "").lower().split():
                raise JobError(f"Cannot open {database} as a DuckDB database: {error}") from error
            if time.monotonic() > deadline:
                holder = re.search(r"held in (.+?\(PID \d+\))", str(error))
                name = holder[1] if holder else "another process"
                raise Unfinished(f"{database} is in use by {name}. Run again when it is closed.") from error
            time.sleep(0.1)


def _share(database: Path) -> duckdb.DuckDBPyConnection:
    """Joins a connection that the calling program has open; DuckDB allows one set of settings per file."""
    for read_only in (False, True):
        try:
            return duckdb.connect(database, read_only=read_only)
        except duckdb.Error:
            continue
    raise Unfinished(f"{database} is open in this process with other settings. Close it and run again.")


def local_database(written: str, base: Path) -> Path:
    if "://" in written:
        raise JobError(f"The database {written} must be a local or mounted file.")
    return (base / Path(written).expanduser()).resolve()


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def split_table(table: str) -> tuple[str, str]:
    """The schema and name in `name` or `schema.name`. Double quotes protect a dot."""
    parts = next(csv.reader([table], delimiter="."))
    if len(parts) > 2 or not all(parts):
        raise JobError(f"The table {table!r} should be NAME or SCHEMA.NAME; put double quotes around a dot.")
    return ("main", parts[0]) if len(parts) == 1 else (parts[0], parts[1])


def table_sql(session: Session, table: str) -> str:
    """With the catalog's name in front, a table is never taken for a file, nor a schema for a catalog."""
    [(catalog,)] = session.run("SELECT current_database()")
    return ".".join(map(identifier, (catalog, *split_table(table))))


def table_comment(session: Session, table: str) -> str | None:
    """The comment on a stored table, "" if it has none; None for a view or a missing table."""
    rows = session.run(
        "SELECT coalesce(comment, '') FROM duckdb_tables() WHERE database_name = current_database()"
        " AND lower(schema_name) = lower(?) AND lower(table_name) = lower(?)",
        split_table(table),
    )
    return str(rows[0][0]) if rows else None
