"""Estimates a job's priors once, on a seeded sample of its whole table, and keeps them in its state."""

import logging
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

from batchgen.answering.answerer import Answerer, Prompt, answer_all
from batchgen.engine.settings import Demand
from batchgen.io.sources.source import Source
from batchgen.job.spec import Job
from batchgen.pipeline.answerers import open_answerer
from batchgen.pipeline.progress import Progress
from batchgen.prompts.cells import rows_of
from batchgen.questions.checks import Row
from batchgen.questions.fitting import Fitted
from batchgen.questions.priors import LabelOdds, Priors, estimate_priors
from batchgen.questions.prompter import Prompter
from batchgen.questions.question import Question
from batchgen.store.answers import AnswerStore

log = logging.getLogger(__name__)

SAMPLE_ROWS = 256
ROUNDS = 3  # correcting one token sends rows down other labels, whose later tokens then need correcting
_FEW_ROWS = 32


def calibrated(job: Job, prompters: Sequence[Prompter], store: AnswerStore) -> list[Prompter]:
    """The same prompters, with the priors that the state holds for them."""
    notes = [store.read_note(_note(job, each)) if each.question.needs_priors else None for each in prompters]
    return [
        replace(each, question=each.question.with_priors(note["priors"])) if note else each
        for each, note in zip(prompters, notes, strict=True)
    ]


def store_priors(
    job: Job, prompters: Sequence[Prompter], source: Source, store: AnswerStore, progress: Progress
) -> None:
    """A table with no row to ask about stores none, and leaves the estimate to a later run."""
    model, summary, start = prompters[0].question.model, progress.summary, progress.options.start_engine
    # Each round returns to the same prompts, so the cache must last.
    demand = replace(Demand.unplanned(model.config.context_length), requests=SAMPLE_ROWS)
    progress.enter("loading")
    with open_answerer(job, model, demand, summary, start, lambda: progress.enter("calibrating")) as answerer:
        for prompter in prompters:
            sample = prompter.prompts(list(_sample(source, prompter)))
            if texts := sorted(outcome.text for outcome, _ in sample if isinstance(outcome, Fitted)):
                priors = _estimate(prompter.question, texts, answerer, progress)
                store.write_note(_note(job, prompter), {"rows": len(texts), "priors": priors})


def _estimate(question: Question, texts: Sequence[str], answerer: Answerer, progress: Progress) -> Priors:
    if len(texts) < _FEW_ROWS:
        log.warning(
            "`calibrate` has only %d rows to learn from. Use --fresh once the table has grown.", len(texts)
        )
    priors: Priors = {}
    for _ in range(ROUNDS):
        # Rows may repeat, and each one counts.
        prompts = [
            Prompt(question.key(f"{n} {text}"), question, text, wants_odds=True)
            for n, text in enumerate(texts)
        ]
        odds: dict[bytes, Sequence[LabelOdds]] = {}
        for finished in answer_all(answerer, prompts):
            odds |= {each.prompt.key: each.odds for each in finished}
            progress.report()
        seen = (each for prompt in prompts for each in odds[prompt.key])
        if not (priors := {**priors, **estimate_priors(seen, question.model.vocabulary)}):
            log.warning("`calibrate` has no effect: the answers hold no choice among listed values.")
            break
        question = question.with_priors(priors)
    return priors


def _sample(source: Source, prompter: Prompter) -> Iterator[Row]:
    total = sum(batch.num_rows for batch in source.batches([]))
    wanted = sorted(random.Random(prompter.question.spec.seed).sample(range(total), min(total, SAMPLE_ROWS)))
    start = 0
    for batch in source.batches(prompter.columns):
        for number in wanted:
            if start <= number < start + batch.num_rows:
                yield from rows_of(batch.slice(number - start, 1))
        start += batch.num_rows


def _note(job: Job, prompter: Prompter) -> str:
    """Priors belong to a prompt's wording too, which a question's own fingerprint leaves to each row."""
    wording = (job.prompt, job.messages, prompter.question.spec.prompt, prompter.wording.description)
    return "priors " + prompter.question.key(repr(wording)).hex()
