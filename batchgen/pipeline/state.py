"""A job's state as one command sees it: the stored answers that count, and the model that it is pinned to."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from typing_extensions import TypedDict

from batchgen.job.sections import NO_MODEL
from batchgen.job.spec import Job
from batchgen.learning.embedder import Embedder
from batchgen.model.interface import Model
from batchgen.model.pinning import pin, pinned_model
from batchgen.store.answers import AnswerStore
from batchgen.store.notes import Whole


class _Fresh(TypedDict):
    since: Whole


class State:
    """A `--fresh` run that was stopped has left the time at which it began, and is taken up from there."""

    def __init__(
        self,
        job: Job,
        store: AnswerStore,
        scratch: Path,
        *,
        fresh: bool = False,
        destination: str = "",
        only_looks: bool = False,
    ) -> None:
        self.store = store
        self.scratch = scratch
        self.only_looks = only_looks
        self.embedder = Embedder(job, store, scratch if only_looks else None)
        self._job = job
        self._fresh_note = f"fresh {hashlib.sha256(destination.encode()).hexdigest()[:16]}"
        note = store.read_note(self._fresh_note, _Fresh)
        self.since = note["since"] if note else 0
        self.fresh = fresh and not self.since

    @cached_property
    def model(self) -> Model:
        if self._job.model is NO_MODEL:
            raise self._job.error(("model",), "is missing, and this command needs one. Add it.")
        return pinned_model(self._job, None if self.fresh else self.store)

    @contextmanager
    def open_for_run(self) -> Iterator[None]:
        with self.store.in_use():
            self.store.verify()
            pin(self._job, self.store, self.model)
            yield

    @contextmanager
    def until_published(self) -> Iterator[None]:
        if self.fresh:
            self.store.write_note(self._fresh_note, _Fresh(since=self.store.now()))
        yield
        if self.fresh or self.since:
            self.store.write_note(self._fresh_note, {})
            self.store.drop_replaced()
