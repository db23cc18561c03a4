"""A job as a function from columns to a struct of its fields."""

import logging
import tempfile
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.integrations.sql.answering_thread import AnsweringThreads
from batchgen.integrations.sql.arguments import argument_names, read_rows
from batchgen.integrations.sql.lookup import AnswerLookup, CallSlot, as_slot
from batchgen.io.duck_types import in_utc
from batchgen.job.spec import Job
from batchgen.learning.embedder import Embedder
from batchgen.learning.labels import with_labels
from batchgen.pipeline.answer_columns import AnswerColumns, first_clash
from batchgen.pipeline.piece_answers import PieceAnswers
from batchgen.prompts.shelves import MemoryShelf
from batchgen.questions.binding import advice, bind, load_formats, runs_user_code
from batchgen.questions.prompter import Prompter
from batchgen.splitting.splitter import Splitter
from batchgen.store.answers import StoredAnswer, as_batch

log = logging.getLogger(__name__)


class JobFunction:
    def __init__(self, name: str, job: Job, args: Sequence[str] | None, threads: AnsweringThreads) -> None:
        if job.cascade:
            raise job.error(
                ("cascade",),
                "a SQL function sees a few rows at a time, and a cascade needs the whole table. Remove it, "
                "or use `batchgen run` with the query as its `input`.",
            )
        self.arguments = argument_names(name, job, args)
        if job.split and not job.split.merge:
            raise job.error(("split", "merge"), "a SQL function gives one value for each row. Remove it.")
        formats = load_formats(job)
        self._columns = AnswerColumns(job, formats)
        if clash := first_clash([field.name for field in self._columns.fields]):
            raise job.error(
                ("questions" if job.questions else "schema",),
                f"the fields `{clash[0]}` and `{clash[1]}` would clash. Rename one, or add prefix: llm_",
            )
        self.type = pa.struct([field for field in self._columns.fields if field.name != "_filled"])
        self.lookup = AnswerLookup(job, threads, checked=runs_user_code(job, formats))
        # An argument's type is known only when a query runs, and the templates take any.
        table = pa.schema([(argument, pa.string()) for argument in self.arguments])
        self._shelf = MemoryShelf()
        prompters = bind(job, self.lookup.model, formats, table, shelf=self._shelf)
        if job.labels:
            self._scratch = tempfile.TemporaryDirectory(
                prefix="batchgen-"
            )  # it lasts as long as the function
            scratch, store = Path(self._scratch.name), self.lookup.store
            embedder = Embedder(job, store, None if store else scratch)
            prompters = with_labels(job, prompters, table, None, scratch, embedder)
            self._with_labels = partial(with_labels, job, table=None, scratch=scratch, embedder=embedder)
        self._prompters = self.lookup.calibrated(prompters)
        self._by_types = {tuple(table.types): self._prompters} if job.labels else {}
        self._lock = threading.Lock()
        self._splitter = Splitter(job, prompters, table) if job.split else None
        used = {column for prompter in self._prompters for column in prompter.wording.columns}
        if unused := [argument for argument in self.arguments if argument not in used]:
            raise JobError(
                f"The prompt of `{name}` does not use `{unused[0]}`. Remove it from the arguments."
            )
        local = ["A SQL function runs in this process, so `cluster` has no effect."] if job.cluster else []
        for note in [*advice(job, self._prompters), *local]:
            log.warning("%s: %s", name, note)

    def __call__(self, *columns: pa.ChunkedArray) -> pa.Array:
        with self._shelf.for_now():
            return self._answer(columns)

    def _answer(self, columns: Sequence[pa.ChunkedArray]) -> pa.Array:
        rows = [dict(zip(self.arguments, cells, strict=True)) for cells in read_rows(columns)]
        labels: list[str | None] = []
        prompters = self._for_types(tuple(in_utc(column.type) for column in columns))
        pieces = list(map(self._splitter.pieces, rows)) if self._splitter else []
        asked = [piece.row for own in pieces for piece in own] or rows

        def slots() -> Iterator[CallSlot | StoredAnswer]:
            for row, *prompts in zip(asked, *(each.prompts(asked) for each in prompters), strict=True):
                for prompter, (outcome, label) in zip(prompters, prompts, strict=True):
                    labels.append(label)
                    yield as_slot(prompter, row, outcome)

        answers = as_batch(self.lookup.answer(slots())).append_column(
            "label", pa.array(labels, pa.large_string())
        )
        if self._splitter and rows:
            formats = [each.question.format for each in self._prompters]
            merged = PieceAnswers(formats, self._splitter.column, merge=True).batches(pieces, [answers])
            answers = pa.concat_batches(list(merged))
        arrays = self._columns.arrays(self._columns.settled(answers), rows)
        by_name = {field.name: array for field, array in zip(self._columns.fields, arrays, strict=True)}
        return pa.StructArray.from_arrays(
            [by_name[field.name] for field in self.type],
            fields=list(self.type),
            mask=pa.array([all(cell is None for cell in row.values()) for row in rows], pa.bool_()),
        )

    def _for_types(self, types: tuple[pa.DataType, ...]) -> list[Prompter]:
        """Labels are matched in the types of the arguments, as a run matches them in those of its input."""
        if not self._by_types:
            return self._prompters
        with self._lock:
            if types not in self._by_types:
                schema = pa.schema(zip(self.arguments, types, strict=True))
                self._by_types[types] = self._with_labels(self._prompters, schema)
            return self._by_types[types]
