"""Keeps a job on the model revision of its first run, so that an upload to the Hub never redoes a table."""

from datetime import date
from typing import Annotated

from pydantic import AfterValidator, Field
from typing_extensions import TypedDict

from batchgen.job.spec import Job
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.interface import Model
from batchgen.model.language_model import LanguageModel, find_model
from batchgen.model.served import ServedModel
from batchgen.store.answers import AnswerStore

_TODAY = "today"


class _Pin(TypedDict):
    revision: Annotated[str, Field(pattern=r"^\w{1,64}$")]


class _Today(TypedDict):
    """The date that the chat template prints."""

    date: Annotated[str, AfterValidator(date.fromisoformat)]


def pinned_model(job: Job, store: AnswerStore | None) -> Model:
    if job.model.server:
        return ServedModel.of(job.model)
    note = store.read_note(_TODAY, _Today) if store else None
    today = date.fromisoformat(note["date"]) if note else None
    with job.blame("model"):
        revisions = pinned_revision(store, job.model.name), pinned_revision(store, job.model.adapter)
        return find_model(job.model, job.base, *revisions, today)


def pin(job: Job, store: AnswerStore, model: Model) -> None:
    if not isinstance(model, LanguageModel):
        return
    pin_revision(store, job.model.name, model.checkpoint)
    if job.model.adapter and model.adapter:
        pin_revision(store, job.model.adapter, model.adapter)
    if "strftime_now" in (model.chat_template or ""):
        store.write_note(_TODAY, _Today(date=model.today.isoformat()))


def pinned_revision(store: AnswerStore | None, name: str | None) -> str | None:
    note = store.read_note(_note(name), _Pin) if store and name else None
    return note["revision"] if note else None


def pin_revision(store: AnswerStore, name: str, checkpoint: Checkpoint) -> None:
    if checkpoint.commit and pinned_revision(store, name) != checkpoint.commit:
        store.write_note(_note(name), _Pin(revision=checkpoint.commit))


def _note(name: str) -> str:
    return f"model {name}"[:120]
