"""Has a schedule's pending prompts answered into the store."""

from collections.abc import Iterator

from batchgen.answering.answerer import Answered, answer_all
from batchgen.job.spec import Job
from batchgen.model.language_model import LanguageModel
from batchgen.pipeline.answerers import open_answerer
from batchgen.pipeline.planner import Schedule
from batchgen.pipeline.progress import Progress
from batchgen.store.answers import AnswerStore
from batchgen.store.saving import Saver


def answer_pending(
    job: Job, model: LanguageModel, schedule: Schedule, store: AnswerStore, progress: Progress
) -> bool:
    """Returns whether another run would keep all the answers."""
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

    opened = open_answerer(job, model, schedule.demand, summary, progress.options.start_engine, on_loaded)
    answerer = progress.lifetime.enter_context(opened)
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
    return not saver.saw_transient_failure
