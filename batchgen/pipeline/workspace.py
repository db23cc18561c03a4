"""A job with its state and its tables opened: where every command starts."""

import hashlib
import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from batchgen.cascade.cascade import Cascade
from batchgen.cascade.table import PromptTable
from batchgen.cascade.targets import Target, find_targets
from batchgen.errors import require_extra
from batchgen.io.sources.duplicates import first_duplicate
from batchgen.io.sources.source import Source
from batchgen.job.locations import Locations
from batchgen.job.spec import Job
from batchgen.learning.labels import labels_stamp, with_labels
from batchgen.pipeline.assembly import Tally
from batchgen.pipeline.calibration import calibrated, store_priors
from batchgen.pipeline.piece_answers import PieceAnswers
from batchgen.pipeline.planner import Planner, Schedule
from batchgen.pipeline.progress import Progress
from batchgen.pipeline.state import State
from batchgen.pipeline.tables import JobTables, Tables, WholeTable
from batchgen.prompts.ordering import MOST_CELLS
from batchgen.prompts.shelves import FolderShelf
from batchgen.questions.binding import advice, bind, runs_user_code
from batchgen.questions.field_orders import FieldOrders
from batchgen.questions.first_rows import check_first_rows
from batchgen.questions.prompter import Prompter
from batchgen.splitting.piece_source import PieceSource
from batchgen.splitting.splitter import Splitter
from batchgen.store.answers import AnswerStore
from batchgen.store.worksheet import Worksheet
from batchgen.version import __version__

log = logging.getLogger(__name__)


class Workspace:
    """It is the `Rows` that a run takes, for a job over a table."""

    def __init__(self, job: Job, state: State, tables: Tables) -> None:
        self.job = job
        self.state = state
        self.tables = tables
        # A trial orders `fields()` as the full run will, so that it tries the same prompts.
        self._orders = FieldOrders(state.store, lambda: tables.beyond_limit(MOST_CELLS), fresh=state.fresh)

    @cached_property
    def prompters(self) -> list[Prompter]:
        table = self.tables.source.schema
        shelf = FolderShelf(self.state.scratch / "pictures")
        prompters = bind(self.job, self.state.model, self.tables.formats, table, self._orders, shelf)
        return with_labels(
            self.job, prompters, table, WholeTable(self.tables), self.state.scratch, self.state.embedder
        )

    @cached_property
    def pieces(self) -> PieceSource | None:
        """With `split`, the rows that are asked in place of the input's."""
        if self.job.split is None:
            return None
        source = self.tables.source
        return PieceSource(source, Splitter(self.job, self.prompters, source.schema), self.state.scratch)

    @property
    def output_source(self) -> Source:
        """The rows that the output has."""
        if self.job.split and not self.job.split.merge and self.pieces:
            return self.pieces
        return self.tables.source

    @cached_property
    def targets(self) -> list[Target | None]:
        """With `cascade`, what its student is to learn of each question."""
        with self.job.blame("cascade"):
            require_extra("learn", "sklearn")
        return find_targets(self.job, self.tables.formats)

    def stamp(self) -> str | None:
        source, forms = self.tables.stamp(), self.tables.formats.values()
        if runs_user_code(self.job, self.tables.formats):
            return None  # the user's code may have changed, or whatever it reads
        if self.job.shows_pictures:
            return None  # a file that a cell names may have changed
        formats = [(each.fingerprint, each.describe(), str(each.fields)) for each in forms]
        parts = [
            __version__,
            self.job.as_json(),
            formats,
            None if self.job.taught_by_labels else self.state.model.identity,
            self.tables.limit,
            source,
        ]
        if self.job.labels:
            parts += [source := source and labels_stamp(self.job)]
            parts += [self.state.embedder.identity] if self.job.labels.nearest else []
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest() if source else None

    def check(self) -> pa.Schema:
        key = self.tables.assembly.key
        if key is not None and (repeat := first_duplicate(self.tables.source, key)):
            first, second = repeat.rows
            value = "NULL" if repeat.value is None else repr(str(repeat.value)[:80])
            raise self.job.error(
                ("key",),
                f"`{key}` is not unique: rows {first:,} and {second:,} both have {value}. "
                "Name a unique column, or remove `key`.",
            )
        if self.job.cascade:
            _ = self.targets
        if not self.job.taught_by_labels:
            check_first_rows(self.job, self.prompters, self.tables.source)
            for note in advice(self.job, self.prompters):
                log.warning("%s", note)
        _ = self.pieces
        return self.tables.assembly.schema

    def known(self) -> Iterator[pa.RecordBatch]:
        return self.tables.assembly.kept_batches(self.output_source)

    def prepare(self, progress: Progress) -> None:
        self.state.embedder.watch = progress.report
        store, prompters = self.state.store, self.prompters  # binding them chooses the orders
        if self.tables.limit is None:  # a trial is often made on a stand-in for the real table
            self._orders.pin()
        known = prompters if self.state.fresh else self.calibrated(adopt=True)
        if lacking := [each for each in known if each.question.needs_priors]:
            store_priors(self.job, lacking, self.tables.beyond_limit(), store, progress)

    def calibrated(self, *, adopt: bool = False) -> list[Prompter]:
        return calibrated(self.job, self.prompters, self.state.store, self.tables.beyond_limit, adopt=adopt)

    def schedule(self, planner: Planner) -> Schedule:
        prompters = self.calibrated()
        schedule = planner.schedule_table(self.pieces or self.tables.source, prompters, self.job.samples or 1)
        if self.job.cascade is None:
            return schedule
        sheet, state = schedule.sheet, self.state
        prompt_of = sheet.prompt_of.reshape(-1, len(prompters))
        table = PromptTable(sheet.keys, prompt_of, sheet.failed(), prompters, self.targets, schedule.chosen)
        cascade = Cascade(
            *(self.job.cascade, table, sheet, state.store, state.embedder, schedule.rejections),
            since=state.since,
            fresh=state.fresh,
        )
        return replace(schedule, counts=cascade.divide(), cascade=cascade)

    @contextmanager
    def scheduled(self) -> Iterator[Schedule]:
        """For a command that only looks at the schedule."""
        with Worksheet(self.state.scratch) as sheet:
            yield self.schedule(Planner(sheet, self.state))

    def assemble(self, answers: Iterator[pa.RecordBatch], tally: Tally) -> Iterator[pa.RecordBatch]:
        if self.job.split and self.pieces:
            formats = [*self.tables.formats.values()] * (self.job.samples or 1)
            merging = PieceAnswers(formats, self.pieces.splitter.column, merge=self.job.split.merge)
            answers = merging.batches(self.pieces.by_row(), answers)
        return self.tables.assembly.batches(self.output_source, answers, tally)

    def metadata(self) -> dict[str, object]:
        assembly = self.tables.assembly
        return {"limit": self.tables.limit, "columns": assembly.schema.names[len(assembly.kept) :]}


@contextmanager
def open_workspace(job: Job, *, limit: int | None = None, fresh: bool = False) -> Iterator[Workspace]:
    store = AnswerStore(Locations.of(job).state)
    with store.scratch() as scratch:
        state = State(job, store, scratch, fresh=fresh, destination=_destination(job, limit))
        yield Workspace(job, state, JobTables(job, limit, scratch))


@contextmanager
def inspect_workspace(job: Job, *, limit: int | None = None) -> Iterator[Workspace]:
    """For a command that only looks. It spills beside a state that exists, and creates none."""
    store = AnswerStore(Locations.of(job).state)
    with store.scratch() if store.folder.exists() else tempfile.TemporaryDirectory("-batchgen") as scratch:
        state = State(job, store, Path(scratch), destination=_destination(job, limit), only_looks=True)
        yield Workspace(job, state, JobTables(job, limit, state.scratch, only_looks=True))


def _destination(job: Job, limit: int | None) -> str:
    return f"{Locations.of(job).output.model_dump_json()} {limit}"
