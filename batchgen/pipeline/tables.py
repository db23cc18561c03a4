"""The table that a job reads and the one that it writes: those that its keys name, or two in memory."""

from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.io.sinks.memory_sink import MemorySink
from batchgen.io.sinks.opening import open_sink
from batchgen.io.sinks.sink import Sink
from batchgen.io.sinks.writers import TRIAL
from batchgen.io.sources.opening import open_source, source_stamp
from batchgen.io.sources.source import ArrowSource, Source
from batchgen.job.locations import Locations
from batchgen.job.spec import Job
from batchgen.pipeline.assembly import Assembly
from batchgen.questions.binding import load_formats


class WholeTable:
    """A table past its `--limit`. It is opened only if it is read."""

    def __init__(self, tables: "Tables") -> None:
        self.schema = tables.source.schema
        self._open = cache(tables.beyond_limit)

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return self._open().batches(columns)


class MemoryTables:
    """It has the members of `JobTables`."""

    def __init__(self, job: Job, table: pa.Table) -> None:
        self.formats = load_formats(job)
        self.limit: int | None = None
        self.source = ArrowSource(table)
        self.assembly = Assembly(job, self.formats, self.source.schema)
        self.sink = MemorySink()

    def beyond_limit(self, most: int | None = None) -> Source:
        return self.source

    def stamp(self) -> None:
        return None


class JobTables:
    """Each opens on first use, so that a command pays only for what it needs."""

    def __init__(self, job: Job, limit: int | None, scratch: Path, *, only_looks: bool = False) -> None:
        self.formats = load_formats(job)
        self.limit = limit
        self._job = job
        self._places = Locations.of(job)
        self._scratch = scratch
        self._parsed = [folder / "documents" for folder in [*[scratch] * only_looks, self._places.state]]

    @cached_property
    def source(self) -> Source:
        return self._open_source(self.limit)

    @cached_property
    def assembly(self) -> Assembly:
        job, table = self._job, self.source.schema
        if not self._in_place:
            return Assembly(job, self.formats, table)
        # Only the answers are written back, and never over a column that an earlier run did not add.
        added = (self._open_sink(None).metadata() or {}).get("columns", ())
        theirs = pa.schema(field for field in table if field.name not in added)
        key = Assembly(job.model_copy(update={"keep": None}), self.formats, theirs).key
        return Assembly(job.model_copy(update={"keep": {key: key}}), self.formats, theirs)

    @cached_property
    def sink(self) -> Sink:
        with self._job.blame("output"):
            return self._open_sink(self._output_key)

    def beyond_limit(self, most: int | None = None) -> Source:
        """What a full run would read, or at least its first `most` rows."""
        return self.source if self.limit is None else self._open_source(most)

    def stamp(self) -> str | None:
        """Changes with the input. None when it cannot be told unchanged."""
        job, exclude = self._job, self._own_files()
        with job.blame("input"):
            spec, by_content = self._places.input, self._shares_database
            return source_stamp(
                spec, base=job.base, params=job.params, exclude=exclude, by_content=by_content
            )

    def _open_source(self, limit: int | None) -> Source:
        job, spec, exclude = self._job, self._places.input, self._own_files()
        with job.blame("input"):
            return open_source(
                spec,
                base=job.base,
                params=job.params,
                scratch=self._scratch,
                limit=limit,
                exclude=exclude,
                parsed=self._parsed,
            )

    def _open_sink(self, key: str | None) -> Sink:
        base, output = self._job.base, self._places.output
        return open_sink(output, base=base, key=key, scratch=self._scratch, update_only=self._in_place)

    @cached_property
    def _shares_database(self) -> bool:
        names = self._places.input.database, self._places.output.database
        files = [(self._job.base / Path(name).expanduser()).resolve() for name in names if name]
        return len(files) == 2 and files[0] == files[1]

    @cached_property
    def _in_place(self) -> bool:
        """Whether the output is the very table that the job reads."""
        read, written = self._places.input.table, self._places.output.table
        if not (self._shares_database and read and written):
            return False
        from batchgen.io.duck import split_table

        if split_table(read.lower()) != split_table(written.lower()):
            return False
        if self._places.output.mode != "merge":
            raise JobError(
                f"replacing `{written}`, which the job reads, would undo what others write to it meanwhile. "
                "Use `mode: merge` with a `key`, or name another table."
            )
        return True

    @property
    def _output_key(self) -> str | None:
        if self._places.output.mode != "merge" or (key := self.assembly.key) is None:
            return None
        if key not in self.assembly.kept:
            raise self._job.error(("keep",), f"must include `{key}`, the key that `merge` uses.")
        return self.assembly.kept[key]

    def _own_files(self) -> list[Path]:
        """What a folder or a glob must not take for input."""
        in_file = self._places.output.path is not None
        outputs = [*self.sink.paths, *self.sink.beside(TRIAL).paths] if in_file else []
        return [self._places.state.absolute(), *outputs]


Tables = JobTables | MemoryTables
