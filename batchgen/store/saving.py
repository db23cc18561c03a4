"""Commits finished answers to the store often enough that a crash loses only seconds."""

import time
from collections.abc import Iterable
from typing import Self

from batchgen.store.answers import AnswerStore, StoredAnswer

SAVE_SECONDS = 2.0
_SAVE_ANSWERS = 50_000
_COMPACT_EVERY = 256  # saves; a night's run would otherwise leave tens of thousands of files


class Saver:
    """Leaving the block saves what is held, whatever the reason for leaving."""

    def __init__(self, store: AnswerStore) -> None:
        self.saw_transient_failure = False
        self._store = store
        self._held: list[StoredAnswer] = []
        self._saved_at = time.monotonic()
        self._saves = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._save()

    def add(self, answers: Iterable[StoredAnswer]) -> None:
        """Call it after every step, with or without answers."""
        self._held += answers
        if self._held and (
            time.monotonic() - self._saved_at >= SAVE_SECONDS or len(self._held) >= _SAVE_ANSWERS
        ):
            self._save()
            if self._saves % _COMPACT_EVERY == 0:
                self._store.compact()

    def _save(self) -> None:
        self.saw_transient_failure |= any(answer.transient for answer in self._held)
        self._store.add(self._held)
        self._held, self._saved_at = [], time.monotonic()
        self._saves += 1
