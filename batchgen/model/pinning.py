"""Keeps a job on the model revision of its first run, so that an upload to the Hub never redoes a table."""

from datetime import date

from batchgen.job.spec import Job
from batchgen.model.language_model import LanguageModel, find_model
from batchgen.store.answers import AnswerStore

_TODAY = "today"  # the date that the chat template prints


def pinned_model(job: Job, store: AnswerStore | None) -> LanguageModel:
    def pinned(name: str | None) -> str | None:
        return (store.read_note(_note(name)) or {}).get("revision") if store and name else None

    note = store.read_note(_TODAY) if store else None
    today = date.fromisoformat(note["date"]) if note else None
    with job.blame("model"):
        return find_model(job.model, job.base, pinned(job.model.name), pinned(job.model.adapter), today)


def pin(job: Job, store: AnswerStore, model: LanguageModel) -> None:
    for name, checkpoint in ((job.model.name, model.checkpoint), (job.model.adapter, model.adapter)):
        note = {"revision": checkpoint and checkpoint.commit}
        if name and note["revision"] and store.read_note(_note(name)) != note:
            store.write_note(_note(name), note)
    if "strftime_now" in (model.chat_template or ""):
        store.write_note(_TODAY, {"date": model.today.isoformat()})


def _note(name: str) -> str:
    return f"model {name}"[:120]
