"""Has a schedule's pending prompts answered into the store."""

from collections.abc import Iterator
from contextlib import contextmanager

from batchgen.answering.answerer import Answered, answer_all
from batchgen.job.spec import Job
from batchgen.model.language_model import LanguageModel
from batchgen.pipeline.answerers import open_answerer
from batchgen.pipeline.planner import Schedule
from batchgen.pipeline.progress import Progress
from batchgen.store.answers import AnswerStore
from batchgen.store.saving import Saver


@contextmanager
def generated(
    job: Job, model: LanguageModel, schedule: Schedule, store: AnswerStore, progress: Progress
) -> Iterator[bool]:
    """In the block every prompt has a stored answer. It gets whether another run would keep them all.

    A cluster is left only after the block, since that takes seconds which the output need not wait for.
    """
    counts, summary = schedule.counts, progress.summary
    summary.rows, summary.rows_done = schedule.rows, schedule.answered_slots // schedule.slots_per_row
    summary.reused, summary.remaining = counts.keyed - counts.pending, counts.pending
    slots_done = schedule.answered_slots

    def on_loaded() -> None:
        summary.mark_time()
        progress.enter("generating")

    def steps() -> Iterator[list[Answered]]:
        yield from schedule.failures()
        if summary.remaining:
            progress.enter("loading")
            yield from answer_all(answerer, schedule.pending())

    start_engine = progress.options.start_engine
    with open_answerer(job, model, schedule.demand, summary, start_engine, on_loaded) as answerer:
        with Saver(store) as saver:
            for finished in steps():
                saver.add(each.answer for each in finished)
                slots_done += sum(each.prompt.slots for each in finished)
                summary.rows_done = slots_done // schedule.slots_per_row
                summary.remaining -= len(finished)
                summary.mark_time()
                if summary.remaining:
                    progress.report()
        answerer.cancel()
        yield not saver.saw_transient_failure
