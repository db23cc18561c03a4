"""Keeps each `fields()` in the order of the job's first full run, so that its stored answers stay good."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress

from batchgen.errors import JobError
from batchgen.io.sources.source import Source
from batchgen.job.locations import Locations, state_folder
from batchgen.job.spec import Job
from batchgen.prompts.ordering import Part, Sharing
from batchgen.store.answers import AnswerStore


class FieldOrders:
    """The stored order if there is one, else the best for the table, else the written one."""

    def __init__(
        self, store: AnswerStore | None, table: Callable[[], Source] | None = None, *, fresh: bool = False
    ) -> None:
        self._store = store
        self._table = table
        self._fresh = fresh
        self._chosen: dict[str, list[str]] = {}

    @classmethod
    def stored(cls, job: Job) -> "FieldOrders":
        """For a caller with no table to look at."""
        folder = None
        with suppress(JobError):  # such a caller's job may have no input or output, and so no state
            folder = state_folder(job) or Locations.of(job).state
        return cls(AnswerStore(folder) if folder else None)

    def __call__(self, parts: Sequence[Part]) -> list[str]:
        """The labels, in the order to show them."""
        written = [part.label for part in parts]
        note = "fields " + hashlib.sha256(json.dumps(sorted(written)).encode()).hexdigest()[:16]
        if note in self._chosen:
            return self._chosen[note]
        known = self._store.read_note(note) if self._store and not self._fresh else None
        if known and sorted(known.get("order", ())) == sorted(written):
            return list(known["order"])
        if self._table is None or len(parts) < 2 or not (sharing := Sharing(self._table(), parts)).rows:
            return written
        self._chosen[note] = [written[index] for index in sharing.best()]
        return self._chosen[note]

    def pin(self) -> None:
        """Stores the orders that were chosen from the table."""
        if self._store:
            for note, order in self._chosen.items():
                self._store.write_note(note, {"order": order})
