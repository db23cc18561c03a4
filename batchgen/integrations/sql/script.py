"""Runs SQL statements in a connection of their own, for `batchgen sql`."""

import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import duckdb
import pyarrow as pa
from duckdb import StatementType

from batchgen.errors import BatchgenError, JobError
from batchgen.integrations.sql.answering_thread import Activity
from batchgen.integrations.sql.registration import register, register_llm
from batchgen.io.batches import Spool
from batchgen.io.duck import Session, connect, local_database
from batchgen.io.sinks.opening import open_sink
from batchgen.io.sinks.sink import Sink
from batchgen.io.sources.database_source import copy_rows
from batchgen.io.sources.listing import missing_file
from batchgen.io.specs import OutputSpec
from batchgen.job.file import load_job
from batchgen.version import __version__

_JOB = re.compile(r"\s*(\w+)\s*(?:\(([^=]*)\))?\s*=(.+)")
_LLM = re.compile(r"llm_(choice|bool|json)", re.IGNORECASE)
_QUERIES = (StatementType.SELECT, StatementType.MULTI, StatementType.EXECUTE, StatementType.CALL)
_MACHINE_FAULTS = (duckdb.OutOfMemoryException, duckdb.InternalException, duckdb.FatalException)


@dataclass(frozen=True)
class Script:
    text: str
    database: str | None = None
    read_only: bool = False
    model: str | None = None
    jobs: Sequence[str] = ()  # NAME=FILE, or NAME(ARG, ...)=FILE
    settings: Sequence[str] = ()
    params: Mapping[str, str] = field(default_factory=dict)
    output: str | None = None


@dataclass
class ScriptRun:
    script: Script
    watch: Callable[[], None]  # called often, from any thread
    activities: list[Activity] = field(default_factory=list)

    @property
    def generated(self) -> int:
        return sum(activity.generated for activity in self.activities)

    @contextmanager
    def execute(self) -> Iterator[tuple[Spool | None, str | None]]:
        """The last statement's rows, which last for the block, and the output. The database is closed."""
        with tempfile.TemporaryDirectory(prefix="batchgen-") as name, ExitStack() as stack:
            scratch = Path(name)
            if sink := self._sink(scratch):
                stack.enter_context(sink.lock())
                sink.check(pa.schema([("any", pa.string())]))
            rows = self._query(scratch)
            if sink and rows:
                sink.check(rows.schema)
                sink.publish(rows.schema, rows.batches(), {"version": __version__, "sql": self.script.text})
            yield rows, sink.name if sink else None

    def _sink(self, scratch: Path) -> Sink | None:
        if not self.script.output:
            return None
        return open_sink(OutputSpec(path=self.script.output), base=Path.cwd(), key=None, scratch=scratch)

    def _query(self, scratch: Path) -> Spool | None:
        script = self.script
        database = local_database(script.database, Path.cwd()) if script.database else None
        if database and script.read_only and not database.exists():
            raise missing_file(database)
        try:
            with connect(scratch, database, read_only=bool(database) and script.read_only) as db:
                statements = self._statements(db)
                self._register(db.connection)
                results = [self._run(db, statement, scratch) for statement in statements]
                return results[-1]
        except duckdb.Error as error:
            if failure := next((each.failure for each in self.activities if each.failure), None):
                raise failure from None
            kind = BatchgenError if isinstance(error, _MACHINE_FAULTS) else JobError
            if isinstance(error, duckdb.CatalogException) and not script.model and _LLM.search(script.text):
                raise kind(f"{error}\nPass --model NAME to get llm_choice, llm_bool and llm_json.") from error
            raise kind(str(error)) from error

    def _statements(self, db: Session) -> list[duckdb.Statement]:
        """Checks all of them first, so that a slip in the last does not waste the work of the others."""
        statements = db.connection.extract_statements(self.script.text)
        if not statements:
            raise JobError("There is no SQL to run. Give a query, or a file that holds one.")
        for statement in statements:
            if missing := sorted(set(statement.named_parameters) - set(self.script.params)):
                raise JobError(f"The query uses ${missing[0]}. Pass --param {missing[0]}=VALUE.")
        if self.script.output and statements[-1].type not in _QUERIES:
            raise JobError(
                "--output writes the last statement's rows. End with a SELECT, or remove --output."
            )
        return statements

    def _register(self, con: duckdb.DuckDBPyConnection) -> None:
        script, named = self.script, set[str]()
        if script.model:
            job = load_job({"model": script.model, "prompt": ""}, settings=script.settings)
            keys = job.model_dump(by_alias=True, exclude_unset=True, exclude={"prompt"})
            self.activities.append(register_llm(con, **keys))
        for written in script.jobs:
            if not (parts := _JOB.fullmatch(written)):
                raise JobError(f"--job takes NAME=FILE, such as venue=job.yaml, not `{written}`.")
            name, args, file = parts.groups()
            if name.lower() in named:
                raise JobError(f"--job names `{name}` twice. Give each job a name of its own.")
            named.add(name.lower())
            job = load_job(file.strip(), settings=script.settings, params=script.params)
            order = [each.strip() for each in args.split(",")] if args else None
            self.activities.append(register(con, name, job, args=order))
        for activity in self.activities:
            activity.watch = self.watch

    def _run(self, db: Session, statement: duckdb.Statement, scratch: Path) -> Spool | None:
        values = {name: self.script.params[name] for name in statement.named_parameters}
        relation = db.relation(statement.query, values)
        if relation is None or (
            statement.type not in _QUERIES and relation.columns in (["Count"], ["Success"])
        ):
            return None
        return copy_rows(db, relation, scratch, None)
