"""`batchgen status` and `batchgen gc`: how far a job is, and what its state holds."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from batchgen.io.sources.documents import DocumentSource
from batchgen.job.locations import Locations
from batchgen.job.spec import Job
from batchgen.pipeline.by_student import StudentRun
from batchgen.pipeline.history import History
from batchgen.pipeline.workspace import Workspace, open_workspace
from batchgen.store.answers import AnswerStore
from batchgen.summary import Summary

log = logging.getLogger(__name__)

_SHOWN = ("started", "ended", "host", "pid", "summary")


@dataclass(frozen=True)
class Status:
    rows: int
    answered_rows: int
    pending_prompts: int
    running: bool
    output: str
    output_exists: bool
    state: str
    stored_answers: int
    state_bytes: int
    last_run: dict[str, Any] | None


@dataclass(frozen=True)
class Sweep:
    state: str
    stored_answers: int
    unused: int
    dropped: bool
    freed_bytes: int


def read_status(job: Job) -> Status:
    """Takes no lock, so it works beside a run."""
    with open_workspace(job) as work:
        rows, answered_rows, pending = _progress(work)
        history, stats = History(work.state.store, work.tables.sink), work.state.store.stats()
        last = history.last()
        return Status(
            rows=rows,
            answered_rows=answered_rows,
            pending_prompts=pending,
            running=history.is_running(),
            output=work.tables.sink.name,
            output_exists=work.tables.sink.exists(),
            state=str(work.state.store.folder),
            stored_answers=stats.answers,
            state_bytes=stats.bytes,
            last_run={k: last[k] for k in _SHOWN if k in last} if last else None,
        )


def _progress(work: Workspace) -> tuple[int, int, int]:
    """Rows, answered rows and pending prompts. A student of the labels answers all the rows in one go."""
    if work.job.taught_by_labels:
        rows = StudentRun(work).count()["rows"]
        return rows, rows * History(work.state.store, work.tables.sink).recall(work.stamp(), Summary()), 0
    with work.scheduled() as schedule:
        return schedule.rows, schedule.answered_slots // schedule.slots_per_row, schedule.counts.pending


def sweep(job: Job, *, drop: bool) -> Sweep:
    """Finds the stored answers that no row of today's input needs, and with `drop` removes them."""
    if job.taught_by_labels:
        store = AnswerStore(Locations.of(job).state)
        log.warning("This job asks no model, so no stored answer can be told unused.")
        return Sweep(str(store.folder), store.stats().answers, 0, drop, 0)
    with (
        open_workspace(job) as work,
        work.tables.sink.lock() if drop else nullcontext(),
        work.state.store.out_of_use() if drop else nullcontext(),
        work.scheduled() as schedule,
    ):
        store, before = work.state.store, work.state.store.stats()
        if any(each.question.needs_priors for each in work.calibrated()):
            log.warning("The state has no priors for this job, so no answer can be told unused yet.")
            return Sweep(str(store.folder), before.answers, 0, drop, 0)
        unused = schedule.sheet.unused(store)
        if unused and (job.params or job.state):
            log.warning(
                "Answers for other parameters, or for another job or SQL function with this state, "
                "count as unused, and --yes drops them."
            )
        if not drop:
            return Sweep(str(store.folder), before.answers, unused, False, 0)
        schedule.sheet.drop_unused(store)
        if isinstance(work.tables.source, DocumentSource):
            work.tables.source.drop_unused()
        if schedule.cascade:
            schedule.cascade.drop_unused()
        store.compact()
        return Sweep(str(store.folder), before.answers, unused, True, before.bytes - store.stats().bytes)
