"""Reads a job's output back, whatever its form, and copies chosen columns into DuckDB."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from batchgen.errors import JobError
from batchgen.gold.fields import AnswerField, Path, answer_fields
from batchgen.io.arrow_types import is_text
from batchgen.io.batches import gathered
from batchgen.io.columns import match_name
from batchgen.io.duck import Session
from batchgen.io.formats import format_of
from batchgen.io.sinks.text_writers import ESCAPED_FORMULA
from batchgen.io.sources.opening import open_source
from batchgen.io.sources.source import Source
from batchgen.io.specs import InputSpec
from batchgen.job.locations import Locations
from batchgen.pipeline.workspace import Workspace
from batchgen.prompts.cells import read_column
from batchgen.quality.spelling import Spelling

log = logging.getLogger(__name__)

# Keys that do not change an answer.
_INCIDENTAL = {"input", "output", "state", "engine", "cluster", "max_error_rate", "key", "keep"}


@dataclass(frozen=True)
class Column:
    """A column of DuckDB's copy: where its values are, and what is made of them."""

    path: Path
    convert: Callable[[pa.Array], pa.Array]


class Table:
    """Rows in which a struct may also be JSON text, as it is in CSV."""

    def __init__(self, source: Source, name: str, *, escaped: bool = False) -> None:
        self.source = source
        self.name = name
        self.columns: list[str] = source.schema.names
        self._escaped = escaped

    def type_of(self, column: str) -> pa.DataType:
        return self.source.schema.field(column).type

    def copy(self, db: Session, name: str, columns: Mapping[str, Column]) -> int:
        """Creates the table `name`, with the row's number from 0 as `n`. Returns the number of rows."""
        wanted = list(dict.fromkeys(column.path[0] for column in columns.values()))
        count = 0

        def converted(batch: pa.RecordBatch) -> pa.RecordBatch:
            nonlocal count
            reader, start, count = self._reader(batch), count, count + batch.num_rows
            arrays = {key: column.convert(reader(column.path)) for key, column in columns.items()}
            return pa.record_batch({"n": pa.arange(start, count), **arrays})

        def insert(table: pa.Table) -> None:
            db.connection.from_arrow(table).insert_into(name)

        empty = pa.RecordBatch.from_pylist([], pa.schema(map(self.source.schema.field, wanted)))
        db.call(lambda: db.connection.from_arrow(pa.table(converted(empty))).create(name))
        for table in gathered(map(converted, self.source.batches(wanted)), rows=1 << 17, size=32 << 20):
            db.call(partial(insert, table))
        return count

    def rows(self, numbers: Sequence[int], columns: Sequence[str]) -> dict[int, dict[str, Any]]:
        """A few rows, by their numbers."""
        found: dict[int, dict[str, Any]] = {}
        start, last = 0, max(numbers, default=-1)
        for batch in self.source.batches(list(dict.fromkeys(columns))) if numbers else ():
            for number in numbers:
                if 0 <= number - start < batch.num_rows:
                    reader = self._reader(batch.slice(number - start, 1))
                    found[number] = {column: read_column(reader((column,)))[0] for column in columns}
            if (start := start + batch.num_rows) > last:
                break
        return found

    def _reader(self, batch: pa.RecordBatch) -> Callable[[Path], pa.Array]:
        parsed: dict[str, list[Any]] = {}

        def read(path: Path) -> pa.Array:
            values = batch[path[0]]
            if len(path) > 1 and is_text(values.type):
                if path[0] not in parsed:
                    parsed[path[0]] = list(map(_parse, values.to_pylist()))
                return pa.array([_member(value, path[1:]) for value in parsed[path[0]]], pa.string())
            for step in path[1:]:
                present = pa.types.is_struct(values.type) and step in values.type.names
                values = pc.struct_field(values, [step]) if present else pa.nulls(len(values))
            if self._escaped and is_text(values.type):
                values = pc.replace_substring_regex(values, ESCAPED_FORMULA.pattern, r"\1")
            return values

        return read


class Output(Table):
    def __init__(self, work: Workspace, *, check_job: bool = True) -> None:
        job, spec, sink = work.job, Locations.of(work.job).output, work.tables.sink
        if not sink.exists():
            raise JobError(f"There is no output at {sink.name} yet. Run the job first.")
        form = spec.format or (format_of(spec.path) if spec.path else None)
        place = spec.model_dump(include={"path", "database", "table", "endpoint", "region"})
        options: dict[str, Any] = {"hive": False, "format": form} if spec.path else {}
        if is_delimited := form in ("csv", "tsv"):
            options |= {"delimiter": "," if form == "csv" else "\t", "quote": '"', "skip": 0}
        with job.blame("output"):
            reading = InputSpec(**place, **options)
            source = open_source(reading, base=job.base, params={}, scratch=work.state.scratch, limit=None)
        super().__init__(source, sink.name, escaped=is_delimited and spec.escape_formulas)

        self.work = work
        self.fields = answer_fields(job)
        self.metadata = sink.metadata() or {}
        self.samples = job.samples or 1
        self.key = self.kept(job.key) if job.key else None
        if not self.columns:
            raise JobError(f"{self.name} has no rows.")
        needed = ["_status", *(field.path[0] for field in self.fields)]
        if missing := [name for name in needed if name not in self.columns]:
            raise JobError(
                f"{self.name} has no column `{missing[0]}`. Run the job again to bring it up to date."
            )
        if check_job and (changed := self._changed_keys()):
            log.warning(
                "The job's %s changed since %s was written. Run it again to see the effect.",
                *(" and ".join(f"`{key}`" for key in changed), self.name),
            )

    @property
    def input_columns(self) -> list[str]:
        own = {field.path[0] for field in self.fields}
        own |= {"_status", "_error", "_filled", "_thinking", "_confidence", "_sample", "_source"}
        own |= {"_spans"} if any(each.quoted for each in self.work.tables.formats.values()) else set()
        return [name for name in self.columns if name not in own]

    def kept(self, column: str) -> str | None:
        """The output's name for a column of the input."""
        if (keep := self.work.job.keep) is not None:
            listed = match_name(list(keep), column)
            return None if listed is None else match_name(self.input_columns, keep[listed])
        return match_name(self.input_columns, column)

    def origin(self, column: str) -> str:
        """The input's name for a column that the output kept."""
        keep = self.work.job.keep or {}
        return next((old for old, new in keep.items() if new == column), column)

    def copy_answers(
        self,
        db: Session,
        name: str,
        fields: Sequence[tuple[AnswerField, Spelling]],
        *,
        more: Mapping[str, Column] | None = None,
    ) -> int:
        """Field i becomes `a{i}`, its confidence `c{i}`, and whether the model answered `ok{i}`."""
        columns = {"status": Column(("_status",), as_text), **(more or {})}
        # A search engine's export has a `_source` of its own, which is a record.
        has_source = "_source" in self.columns and not self.type_of("_source").num_fields
        columns["is_label"] = Column(("_source" if has_source else "_status",), _is_label)
        if self.key is not None:
            columns["key"] = Column((self.key,), as_key)
        for number, (field, spelling) in enumerate(fields):
            confidence = field.confidence if field.confidence[0] in self.columns else None
            columns |= {
                f"a{number}": Column(field.path, spelling.for_answers.column),
                f"ok{number}": Column(field.status, _was_answered),
                f"c{number}": Column(confidence or field.status, _as_number if confidence else _no_numbers),
            }
        return self.copy(db, name, columns)

    def _changed_keys(self) -> list[str]:
        now = self.work.job.as_json()
        then = self.metadata.get("job", now)
        return [key for key in now | then if key not in _INCIDENTAL and now.get(key) != then.get(key)]


def as_text(values: pa.Array) -> pa.Array:
    return values.cast(pa.string())


def as_key(values: pa.Array) -> pa.Array:
    """Keys are the same when they are written the same, since CSV has no types."""
    is_plain = is_text(values.type) or pa.types.is_integer(values.type)
    return as_text(values) if is_plain else Spelling.of_type(pa.string()).column(values)


def _was_answered(statuses: pa.Array) -> pa.Array:
    return pc.is_in(as_text(statuses), pa.array(["ok", "truncated"]))


def _is_label(sources: pa.Array) -> pa.Array:
    return pc.is_in(as_text(sources), pa.array(["label"]))


def _as_number(values: pa.Array) -> pa.Array:
    return values.cast(pa.float64())


def _no_numbers(values: pa.Array) -> pa.Array:
    return pa.nulls(len(values), pa.float64())


def _parse(text: str | None) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(text or "null")
    return None


def _member(value: object, steps: Sequence[str]) -> str | None:
    for step in steps:
        value = value.get(step) if isinstance(value, dict) else None
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)
