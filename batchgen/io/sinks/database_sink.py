"""An output that is a table in a DuckDB file, which is open only for the moment that each step takes."""

import errno
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from batchgen.errors import BatchgenError, JobError
from batchgen.io.batches import conform, spool
from batchgen.io.disk import probe, remove, temporary_beside, writing
from batchgen.io.duck import (
    Session,
    connect,
    identifier,
    literal,
    local_database,
    split_table,
    table_comment,
    table_sql,
)
from batchgen.io.duck_types import duckdb_readable, original_type
from batchgen.io.locks import exclusive
from batchgen.io.sinks.duck_tables import (
    check_format,
    check_merge,
    check_replace,
    merge_statements,
    oldest_format,
)
from batchgen.io.sinks.sink import BOOKKEEPING
from batchgen.io.specs import OutputSpec

# The last line of the table's comment; what the user wrote there stays above it.
_MARK = "batchgen: "
_INCOMING = "batchgen_incoming"


class DatabaseSink:
    def __init__(
        self, spec: OutputSpec, base: Path, key: str | None, scratch: Path, update_only: bool = False
    ) -> None:
        self._update_only = update_only
        self._spec, self._key, self._scratch = spec, key, scratch
        self._database = local_database(spec.database or "", base)
        self._table = spec.table or ""
        self._schema_name, self._table_name = split_table(self._table)
        self.name = f"{self._database}:{spec.table}"
        self.paths = [self._database, self._database.with_name(f"{self._database.name}.wal")]

    def check(self, schema: pa.Schema, known: Iterable[pa.RecordBatch] = ()) -> None:
        if self._spec.mode == "merge" and self._key not in schema.names:
            raise JobError("`mode: merge` matches rows on `key`, so set `key` and keep that column.")
        folded = [name.lower() for name in schema.names]
        if clash := [name for name in schema.names if folded.count(name.lower()) > 1]:
            raise JobError(
                f"DuckDB takes {clash[0]!r} and {clash[1]!r} for one column. Rename one in `keep`."
            )
        with writing(self._database):
            probe(self._database)
            if self._database.exists() and not os.access(self._database, os.W_OK):
                raise PermissionError(errno.EACCES, "")
        with self._open(self._database if self._database.exists() else None, read_only=True) as db:
            for field in schema:
                try:
                    db.call(partial(db.connection.from_arrow, _empty(pa.schema([field]))))
                except duckdb.Error as error:
                    raise JobError(
                        f"The column {field.name!r} has the type {field.type}, which DuckDB cannot hold."
                        " Leave it out of `keep`, or write to a .parquet file."
                    ) from error
            self._statements(db, schema, _empty(schema))
            types = _types(db, schema)
            check_format(db, types, self.name)
            if self._spec.mode == "merge" and self._key:
                check_merge(db, self._table, types, self._key, self.name)
            else:
                check_replace(db, self._table, self.name)

    def lock(self) -> AbstractContextManager[None]:
        digest = hashlib.sha256(repr(split_table(self._table.lower())).encode()).hexdigest()[:16]
        path = self._database.parent / BOOKKEEPING / f"{self._database.name}.{digest}.lock"
        return exclusive(path, f"The output {self.name}")

    def metadata(self) -> dict[str, Any] | None:
        last_line = (self._comment() or "").rpartition("\n")[2]
        with suppress(ValueError):
            if last_line.startswith(_MARK) and isinstance(value := json.loads(last_line[len(_MARK) :]), dict):
                return value
        return None

    def exists(self) -> bool:
        return self._comment() is not None

    def stamp(self) -> str | None:
        """From the table's content, since the file changes whenever any of its tables does."""
        if not self._database.exists():
            return None
        with self._open(self._database, read_only=True) as db:
            if (comment := table_comment(db, self._table)) is None:
                return None
            target = table_sql(db, self._table)
            facts = [
                comment,
                db.run(f"DESCRIBE {target}"),
                db.run(f"SELECT sum(hash(*COLUMNS(*))) FROM {target}"),
            ]
        return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]

    def beside(self, tag: str) -> "DatabaseSink":
        name = f"{self._table_name}_{tag}"
        parts = [name] if self._schema_name == "main" else [self._schema_name, name]
        table = ".".join(part if part.isidentifier() else identifier(part) for part in parts)
        spec = OutputSpec(database=str(self._database), table=table)
        return DatabaseSink(spec, self._database.parent, None, self._scratch)

    def publish(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch], metadata: dict[str, Any]) -> None:
        readable = _readable(schema)
        # All rows are ready before the database is opened, so other writers wait only for the copy.
        parked = spool(self._scratch, readable, (conform(batch, readable) for batch in batches))
        try:
            with writing(self._database):
                self._database.parent.mkdir(parents=True, exist_ok=True)
            if not self._database.exists():
                self._create_database(schema)
            with pa.OSFile(str(parked.path)) as file, self._open(self._database, read_only=False) as db:
                db.run("BEGIN")
                own = (table_comment(db, self._table) or "").split("\n")
                lines = [
                    *(line for line in own if line and not line.startswith(_MARK)),
                    _MARK + json.dumps(metadata),
                ]
                for statement in self._statements(db, schema, pa.ipc.open_stream(file)):
                    db.run(statement)
                comment = literal("\n".join(lines))
                db.run(f"COMMENT ON TABLE {table_sql(db, self._table)} IS {comment}")
                db.run("COMMIT")
        finally:
            remove(parked.path)

    def _create_database(self, schema: pa.Schema) -> None:
        """DuckDB cannot open a file whose creation was cut short, so it gets its name only when whole."""
        staged = temporary_beside(self._database)
        with self._open(None, read_only=False) as db:
            storage = oldest_format(list(_types(db, schema).values()))
        try:
            with self._open(staged, read_only=False, storage=storage):
                pass
            # A link, unlike a rename, never replaces a database that another job has just made.
            # Where there are no links, DuckDB creates the file itself when it is opened.
            with suppress(OSError):
                os.link(staged, self._database)
        finally:
            remove(staged)

    def _statements(self, db: Session, schema: pa.Schema, rows: object) -> list[str]:
        """The SQL that puts `rows` in the table. Raises if it cannot be done."""
        db.call(lambda: db.connection.register(_INCOMING, rows))
        columns = []
        for field in schema:
            name, type_ = identifier(field.name), original_type(db.connection, field)
            columns.append(f"CAST({name} AS {type_}) AS {name}" if type_ else name)
        incoming, target = f"SELECT {', '.join(columns)} FROM {_INCOMING}", table_sql(db, self._table)
        views = db.run(
            "FROM duckdb_views() WHERE database_name = current_database()"
            " AND lower(schema_name) = lower(?) AND lower(view_name) = lower(?)",
            (self._schema_name, self._table_name),
        )
        if views:
            raise JobError(f"{self.name} is a view. Name a table for the output.")
        if self._spec.mode == "merge" and self._key and table_comment(db, self._table) is not None:
            return merge_statements(db, incoming, target, self._key, self.name, insert=not self._update_only)
        return [
            f"CREATE SCHEMA IF NOT EXISTS {target.removesuffix('.' + identifier(self._table_name))}",
            f"CREATE OR REPLACE TABLE {target} AS {incoming}",
        ]

    def _comment(self) -> str | None:
        if not self._database.exists():
            return None
        with self._open(self._database, read_only=True) as db:
            return table_comment(db, self._table)

    @contextmanager
    def _open(
        self, database: Path | None, *, read_only: bool, storage: str | None = None
    ) -> Iterator[Session]:
        try:
            with connect(self._scratch, database, read_only=read_only, storage=storage) as db:
                yield db
        except (duckdb.ConstraintException, duckdb.ConversionException, duckdb.CatalogException) as error:
            raise JobError(f"{self.name} refuses the rows, and is unchanged: {error}") from error
        except duckdb.Error as error:
            raise BatchgenError(
                f"Cannot {'read' if read_only else 'write'} {self.name}: {error}\n"
                "Check the free space and the file's permissions, and run again; finished answers are kept."
            ) from error


def _readable(schema: pa.Schema) -> pa.Schema:
    return pa.schema(field.with_type(duckdb_readable(field.type)).with_nullable(True) for field in schema)


def _empty(schema: pa.Schema) -> pa.Table:
    return pa.Table.from_batches([], _readable(schema))


def _types(db: Session, schema: pa.Schema) -> dict[str, str]:
    rows = db.call(lambda: db.connection.from_arrow(_empty(schema)))
    return {
        field.name: original_type(db.connection, field) or str(type_)
        for field, type_ in zip(schema, rows.types, strict=True)
    }
