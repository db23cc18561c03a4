"""The way of a row: source -> render -> plan -> tokenize -> engine -> validate -> state -> publish."""

import logging
import secrets
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import pyarrow as pa

from batchgen.answering.engines import EngineStarter, RequestEngine, start_local_engine
from batchgen.answering.local import Answered, Generation, counted_step
from batchgen.engine.request import Completion
from batchgen.engine.settings import Demand
from batchgen.errors import BatchgenError, Unfinished
from batchgen.io.sinks.sink import Sink
from batchgen.io.sources.source import Source
from batchgen.job.spec import Job
from batchgen.model.language_model import LanguageModel
from batchgen.model.pinning import pin
from batchgen.pipeline.assembly import Assembly, Tally
from batchgen.pipeline.calibration import calibrated, store_priors
from batchgen.pipeline.history import History, now
from batchgen.pipeline.planner import Schedule
from batchgen.pipeline.workspace import TRIAL, Workspace, open_workspace
from batchgen.questions.binding import Ask
from batchgen.store.answers import AnswerStore
from batchgen.store.saving import Saver
from batchgen.summary import Phase, Summary
from batchgen.version import __version__

log = logging.getLogger(__name__)

TOO_MANY_ERRORS = 3


@dataclass(frozen=True)
class Options:
    limit: int | None = None
    output_named: bool = False  # by the caller, so that even a limited run may replace it
    max_time: float | None = None  # seconds
    fresh: bool = False
    retry_errors: bool = False
    watch: Callable[[Summary], None] = lambda summary: None  # called often, so it must be quick
    start_engine: EngineStarter = start_local_engine


@dataclass
class Run:
    """One run of a job. `summary` is kept up to date, and so also describes a run that raised."""

    job: Job
    options: Options = field(default_factory=Options)
    summary: Summary = field(default_factory=Summary)
    _repeatable: bool = True  # whether another run would publish the same
    _answers: int = 0  # how many that run would reuse
    _id: str = field(default_factory=lambda: secrets.token_hex(8))  # ties the output to the history

    def execute(self) -> Summary:
        options, summary = self.options, self.summary
        try:
            with open_workspace(self.job, limit=options.limit, fresh=options.fresh) as work, work.sink.lock():
                self.options, sink = replace(options, fresh=work.fresh), self._destination(work)
                with summary.loading():
                    model = work.model
                summary.model, summary.revision = model.checkpoint.name, model.checkpoint.commit
                summary.output, summary.state = sink.name, str(work.store.folder)
                history, stamp = History(work.store, sink), work.stamp()
                if options.fresh or options.retry_errors or not history.recall(stamp, summary):
                    with summary.loading(), self.job.blame("model"):
                        assert model.vocabulary
                    work.check()
                    with self.job.blame("output"):
                        sink.check(work.assembly.schema)
                    with self._recorded(history, stamp):
                        self._produce(work, sink)
            self._enter("done")
        finally:
            summary.stop_clock()
        return summary

    def _produce(self, work: Workspace, sink: Sink) -> None:
        work.store.verify()
        pin(self.job, work.store, work.model)
        work.pin_field_orders()
        if any(ask.question.needs_priors for ask in work.asks):
            whole = work if work.limit is None else Workspace(self.job, None, False, work.store, work.scratch)
            self.calibrate(work.asks, lambda: whole.source, work.store)
        self._enter("planning")
        planning = work.schedule(retry_errors=self.options.retry_errors, on_rows=self._count_rows)
        with work.until_published(), planning as schedule:
            self.generate(schedule, work.store)
            self._enter("publishing")
            batches = self.assemble(schedule, work.store, work.assembly, work.source)
            sink.publish(work.assembly.schema, batches, self._metadata(work))
        work.store.compact()

    def calibrate(self, asks: Sequence[Ask], table: Callable[[], Source], store: AnswerStore) -> None:
        """Stores the priors that the state lacks. Scheduling then picks them up."""

        def step(engine: RequestEngine) -> list[Completion]:
            self._report()
            return counted_step(engine, self.summary)

        for ask in asks if self.options.fresh else calibrated(self.job, asks, store):
            if ask.question.needs_priors:
                model = ask.question.model  # each round returns to the same prompts, so the cache must last
                demand = Demand.unplanned(model.config.context_length)
                start = partial(self._load_engine, model, demand, "calibrating")
                store_priors(self.job, ask, table(), store, start, step)

    def generate(self, schedule: Schedule, store: AnswerStore) -> None:
        """Answers the pending prompts into the store."""
        counts, summary, questions = schedule.counts, self.summary, len(schedule.asks)
        summary.rows, self._answers = counts.slots // questions, counts.keyed
        summary.reused, summary.remaining = counts.keyed - counts.pending, counts.pending
        slots_done = counts.slots - counts.keyed + counts.stored
        summary.rows_done = slots_done // questions
        if not counts.pending:
            return
        with Saver(store) as saver, closing(self._steps(schedule)) as steps:
            for finished in steps:
                saver.add(each.answer for each in finished)
                slots_done += sum(each.prompt.slots for each in finished)
                summary.rows_done = slots_done // questions
                summary.remaining -= len(finished)
                summary.mark_time()
                if summary.remaining:
                    self._report()
        self._repeatable = not saver.saw_passing_failure

    def assemble(
        self, schedule: Schedule, store: AnswerStore, assembly: Assembly, source: Source
    ) -> Iterator[pa.RecordBatch]:
        """The output's batches. After the last, the summary has its counts and its verdict."""
        summary, tally = self.summary, Tally()
        for batch in assembly.batches(source, schedule.sheet.answers(store), tally):
            yield batch
            self.options.watch(summary)
        summary.ok, summary.truncated, summary.skipped, summary.errors = tally.statuses.values()
        summary.error_rate = tally.new_failed / max(tally.new, 1)
        for failure in tally.failures:
            log.warning("%s", failure)
        if summary.error_rate > self.job.max_error_rate:
            summary.exit_code = TOO_MANY_ERRORS
            log.error(
                "%s of the %s new rows failed or were closed at `max_tokens`, which is more than "
                "`max_error_rate` (%s) allows. Their `_error` column gives the reasons.",
                *(f"{tally.new_failed:,}", f"{tally.new:,}", self.job.max_error_rate),
            )

    def _steps(self, schedule: Schedule) -> Generator[list[Answered], None, None]:
        """Answers as they finish. It yields at least every second or so, and adds to the summary's usage."""
        yield from Generation(lambda: self._start_engine(schedule), self.summary).steps(schedule.pending())

    def _start_engine(self, schedule: Schedule) -> RequestEngine:
        return self._load_engine(schedule.asks[0].question.model, schedule.demand, "generating")

    def _load_engine(self, model: LanguageModel, demand: Demand, then: Phase) -> RequestEngine:
        self._enter("loading")
        job, summary = self.job, self.summary
        with summary.loading():
            engine = self.options.start_engine(model, job.model.precision, job.engine, demand)
        summary.kernels, summary.precision = engine.kernels, engine.precision
        summary.mark_time()
        self._enter(then)
        return engine

    def _destination(self, work: Workspace) -> Sink:
        sink = work.sink
        if work.limit is None or self.options.output_named or not sink.exists():
            return sink
        if (sink.metadata() or {}).get("limit") is not None:
            return sink
        trial = sink.beside(TRIAL)
        log.warning("%s holds a full run, so this limited one goes to %s.", sink.name, trial.name)
        return trial

    @contextmanager
    def _recorded(self, history: History, stamp: str | None) -> Iterator[None]:
        history.begin(self._id, stamp, fresh=self.options.fresh)
        summary = self.summary
        try:
            yield
        except BaseException:
            summary.stop_clock()
            with suppress(BatchgenError):  # a full disk must not hide the error that it has just caused
                history.end(summary, None, 0)
            raise
        summary.phase = "done"
        summary.stop_clock()
        history.end(summary, stamp if self._repeatable else None, self._answers)

    def _metadata(self, work: Workspace) -> dict[str, object]:
        return {
            "version": __version__,
            "job": self.job.as_json(),
            "model": work.model.checkpoint.name,
            "revision": work.model.checkpoint.commit or work.model.identity,
            "limit": work.limit,
            "columns": work.assembly.schema.names[len(work.assembly.kept) :],
            "written": now(),
            "run": self._id,
        }

    def _count_rows(self, count: int) -> None:
        self.summary.rows += count * (self.job.samples or 1)
        self._report()

    def _enter(self, phase: Phase) -> None:
        self.summary.phase = phase
        self.options.watch(self.summary)

    def _report(self) -> None:
        summary, max_time = self.summary, self.options.max_time
        self.options.watch(summary)
        if max_time is not None and summary.elapsed > max_time:
            left = (
                f"with {summary.remaining:,} prompts left" if summary.remaining else f"while {summary.phase}"
            )
            raise Unfinished(f"The time limit passed {left}. Finished answers are saved: run again to go on.")
