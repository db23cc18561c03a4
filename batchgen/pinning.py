"""Keeps a job on the model revision of its first run, so that an upload to the Hub never redoes a table."""

from batchgen.io import AnswerStore
from batchgen.job import Job
from batchgen.language_model import LanguageModel, find_model


def pinned_model(job: Job, store: AnswerStore | None) -> LanguageModel:
    note = store.read_note(_note(job)) if store else None
    with job.blame("model"):
        return find_model(job.model, job.base, note.get("revision") if note else None)


def pin(job: Job, store: AnswerStore, model: LanguageModel) -> None:
    note = {"revision": model.checkpoint.commit}
    if model.checkpoint.commit and store.read_note(_note(job)) != note:
        store.write_note(_note(job), note)


def _note(job: Job) -> str:
    return f"model {job.model.name}"[:120]
