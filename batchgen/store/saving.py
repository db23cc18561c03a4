"""Commits finished answers to the store often enough that a crash loses only seconds."""

import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from batchgen.store.answers import AnswerStore, StoredAnswer

SAVE_SECONDS = 2.0
_SAVE_ANSWERS = 50_000
_COMPACT_EVERY = 256  # saves; a night's run would otherwise leave tens of thousands of files


class Saver:
    """Saves on another thread, so that steps do not wait for the disk.

    Leaving the block saves what is held, whatever the reason for leaving. A later call raises a failure.
    """

    def __init__(self, store: AnswerStore) -> None:
        self.saw_transient_failure = False
        self._store = store
        self._held: list[StoredAnswer] = []
        self._handed: list[StoredAnswer] = []  # to the thread, which empties it once they are saved
        self._saved_at = time.monotonic()
        self._saves = 0
        self._thread = ThreadPoolExecutor(1, "batchgen-saver")
        self._saving: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._thread.shutdown()
        finally:
            self._save(self._handed + self._held)  # those of a save that failed get another try
        self._wait()

    def add(self, answers: Iterable[StoredAnswer]) -> None:
        """Call it after every step, with or without answers."""
        self._held += answers
        is_due = self._held and (
            time.monotonic() - self._saved_at >= SAVE_SECONDS or len(self._held) >= _SAVE_ANSWERS
        )
        if is_due or (self._saving and self._saving.done()):
            self._wait()
        if is_due:
            self._saves += 1
            self._handed, self._held, self._saved_at = self._handed + self._held, [], time.monotonic()
            self._saving = self._thread.submit(self._save, self._handed, self._saves % _COMPACT_EVERY == 0)

    def _wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _save(self, answers: list[StoredAnswer], compact: bool = False) -> None:
        self.saw_transient_failure |= any(answer.transient for answer in answers)
        self._store.add(answers)
        answers.clear()
        if compact:
            self._store.compact()
