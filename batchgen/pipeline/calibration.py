"""Estimates a job's priors once, on a seeded sample of its whole table, and keeps them in its state."""

import json
import logging
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from batchgen.answering.answerer import Answerer, Prompt, answer_all
from batchgen.engine.settings import Demand
from batchgen.io.sources.source import Source
from batchgen.job.spec import Job
from batchgen.pipeline.answerers import open_answerer
from batchgen.pipeline.progress import Progress
from batchgen.prompts.cells import rows_of
from batchgen.questions.checks import Row
from batchgen.questions.fitting import Fitted, Unfit
from batchgen.questions.priors import LabelOdds, Priors, estimate_priors
from batchgen.questions.prompter import Prompter
from batchgen.questions.question import Question
from batchgen.store.answers import AnswerStore
from batchgen.store.segments import first_keys

log = logging.getLogger(__name__)

SAMPLE_ROWS = 256
ROUNDS = 3  # correcting one token sends rows down other labels, whose later tokens then need correcting
_FEW_ROWS = 32


class _Note(TypedDict):
    priors: dict[str, dict[str, Annotated[float, Field(ge=-1000, le=1000)]]]
    settings: NotRequired[dict[str, Any]]  # the job's keys that decided whether a sampled row counts


def calibrated(
    job: Job,
    prompters: Sequence[Prompter],
    store: AnswerStore,
    table: Callable[[], Source] | None = None,
    *,
    adopt: bool = False,
) -> list[Prompter]:
    """The same prompters, with the priors that the state holds for them.

    Release 0.1.0 named priors without the parameters in their prompt. `table` serves to show that such priors
    are for today's, and `adopt` then stores them under their full name.
    """

    def with_stored(prompter: Prompter) -> Prompter:
        name, released = _name(job, prompter), _name(job, prompter, full=False)
        if note := store.read_note(name, _Note):
            applies = all(getattr(job, key, None) == was for key, was in note.get("settings", {}).items())
            return _with_priors(prompter, note) if applies else prompter
        if not (note := store.read_note(released, _Note)):
            return prompter
        found = _with_priors(prompter, note)
        if any(template.inserted for template in prompter.wording.templates):
            if not (table and _answered_first(found, table(), store, store.note_written(released))):
                return prompter
            if adopt:
                store.write_note(name, note)
        return found

    return [with_stored(each) if each.question.needs_priors else each for each in prompters]


def store_priors(
    job: Job, prompters: Sequence[Prompter], source: Source, store: AnswerStore, progress: Progress
) -> None:
    """A table with no row to ask about stores none, and leaves the estimate to a later run."""
    model, summary, start = prompters[0].question.model, progress.summary, progress.options.start_engine
    # Each round returns to the same prompts, so the cache must last.
    demand = replace(Demand.unplanned(model.context_length), requests=SAMPLE_ROWS)
    progress.enter("loading")
    with open_answerer(job, model, demand, summary, start, lambda: progress.enter("calibrating")) as answerer:
        for prompter in prompters:
            rows = list(_sample(source, prompter))
            outcomes = [outcome for outcome, _ in prompter.prompts(rows) if outcome]
            if texts := sorted(each.text for each in outcomes if isinstance(each, Fitted)):
                priors = _estimate(prompter.question, texts, answerer, progress)
                matters = {
                    "on_overflow": any(map(_is_long, outcomes)),
                    "skip_empty": any(map(prompter.is_empty, rows)),
                }
                settings = {key: getattr(job, key) for key in matters if matters[key]}
                note = {"rows": len(texts), "priors": priors, "settings": settings}
                store.write_note(_name(job, prompter), note)


def _is_long(outcome: Fitted | Unfit) -> bool:
    return bool(outcome.cut) if isinstance(outcome, Fitted) else outcome.kind == "too long"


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
        if not (priors := {**priors, **estimate_priors(seen, question.compiled.constraint.vocabulary)}):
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


def _name(job: Job, prompter: Prompter, *, full: bool = True) -> str:
    """Priors belong to a prompt's wording too, which a question's own fingerprint leaves to each row."""
    wording = repr((job.prompt, job.messages, prompter.question.spec.prompt, prompter.wording.description))
    if full:
        wording += json.dumps([[each.inserted, each.orders] for each in prompter.wording.templates])
    if job.labels and prompter.question.preamble.row_examples:
        wording += json.dumps([job.labels.nearest, job.embedder])
    return "priors " + prompter.question.key(wording).hex()


def _with_priors(prompter: Prompter, note: _Note) -> Prompter:
    return replace(prompter, question=prompter.question.with_priors(note["priors"]))


def _answered_first(prompter: Prompter, source: Source, store: AnswerStore, estimated: int) -> bool:
    """Whether the run that estimated the priors had these prompts: its answers are the first to follow them.

    A state that was copied has lost the time of the estimate, so its very first answers count too.
    """
    first = store.read(lambda segments: first_keys(segments, estimated) | first_keys(segments, 0))
    rows = (row for batch in source.batches(prompter.wording.columns) for row in rows_of(batch))
    texts = (each.text for each in map(prompter.prompt, rows) if isinstance(each, Fitted))
    return any(prompter.question.key(text) in first for text in texts)
