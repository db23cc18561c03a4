"""Estimates a job's priors once, on a seeded sample of its whole table, and keeps them in its state."""

import logging
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from batchgen.answering.engines import RequestEngine
from batchgen.engine.request import Completion, Request
from batchgen.io.sources.source import Source
from batchgen.job.spec import Job
from batchgen.prompts.cells import rows_of
from batchgen.questions.binding import Ask, Row
from batchgen.questions.fitting import Fitted, fit_row
from batchgen.store.answers import AnswerStore

log = logging.getLogger(__name__)

SAMPLE_ROWS = 256
ROUNDS = 3  # correcting one token sends rows down other labels, whose later tokens then need correcting
_FEW_ROWS = 32


def calibrated(job: Job, asks: Sequence[Ask], store: AnswerStore) -> list[Ask]:
    """The same asks, with the priors that the state holds for them."""
    notes = [store.read_note(_note(job, ask)) if ask.question.needs_priors else None for ask in asks]
    return [
        replace(ask, question=ask.question.with_priors(note["priors"])) if note else ask
        for ask, note in zip(asks, notes, strict=True)
    ]


def store_priors(
    job: Job,
    ask: Ask,
    source: Source,
    store: AnswerStore,
    start: Callable[[], RequestEngine],
    step: Callable[[RequestEngine], list[Completion]],
) -> None:
    """A table with no row to ask about stores none, and leaves the estimate to a later run."""
    question = ask.question
    fitted = (fit_row(ask, row, truncate=job.on_overflow == "truncate") for row in _sample(source, ask))
    texts = sorted(each.text for each in fitted if isinstance(each, Fitted))
    if not texts:
        return
    if len(texts) < _FEW_ROWS:
        log.warning(
            "`calibrate` has only %d rows to learn from. Use --fresh once the table has grown.", len(texts)
        )
    engine, prompts = start(), question.encoder.encode(texts)
    for _ in range(ROUNDS):
        requests = [replace(question.request(prompt, 0)[0], record=True) for prompt in prompts]
        done = {completion.request: completion for completion in _answer(engine, requests, step)}
        question = ask.question.with_priors(question.corrector.estimate(map(done.__getitem__, requests)))
        if not question.priors:
            log.warning("`calibrate` has no effect: the answers hold no choice among listed values.")
            break
    store.write_note(_note(job, ask), {"rows": len(texts), "priors": question.priors})


def _answer(
    engine: RequestEngine, requests: list[Request], step: Callable[[RequestEngine], list[Completion]]
) -> Iterator[Completion]:
    for request in requests:
        engine.submit(request)
    while engine.busy:
        yield from step(engine)


def _sample(source: Source, ask: Ask) -> Iterator[Row]:
    total = sum(batch.num_rows for batch in source.batches([]))
    wanted = sorted(random.Random(ask.question.spec.seed).sample(range(total), min(total, SAMPLE_ROWS)))
    start = 0
    for batch in source.batches(ask.wording.columns):
        here = [number - start for number in wanted if start <= number < start + batch.num_rows]
        start += batch.num_rows
        for number in here:
            [row] = rows_of(batch.slice(number, 1))
            if not row or any(value is not None for value in row.values()):
                yield row


def _note(job: Job, ask: Ask) -> str:
    """Priors belong to a prompt's wording too, which a question's own fingerprint leaves to each row."""
    wording = (job.prompt, job.messages, ask.question.spec.prompt, ask.wording.description)
    return "priors " + ask.question.key(repr(wording)).hex()
