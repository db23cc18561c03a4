"""Recent answers, since DuckDB may call a function on the same rows several times in one query."""

import threading
from collections.abc import Iterable

from cachetools import LRUCache

from batchgen.store.answers import StoredAnswer

MEMORY_BYTES = 128 << 20
_ENTRY_BYTES = 400  # the key, the object and its place in the dictionary


class Memory:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._answers: LRUCache[bytes, StoredAnswer] = LRUCache(MEMORY_BYTES, _size)
        self._lock = threading.Lock()

    def lookup(self, keys: Iterable[bytes]) -> dict[bytes, StoredAnswer]:
        with self._lock:
            return {key: self._answers[key] for key in keys if key in self._answers}

    def add(self, answers: Iterable[StoredAnswer]) -> None:
        with self._lock:
            self._answers.update((a.key, a) for a in answers if not a.transient and _size(a) <= MEMORY_BYTES)

    def forget(self, keys: Iterable[bytes]) -> None:
        with self._lock:
            for key in keys:
                self._answers.pop(key, None)


def _size(answer: StoredAnswer) -> int:
    return _ENTRY_BYTES + sum(len(text or "") * 2 for text in (answer.text, answer.error, answer.thinking))
