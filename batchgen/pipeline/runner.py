"""The way of a row: source -> prompt -> plan -> Answerer -> store -> assemble -> sink."""

import logging
from collections.abc import Iterable, Iterator
from typing import Protocol

import pyarrow as pa

from batchgen.io.sinks.sink import Sink
from batchgen.io.sinks.writers import TRIAL
from batchgen.job.spec import Job
from batchgen.learning.merging import LABEL, STUDENT
from batchgen.pipeline.answerers import check_answerer
from batchgen.pipeline.assembly import Tally
from batchgen.pipeline.by_student import StudentRun
from batchgen.pipeline.generation import answer_pending
from batchgen.pipeline.history import History, now
from batchgen.pipeline.planner import Planner, Schedule
from batchgen.pipeline.progress import Options, Progress
from batchgen.pipeline.state import State
from batchgen.pipeline.tables import Tables
from batchgen.pipeline.workspace import Workspace, open_workspace
from batchgen.store.worksheet import Worksheet
from batchgen.summary import Summary
from batchgen.version import __version__

log = logging.getLogger(__name__)

TOO_MANY_ERRORS = 3


class Rows(Protocol):
    """The source of a run's prompts, and what their answers become: a table, or a file of requests."""

    job: Job
    state: State

    def stamp(self) -> str | None:
        """The same for as long as the output would be. None when the input cannot be told unchanged."""

    def check(self) -> pa.Schema:
        """Raises for all that can be told without rendering a row, and returns the output's schema."""

    def known(self) -> Iterable[pa.RecordBatch]:
        """The output's rows, with the columns that need no answer."""

    def prepare(self, progress: Progress) -> None:
        """Stores what the prompts take from the input as a whole, such as priors."""

    def schedule(self, planner: Planner) -> Schedule: ...

    def assemble(self, answers: Iterator[pa.RecordBatch], tally: Tally) -> Iterator[pa.RecordBatch]:
        """The output's batches, from each slot's answer."""

    def metadata(self) -> dict[str, object]:
        """What the output records about itself, besides the job and the model."""


def run_job(job: Job, options: Options | None = None, summary: Summary | None = None) -> Summary:
    """From the job's `input` to its `output`."""
    with Progress(options or Options(), summary or Summary()).running() as progress:
        limit, fresh = progress.options.limit, progress.options.fresh
        with open_workspace(job, limit=limit, fresh=fresh) as work, work.tables.sink.lock():
            run_rows(work, _destination(work.tables, progress.options), progress)
    return progress.summary


def run_rows(rows: Rows, sink: Sink, progress: Progress) -> None:
    """Does nothing when the last run's output is still the right one. The caller holds the sink's lock."""
    if isinstance(rows, Workspace) and rows.job.taught_by_labels:
        _run_student(rows, sink, progress)
        return
    job, state, summary, options = rows.job, rows.state, progress.summary, progress.options
    with summary.loading():
        model = state.model
    summary.model, summary.revision = model.name, model.revision
    summary.cost = summary.cost or (0.0 if job.model.price else None)
    summary.output, summary.state = sink.name, str(state.store.folder)
    history, stamp = History(state.store, sink), rows.stamp()
    if not (state.fresh or options.retry_errors) and history.recall(stamp, summary):
        return
    check_answerer(job)
    with summary.loading(), job.blame("model"):
        model.load_tokenizer()
    schema = rows.check()
    with job.blame("output"):
        sink.check(schema, rows.known())
    with history.recording(stamp, summary, fresh=state.fresh) as record, state.open_for_run():
        rows.prepare(progress)
        progress.enter("planning")
        with state.until_published(), Worksheet(state.scratch) as sheet:
            planner = Planner(sheet, state, retry_errors=options.retry_errors, on_rows=progress.count_rows)
            schedule = rows.schedule(planner)
            summary.empty = planner.empty
            planner.warn_of_empty_rows()
            done = answer_pending(job, model, schedule, state.store, progress)
            record.answers, record.repeatable = schedule.counts.keyed, done.repeatable
            about = {"model": summary.model, "revision": summary.revision or model.identity}
            sink.publish(
                schema, _judged(rows, done.answers, progress), _metadata(rows, record.id, summary) | about
            )
        state.store.compact()


def _run_student(work: Workspace, sink: Sink, progress: Progress) -> None:
    """With `cascade: {teacher: labels}` the line is source -> student -> assemble -> sink."""
    state, summary = work.state, progress.summary
    summary.output, summary.state = sink.name, str(state.store.folder)
    history, stamp = History(state.store, sink), work.stamp()
    if not state.fresh and history.recall(stamp, summary):
        return
    schema, run = work.check(), StudentRun(work)
    with work.job.blame("output"):
        sink.check(schema, work.known())
    with history.recording(stamp, summary, fresh=state.fresh) as record:
        progress.enter("teaching")
        run.teach(progress.report)
        summary.cascade = run.report()
        progress.enter("scoring")
        answers = run.answers(progress.count_rows)
        progress.enter("publishing")
        metadata = _metadata(work, record.id, summary) | {"model": "a student of the labels"}
        sink.publish(schema, _judged(work, answers, progress), metadata)


def _judged(rows: Rows, answers: Iterator[pa.RecordBatch], progress: Progress) -> Iterator[pa.RecordBatch]:
    """The output's batches. After the last, the summary has its counts and its verdict."""
    summary, tally = progress.summary, Tally()
    for batch in rows.assemble(answers, tally):
        yield batch
        progress.options.watch(summary)
    summary.ok, summary.truncated, summary.skipped, summary.errors = tally.statuses.values()
    summary.rows, summary.error_rate = sum(tally.statuses.values()), tally.new_failed / max(tally.new, 1)
    summary.by_label, summary.by_student = tally.sources[LABEL], tally.sources[STUDENT]
    for failure in tally.failures:
        log.warning("%s", failure)
    if summary.error_rate > rows.job.max_error_rate:
        summary.exit_code = TOO_MANY_ERRORS
        log.error(
            "%s of the %s new rows failed or were closed at `max_tokens`, which is more than "
            "`max_error_rate` (%s) allows. The output gives each one's reason, in `_error` if it is a table.",
            *(f"{tally.new_failed:,}", f"{tally.new:,}", rows.job.max_error_rate),
        )


def _destination(tables: Tables, options: Options) -> Sink:
    sink = tables.sink
    if tables.limit is None or options.output_named or not sink.exists():
        return sink
    if (sink.metadata() or {}).get("limit") is not None:
        return sink
    trial = sink.beside(TRIAL)
    log.warning("%s holds a full run, so this limited one goes to %s.", sink.name, trial.name)
    return trial


def _metadata(rows: Rows, run_id: str, summary: Summary) -> dict[str, object]:
    return {
        "version": __version__,
        "job": rows.job.as_json(),
        **rows.metadata(),
        **({"cascade": summary.cascade} if summary.cascade else {}),
        "written": now(),
        "run": run_id,
    }
