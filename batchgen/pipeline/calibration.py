"""Estimates a job's priors once, on a seeded sample of its whole table, and keeps them in its state."""

import logging
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

from batchgen.answering.answerer import Prompt, answer_all
from batchgen.engine.settings import Demand
from batchgen.io.sources.source import Source
from batchgen.job.spec import Job
from batchgen.pipeline.answerers import open_answerer
from batchgen.pipeline.progress import Progress
from batchgen.prompts.cells import rows_of
from batchgen.questions.fitting import Fitted
from batchgen.questions.priors import LabelOdds, estimate_priors
from batchgen.questions.prompter import Prompter, Row
from batchgen.store.answers import AnswerStore
from batchgen.summary import Summary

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
    job: Job, prompter: Prompter, source: Source, store: AnswerStore, progress: Progress
) -> None:
    """A table with no row to ask about stores none, and leaves the estimate to a later run."""
    question, model = prompter.question, prompter.question.model
    fitted = map(prompter.prompt, _sample(source, prompter))
    texts = sorted(each.text for each in fitted if isinstance(each, Fitted))
    if not texts:
        return
    if len(texts) < _FEW_ROWS:
        log.warning(
            "`calibrate` has only %d rows to learn from. Use --fresh once the table has grown.", len(texts)
        )
    # Each round returns to the same prompts, so the cache must last.
    demand, own = replace(Demand.unplanned(model.config.context_length), requests=len(texts)), Summary()
    start_engine = progress.options.start_engine
    progress.enter("loading")
    with open_answerer(
        job, model, demand, own, start_engine, lambda: progress.enter("calibrating")
    ) as answerer:
        for _ in range(ROUNDS):
            # Rows may repeat, and each one counts.
            prompts = [
                Prompt(question.key(f"{number} {text}"), question, text, wants_odds=True)
                for number, text in enumerate(texts)
            ]
            odds: dict[bytes, Sequence[LabelOdds]] = {}
            for finished in answer_all(answerer, prompts):
                odds |= {each.prompt.key: each.odds for each in finished}
                progress.report()
            found = estimate_priors(
                (each for prompt in prompts for each in odds[prompt.key]), model.vocabulary
            )
            question = question.with_priors({**(question.priors or {}), **found})
            if not question.priors:
                log.warning("`calibrate` has no effect: the answers hold no choice among listed values.")
                break
    progress.summary.computed_tokens += own.computed_tokens
    progress.summary.load_seconds += own.load_seconds
    store.write_note(_note(job, prompter), {"rows": len(texts), "priors": question.priors})


def _sample(source: Source, prompter: Prompter) -> Iterator[Row]:
    total = sum(batch.num_rows for batch in source.batches([]))
    wanted = sorted(random.Random(prompter.question.spec.seed).sample(range(total), min(total, SAMPLE_ROWS)))
    start = 0
    for batch in source.batches(prompter.wording.columns):
        for number in wanted:
            if start <= number < start + batch.num_rows:
                yield from rows_of(batch.slice(number - start, 1))
        start += batch.num_rows


def _note(job: Job, prompter: Prompter) -> str:
    """Priors belong to a prompt's wording too, which a question's own fingerprint leaves to each row."""
    wording = (job.prompt, job.messages, prompter.question.spec.prompt, prompter.wording.description)
    return "priors " + prompter.question.key(repr(wording)).hex()
