"""Recent answers, since DuckDB may call a function on the same rows several times in one query."""

import threading
from collections import OrderedDict
from collections.abc import Iterable

from batchgen.store.answers import StoredAnswer

MEMORY_BYTES = 128 << 20
_ENTRY_BYTES = 400  # the key, the object and its place in the dictionary


class Memory:
    """Forgets the least recently used answers first. Any thread may use it."""

    def __init__(self) -> None:
        self._answers: OrderedDict[bytes, StoredAnswer] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def lookup(self, keys: Iterable[bytes]) -> dict[bytes, StoredAnswer]:
        with self._lock:
            found = {key: self._answers[key] for key in keys if key in self._answers}
            for key in found:
                self._answers.move_to_end(key)
        return found

    def add(self, answers: Iterable[StoredAnswer]) -> None:
        with self._lock:
            for answer in answers:
                if not answer.transient and answer.key not in self._answers:
                    self._answers[answer.key] = answer
                    self._bytes += _size(answer)
            while self._bytes > MEMORY_BYTES:
                self._bytes -= _size(self._answers.popitem(last=False)[1])


def _size(answer: StoredAnswer) -> int:
    return _ENTRY_BYTES + sum(len(text or "") * 2 for text in (answer.text, answer.error, answer.thinking))
