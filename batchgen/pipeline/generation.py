"""Has a schedule's pending prompts answered into the store, and reads every slot's answer back."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, count, islice

import pyarrow as pa

from batchgen.answering.answerer import Answered, Answerer, answer_all
from batchgen.job.spec import Job
from batchgen.model.interface import Model
from batchgen.model.language_model import LanguageModel
from batchgen.pipeline.answerers import open_answerer
from batchgen.pipeline.planner import Schedule
from batchgen.pipeline.progress import Progress
from batchgen.store.answers import AnswerStore
from batchgen.store.saving import Saver
from batchgen.store.worksheet import AnswersLost, Counts
from batchgen.summary import Phase

_ROUNDS = 3  # a disk that loses answers this often will not do better
_YOUNG_OBJECTS = 50_000  # more than a GPU's batch keeps alive
_SERVED_PARAMETERS = 8e9  # a guess, which only decides whether a student tries embeddings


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

    phase: Phase = "generating"
    is_loaded = False

    def enter(new: Phase) -> None:
        nonlocal phase
        progress.enter(phase := new)

    def on_loaded() -> None:
        nonlocal is_loaded
        is_loaded = True
        summary.mark_time()
        progress.enter(phase)

    def generate(counts: Counts) -> None:
        nonlocal repeatable
        with Saver(store) as saver, _seldom_collecting():
            _generate(
                replace(schedule, counts=counts), answerer, saver, progress, phase if is_loaded else "loading"
            )
        repeatable &= not saver.saw_transient_failure

    opened = open_answerer(job, model, schedule.demand, summary, progress.options.start_engine, on_loaded)
    answerer = progress.lifetime.enter_context(opened)
    counts = schedule.counts
    if cascade := schedule.cascade:
        cascade.decide(generate, _parameters(model), enter, progress.report)
        counts, summary.cascade = cascade.divide(), cascade.report()
        phase, summary.phase = "generating", "planning"
    for round_ in count(1):
        generate(counts)
        answerer.cancel()
        is_loaded = False
        progress.enter("publishing")
        answers = schedule.answers(store)
        try:
            first = list(islice(answers, 1))  # by which time all have left the store
            break
        except AnswersLost as lost:
            if round_ == _ROUNDS:
                raise
            counts = schedule.sheet.narrow(lost.prompts)
        finally:
            store.set_aside()
    return Generated(chain(first, answers), repeatable)


@contextmanager
def _seldom_collecting() -> Iterator[None]:
    """A step's objects live just long enough to set off full collections, which walk all of torch's."""
    before = gc.get_threshold()
    if is_raised := 0 < before[0] < _YOUNG_OBJECTS:
        gc.set_threshold(_YOUNG_OBJECTS)
    try:
        yield
    finally:
        if is_raised:
            gc.set_threshold(*before)


def _parameters(model: Model) -> float:
    return model.config.num_parameters if isinstance(model, LanguageModel) else _SERVED_PARAMETERS


def _generate(schedule: Schedule, answerer: Answerer, saver: Saver, progress: Progress, phase: Phase) -> None:
    summary = progress.summary
    # In a cascade's rounds, what is not pending is not yet answered either.
    is_round = summary.phase in ("teaching", "testing")
    slots_done = summary.rows_done * schedule.slots_per_row if is_round else schedule.answered_slots
    summary.rows_done, summary.remaining = slots_done // schedule.slots_per_row, schedule.counts.pending

    def steps() -> Iterator[list[Answered]]:
        yield from schedule.failures()
        if summary.remaining:
            progress.enter(phase)
            yield from answer_all(answerer, schedule.pending())

    for finished in steps():
        saver.add(each.answer for each in finished)
        slots_done += sum(each.prompt.slots for each in finished)
        summary.rows_done = slots_done // schedule.slots_per_row
        summary.remaining -= len(finished)
        summary.mark_time()
        if summary.remaining:
            progress.report()
