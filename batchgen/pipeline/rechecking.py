"""Puts stored answers to today's checks, so that only those that fail them are redone."""

import pickle
from collections.abc import Callable, Iterable, Sequence

import pyarrow as pa

from batchgen.questions.checks import Check, Rejection, Row


class Verdicts:
    """A stored rejection stands while the check gives the same reason, since the model has heard that one."""

    def __init__(self) -> None:
        self.failed: dict[bytes, Rejection] = {}
        self.standing: set[bytes] = set()

    def add(
        self,
        key: bytes,
        check: Check,
        rows: Sequence[Row],
        text: str | None,
        rejected: str | None,
        error: str | None,
    ) -> None:
        """The last three are the stored answer's."""
        if (said := rejected if text is None else text) is None or not (rejection := check(said, rows)):
            return
        if text is None and (error or "").rpartition(" (after ")[0] == rejection.error:
            self.standing.add(key)
        self.failed.setdefault(key, rejection)


def recheck(
    stored: Iterable[pa.RecordBatch], checks: Sequence[Check | None], watch: Callable[[], None]
) -> Verdicts:
    """`stored` is from `Worksheet.stored`, and `checks` has one entry for each question."""
    verdicts = Verdicts()
    for batch in stored:
        for slot in batch.to_pylist():
            if check := checks[slot["question"]]:
                rows = [pickle.loads(slot["row"])] if slot["row"] else []
                verdicts.add(slot["key"], check, rows, slot["text"], slot["rejected"], slot["error"])
        watch()
    return verdicts
