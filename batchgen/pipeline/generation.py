"""Has a schedule's pending prompts answered into the store, and reads every slot's answer back."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, count, islice

import pyarrow as pa

from batchgen.answering.answerer import Answered, Answerer, answer_all
from batchgen.job.spec import Job
from batchgen.model.interface import Model
from batchgen.pipeline.answerers import open_answerer
from batchgen.pipeline.planner import Schedule
from batchgen.pipeline.progress import Progress
from batchgen.store.answers import AnswerStore
from batchgen.store.saving import Saver
from batchgen.store.worksheet import AnswersLost

_ROUNDS = 3  # a disk that loses answers this often will not do better


@dataclass(frozen=True)
class Generated:
    answers: Iterator[pa.RecordBatch]  # each slot's, in order
    repeatable: bool  # whether another run would keep them all


def answer_pending(
    job: Job, model: Model, schedule: Schedule, store: AnswerStore, progress: Progress
) -> Generated:
    """Answers that the store loses meanwhile are generated again."""
    summary, repeatable = progress.summary, True
    summary.rows, summary.reused = schedule.rows, schedule.counts.keyed - schedule.counts.pending

    def on_loaded() -> None:
        summary.mark_time()
        progress.enter("generating")

    opened = open_answerer(job, model, schedule.demand, summary, progress.options.start_engine, on_loaded)
    answerer = progress.lifetime.enter_context(opened)
    for round_ in count(1):
        with Saver(store) as saver:
            _generate(schedule, answerer, saver, progress)
        repeatable &= not saver.saw_transient_failure
        answerer.cancel()
        progress.enter("publishing")
        answers = schedule.sheet.answers(store)
        try:
            first = list(islice(answers, 1))  # by which time all have left the store
            break
        except AnswersLost as lost:
            if round_ == _ROUNDS:
                raise
            schedule = replace(schedule, counts=schedule.sheet.redo(lost))
        finally:
            store.set_aside()
    return Generated(chain(first, answers), repeatable)


def _generate(schedule: Schedule, answerer: Answerer, saver: Saver, progress: Progress) -> None:
    summary, slots_done = progress.summary, schedule.answered_slots
    summary.rows_done, summary.remaining = slots_done // schedule.slots_per_row, schedule.counts.pending

    def steps() -> Iterator[list[Answered]]:
        yield from schedule.failures()
        if summary.remaining:
            progress.enter("loading")
            yield from answer_all(answerer, schedule.pending())

    for finished in steps():
        saver.add(each.answer for each in finished)
        slots_done += sum(each.prompt.slots for each in finished)
        summary.rows_done = slots_done // schedule.slots_per_row
        summary.remaining -= len(finished)
        summary.mark_time()
        if summary.remaining:
            progress.report()
