"""A job with its model, state, input and output opened: where every command starts."""

import hashlib
import json
import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.io.sinks.opening import open_sink
from batchgen.io.sinks.sink import Sink
from batchgen.io.sources.duplicates import first_duplicate
from batchgen.io.sources.opening import open_source, source_stamp
from batchgen.io.sources.source import Source
from batchgen.job.locations import Locations
from batchgen.job.spec import Job
from batchgen.model.language_model import LanguageModel
from batchgen.model.pinning import pinned_model
from batchgen.pipeline.assembly import Assembly
from batchgen.pipeline.planner import Schedule, schedule
from batchgen.prompts.ordering import MOST_CELLS
from batchgen.questions.binding import Ask, advice, bind, load_formats
from batchgen.questions.field_orders import FieldOrders
from batchgen.store.answers import AnswerStore
from batchgen.store.worksheet import Worksheet
from batchgen.version import __version__

log = logging.getLogger(__name__)

TRIAL = "limit"  # names the output of a `--limit` run that must not replace a full one


class Workspace:
    """Each part opens on first use, so that a command pays only for what it needs."""

    def __init__(self, job: Job, limit: int | None, fresh: bool, store: AnswerStore, scratch: Path) -> None:
        self.job = job
        self.limit = limit
        self.store = store
        self.scratch = scratch
        self.places = Locations.of(job)
        self.formats = load_formats(job)
        # A `--fresh` run that was stopped has left the time at which it began, and is taken up from there.
        destination = f"{self.places.output.model_dump_json()} {limit}"
        self._fresh_note = f"fresh {hashlib.sha256(destination.encode()).hexdigest()[:16]}"
        self._since: int = (store.read_note(self._fresh_note) or {}).get("since", 0)
        self.fresh = fresh = fresh and not self._since
        self._field_orders = FieldOrders(store, lambda: self._unlimited_source, fresh=fresh)

    @cached_property
    def model(self) -> LanguageModel:
        return pinned_model(self.job, None if self.fresh else self.store)

    @cached_property
    def sink(self) -> Sink:
        with self.job.blame("output"):
            return self._open_sink(self._output_key)

    @cached_property
    def source(self) -> Source:
        return self._open_source(self.limit)

    @cached_property
    def assembly(self) -> Assembly:
        job, table = self.job, self.source.schema
        if not self._in_place:
            return Assembly(job, self.formats, table)
        # Only the answers are written back, and never over a column that an earlier run did not add.
        added = (self._open_sink(None).metadata() or {}).get("columns", ())
        theirs = pa.schema(field for field in table if field.name not in added)
        key = Assembly(job.model_copy(update={"keep": None}), self.formats, theirs).key
        return Assembly(job.model_copy(update={"keep": {key: key}}), self.formats, theirs)

    @cached_property
    def asks(self) -> list[Ask]:
        table = self.source.schema
        asks = bind(self.job, self.model, self.formats, table, self._field_orders)
        for note in advice(self.job, asks):
            log.warning("%s", note)
        return asks

    def check(self) -> None:
        """Raises for all that is wrong with the job and can be told without rendering a row."""
        with self.job.blame("engine", "kernels"):
            self.job.engine.native_build()
        check_key(self.job, self.assembly, self.source, self.scratch)
        assert self.asks

    def pin_field_orders(self) -> None:
        """Only a full run does: a trial is often made on a stand-in for the real table."""
        if self.limit is None and self.asks:
            self._field_orders.pin()

    @contextmanager
    def schedule(
        self, *, retry_errors: bool = False, on_rows: Callable[[int], None] = lambda count: None
    ) -> Iterator[Schedule]:
        with Worksheet(self.scratch) as sheet:
            parts = self.job, self.asks, self.source, sheet, self.store
            yield schedule(
                *parts, fresh=self.fresh, retry_errors=retry_errors, since=self._since, on_rows=on_rows
            )

    @contextmanager
    def until_published(self) -> Iterator[None]:
        if self.fresh:
            self.store.write_note(self._fresh_note, {"since": self.store.now()})
        yield
        if self.fresh or self._since:
            self.store.write_note(self._fresh_note, {})

    def stamp(self) -> str | None:
        """The same for as long as the output would be. None when the input cannot be told unchanged."""
        job, exclude = self.job, self._own_files()
        with job.blame("input"):
            source = source_stamp(
                self.places.input,
                base=job.base,
                params=job.params,
                exclude=exclude,
                by_content=self._shares_database,
            )
        formats = [(each.fingerprint, each.describe(), str(each.fields)) for each in self.formats.values()]
        parts = [__version__, job.as_json(), formats, self.model.identity, self.limit, source]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest() if source else None

    def _open_sink(self, key: str | None) -> Sink:
        job, output = self.job, self.places.output
        return open_sink(output, base=job.base, key=key, scratch=self.scratch, update_only=self._in_place)

    @cached_property
    def _shares_database(self) -> bool:
        names = self.places.input.database, self.places.output.database
        files = [(self.job.base / Path(name).expanduser()).resolve() for name in names if name]
        return len(files) == 2 and files[0] == files[1]

    @cached_property
    def _in_place(self) -> bool:
        """Whether the output is the very table that the job reads."""
        read, written = self.places.input.table, self.places.output.table
        if not (self._shares_database and read and written):
            return False
        from batchgen.io.duck import split_table

        if split_table(read.lower()) != split_table(written.lower()):
            return False
        if self.places.output.mode != "merge":
            raise JobError(
                f"replacing `{written}`, which the job reads, would undo what others write to it meanwhile. "
                "Use `mode: merge` with a `key`, or name another table."
            )
        return True

    @property
    def _output_key(self) -> str | None:
        if self.places.output.mode != "merge" or self.assembly.key is None:
            return None
        if self.assembly.key not in self.assembly.kept:
            raise self.job.error(("keep",), f"must include `{self.assembly.key}`, the key that `merge` uses.")
        return self.assembly.kept[self.assembly.key]

    @cached_property
    def _unlimited_source(self) -> Source:
        """A trial orders `fields()` as the full run will, so that it tries the same prompts."""
        return self.source if self.limit is None else self._open_source(MOST_CELLS)

    def _open_source(self, limit: int | None) -> Source:
        job, exclude = self.job, self._own_files()
        with job.blame("input"):
            return open_source(
                self.places.input,
                base=job.base,
                params=job.params,
                scratch=self.scratch,
                limit=limit,
                exclude=exclude,
            )

    def _own_files(self) -> list[Path]:
        """What a folder or a glob must not take for input."""
        in_file = self.places.output.path is not None
        outputs = [*self.sink.paths, *self.sink.beside(TRIAL).paths] if in_file else []
        return [self.store.folder, *outputs]


@contextmanager
def open_workspace(job: Job, *, limit: int | None = None, fresh: bool = False) -> Iterator[Workspace]:
    store = AnswerStore(Locations.of(job).state)
    with store.scratch() as scratch:
        yield Workspace(job, limit, fresh, store, scratch)


@contextmanager
def inspect_workspace(job: Job, *, limit: int | None = None) -> Iterator[Workspace]:
    """For a command that only looks. It spills beside a state that exists, and creates none."""
    store = AnswerStore(Locations.of(job).state)
    with store.scratch() if store.folder.exists() else tempfile.TemporaryDirectory("-batchgen") as scratch:
        yield Workspace(job, limit, False, store, Path(scratch))


def check_key(job: Job, assembly: Assembly, source: Source, scratch: Path) -> None:
    if assembly.key is not None and (repeat := first_duplicate(source, assembly.key)):
        first, second = repeat.rows
        value = "NULL" if repeat.value is None else repr(str(repeat.value)[:80])
        raise job.error(
            ("key",),
            f"`{assembly.key}` is not unique: rows {first:,} and {second:,} both have {value}. "
            "Name a unique column, or remove `key`.",
        )
