"""Keeps each `fields()` in the order of the job's first full run, so that its stored answers stay good."""

import hashlib
import json
from collections.abc import Callable, Sequence

from typing_extensions import TypedDict

from batchgen.io.columns import loosest_name
from batchgen.io.sources.source import Source
from batchgen.job.locations import known_state
from batchgen.job.spec import Job
from batchgen.prompts.ordering import Part, Sharing
from batchgen.store.answers import AnswerStore


class _Order(TypedDict):
    order: list[str]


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
        folder = known_state(job)
        return cls(AnswerStore(folder) if folder else None)

    def __call__(self, parts: Sequence[Part]) -> list[str]:
        """The labels, in the order to show them."""
        written = [part.label for part in parts]
        note = _note([[part.label, *map(loosest_name, part.columns)] for part in parts])
        if note in self._chosen:
            return self._chosen[note]
        for name in (note, _note(sorted(written))):  # release 0.1.0 names an order by its labels alone
            known = self._store.read_note(name, _Order) if self._store and not self._fresh else None
            if known and sorted(known["order"]) == sorted(written):
                return known["order"]
        if self._table is None or len(parts) < 2 or not (sharing := Sharing(self._table(), parts)).rows:
            return written
        self._chosen[note] = [written[index] for index in sharing.best()]
        return self._chosen[note]

    def pin(self) -> None:
        """Stores the orders that were chosen from the table."""
        if self._store:
            for note, order in self._chosen.items():
                self._store.write_note(note, _Order(order=order))


def _note(subject: object) -> str:
    return "fields " + hashlib.sha256(json.dumps(subject).encode()).hexdigest()[:16]
