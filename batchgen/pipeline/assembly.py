"""Puts the output together: each input row's kept columns beside its answers, in input order."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchgen.grammar import AnswerFormat
from batchgen.grammar.answer import ADJUSTED
from batchgen.io.batches import bounded
from batchgen.io.sources.source import Source
from batchgen.job.spec import Job
from batchgen.pipeline.answer_columns import STATUS_COLUMNS, STATUSES, AnswerColumns, first_clash, severity
from batchgen.prompts.cells import rows_of
from batchgen.prompts.template import find_column
from batchgen.splitting.piece_source import NUMBERING

_SAMPLE = pa.field("_sample", pa.int64())
_BATCH_SLOTS = 8192
_NAMED_FAILURES = 3


@dataclass
class Tally:
    """What the output rows turned out to be."""

    statuses: dict[str, int] = field(default_factory=lambda: dict.fromkeys(STATUSES, 0))
    sources: Counter[str] = field(default_factory=Counter)
    new: int = 0  # rows not wholly answered from the state
    new_failed: int = 0  # those of them that failed, or that the engine closed
    failures: list[str] = field(default_factory=list)  # the first few, each with its row's name


class Assembly:
    def __init__(self, job: Job, formats: Mapping[str | None, AnswerFormat], table: pa.Schema) -> None:
        self._answers = AnswerColumns(job, formats)
        self._samples = job.samples
        with job.blame("key"):
            self.key = find_column(table, job.key) if job.key is not None else None
        with job.blame("questions" if job.questions else "schema"):
            self._quoted = list(dict.fromkeys(find_column(table, name) for name in self._answers.quoted))
        with job.blame("keep"):
            self.kept = _kept(job.keep, table)
        kept = [table.field(old).with_name(new) for old, new in self.kept.items()]
        numbering = NUMBERING if job.split and not job.split.merge else ()
        self._numbering = [each.name for each in numbering]
        self.schema = pa.schema(
            [*kept, *self._answers.fields, *numbering, *([_SAMPLE] if job.samples else [])]
        )
        self._check_names(job)

    def batches(
        self, source: Source, answers: Iterator[pa.RecordBatch], tally: Tally
    ) -> Iterator[pa.RecordBatch]:
        samples, first_row = self._samples or 1, 0
        slots = samples * self._answers.slots_per_row
        queue = _Queue(answers)
        columns = list(
            dict.fromkeys(
                [*self.kept, *self._quoted, *self._numbering, *([self.key] if self.key is not None else [])]
            )
        )
        for rows in bounded(source.batches(columns), rows=max(1, _BATCH_SLOTS // slots)):
            own = self._answers.settled(queue.take(rows.num_rows * slots))
            self._count(own, rows, first_row, tally)
            cells = rows_of(rows.select(self._quoted)) if self._quoted else ()
            quoted = [row for row in cells for _ in range(samples)]
            arrays = [_repeated(rows[name], samples) for name in self.kept] + self._answers.arrays(
                own, quoted
            )
            arrays += [_repeated(rows[name], samples) for name in self._numbering]
            if self._samples:
                arrays.append(pa.array(np.tile(np.arange(samples), rows.num_rows), _SAMPLE.type))
            yield pa.RecordBatch.from_arrays(arrays, schema=self.schema)
            first_row += rows.num_rows
        if sum(batch.num_rows for batch in answers):  # reading to the end also removes the spill files
            raise RuntimeError("there are more answers than rows")

    def kept_batches(self, source: Source) -> Iterator[pa.RecordBatch]:
        """The kept columns, as many times as there are samples."""
        for rows in source.batches(list(self.kept)):
            yield from [rows] * (self._samples or 1)

    def _check_names(self, job: Job) -> None:
        if clash := first_clash(list(self.kept.values())) if job.keep is not None else None:
            raise job.error(("keep",), f"`{clash[0]}` and `{clash[1]}` clash. Rename one of them.")
        added = self.schema.names[len(self.kept) :]
        if own := next((name for name in self.kept.values() if name.lower() in STATUS_COLUMNS), None):
            raise job.error(
                ("keep",), f"`{own}` is one of batchgen's own columns. Rename it: {_rename(own)}."
            )
        place = "questions" if job.questions else next(iter(job.forms), "prompt")
        if clash := first_clash([name for name in added if name not in STATUS_COLUMNS]):
            raise job.error((place,), f"the columns `{clash[0]}` and `{clash[1]}` would clash. Rename one.")
        if clash := first_clash(added):
            raise job.error(
                (place,), f"the field `{clash[0]}` clashes with a status column. Add prefix: llm_"
            )
        taken = {name.lower(): name for name in added}
        for old, new in self.kept.items():
            if new.lower() in taken:
                remedy = (
                    ""
                    if new.lower() in (_SAMPLE.name, *self._numbering, "_source", "_spans")
                    else "Add prefix: llm_ to the job. Or "
                )
                raise job.error(
                    (place,),
                    f"the new column `{taken[new.lower()]}` clashes with the input's column `{old}`. "
                    f"{remedy}{'rename' if remedy else 'Rename'} or leave out the input's: {_rename(old)}.",
                )

    def _count(self, answers: pa.RecordBatch, rows: pa.RecordBatch, first_row: int, tally: Tally) -> None:
        def by_row(flags: np.ndarray) -> np.ndarray:
            worst: np.ndarray = flags.reshape(-1, self._answers.slots_per_row).max(axis=1)
            return worst

        levels = severity(answers["status"])
        new = answers["new"].to_numpy(zero_copy_only=False)
        only_cut = answers["only_cut"].to_numpy(zero_copy_only=False)
        adjusted = pc.starts_with(answers["error"], ADJUSTED).fill_null(False).to_numpy(zero_copy_only=False)
        failed = new & np.isin(levels, (STATUSES.index("truncated"), STATUSES.index("error")))
        failed &= ~(only_cut | adjusted)
        for status, count in zip(STATUSES, np.bincount(by_row(levels), minlength=len(STATUSES)), strict=True):
            tally.statuses[status] += int(count)
        tally.sources.update(
            {
                each["values"]: each["counts"]
                for each in self._answers.sources(answers).value_counts().to_pylist()
            }
        )
        tally.new += int(by_row(new).sum())
        tally.new_failed += int(by_row(failed).sum())
        for slot in map(int, failed.nonzero()[0][: _NAMED_FAILURES - len(tally.failures)]):
            row = slot * rows.num_rows // answers.num_rows
            name = f"row {first_row + row + 1}" if self.key is None else f"{self.key} {rows[self.key][row]}"
            tally.failures.append(f"{name[:80]}: {answers['error'][slot]}")


class _Queue:
    """Hands out a stream's rows in whatever portions are asked for."""

    def __init__(self, batches: Iterator[pa.RecordBatch]) -> None:
        self._batches = batches
        self._held: list[pa.RecordBatch] = []

    def take(self, count: int) -> pa.RecordBatch:
        while sum(batch.num_rows for batch in self._held) < count:
            self._held.append(next(self._batches))
        whole = pa.concat_batches(self._held) if len(self._held) > 1 else self._held[0]
        self._held = [whole.slice(count)]
        return whole.slice(0, count)


def _kept(keep: Mapping[str, str] | None, table: pa.Schema) -> dict[str, str]:
    """Input column -> output column. One that is listed under a looser spelling keeps its own."""
    if keep is None:
        return {name: name for name in table.names if name.lower() not in STATUS_COLUMNS}
    return {(column := find_column(table, old)): column if new == old else new for old, new in keep.items()}


def _repeated(array: pa.Array, times: int) -> pa.Array:
    if times == 1:
        return array
    try:
        return array.take(np.repeat(np.arange(len(array)), times))
    except pa.ArrowNotImplementedError:  # views and run-end encoding
        return pa.concat_arrays([array.slice(row, 1) for row in range(len(array)) for _ in range(times)])


def _rename(column: str) -> str:
    return f"keep: {{{column}: old_{column.lstrip('_')}, ...}}"
