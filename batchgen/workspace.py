"""A job with its model, state, input and output opened: where every command starts."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from batchgen.asking import Ask, advice, bind, load_formats
from batchgen.assembly import Assembly
from batchgen.io import (
    AnswerStore,
    Sink,
    Source,
    Worksheet,
    first_duplicate,
    open_sink,
    open_source,
    source_stamp,
)
from batchgen.job import Job
from batchgen.language_model import LanguageModel
from batchgen.locations import Locations
from batchgen.pinning import pinned_model
from batchgen.planner import Schedule, schedule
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
        self._fresh = fresh

    @cached_property
    def model(self) -> LanguageModel:
        return pinned_model(self.job, None if self._fresh else self.store)

    @cached_property
    def sink(self) -> Sink:
        with self.job.blame("output"):
            return open_sink(
                self.places.output, base=self.job.base, key=self._output_key, scratch=self.scratch
            )

    @cached_property
    def source(self) -> Source:
        job, exclude = self.job, self._own_files()
        with job.blame("input"):
            return open_source(
                self.places.input,
                base=job.base,
                params=job.params,
                scratch=self.scratch,
                limit=self.limit,
                exclude=exclude,
            )

    @cached_property
    def assembly(self) -> Assembly:
        return Assembly(self.job, self.formats, self.source.schema)

    @cached_property
    def asks(self) -> list[Ask]:
        table = self.source.schema
        asks = bind(self.job, self.model, self.formats, table)
        for note in advice(self.job, asks):
            log.warning("%s", note)
        return asks

    def check(self) -> None:
        """Raises for all that is wrong with the job and can be told without rendering a row."""
        with self.job.blame("engine", "kernels"):
            self.job.engine.native_build()
        check_key(self.job, self.assembly, self.source, self.scratch)
        assert self.asks

    @contextmanager
    def schedule(
        self, *, retry_errors: bool = False, on_rows: Callable[[int], None] = lambda count: None
    ) -> Iterator[Schedule]:
        with Worksheet(self.scratch) as sheet:
            options = {"fresh": self._fresh, "retry_errors": retry_errors}
            yield schedule(self.job, self.asks, self.source, sheet, self.store, **options, on_rows=on_rows)

    def stamp(self) -> str | None:
        """The same for as long as the output would be. None when the input cannot be told unchanged."""
        job, exclude = self.job, self._own_files()
        with job.blame("input"):
            source = source_stamp(self.places.input, base=job.base, params=job.params, exclude=exclude)
        formats = [(each.fingerprint, each.describe(), str(each.fields)) for each in self.formats.values()]
        parts = [__version__, job.as_json(), formats, self.model.identity, self.limit, source]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest() if source else None

    @property
    def _output_key(self) -> str | None:
        if self.places.output.mode != "merge" or self.assembly.key is None:
            return None
        if self.assembly.key not in self.assembly.kept:
            raise self.job.error(("keep",), f"must include `{self.assembly.key}`, the key that `merge` uses.")
        return self.assembly.kept[self.assembly.key]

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


def check_key(job: Job, assembly: Assembly, source: Source, scratch: Path) -> None:
    if assembly.key is not None and (repeat := first_duplicate(source, assembly.key, scratch)):
        first, second = repeat.rows
        value = "NULL" if repeat.value is None else repr(str(repeat.value)[:80])
        raise job.error(
            ("key",),
            f"`{assembly.key}` is not unique: rows {first:,} and {second:,} both have {value}. "
            "Name a unique column, or remove `key`.",
        )
