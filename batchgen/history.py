"""What the state remembers about the last run, for `status` and for a run that has nothing to do."""

import hashlib
import json
import os
import socket
from datetime import UTC, datetime
from typing import Any

import psutil

from batchgen.io import AnswerStore, Sink
from batchgen.summary import Summary

_COUNTS = ("rows", "ok", "truncated", "skipped", "errors")
_KEPT_RUNS = 30


class History:
    def __init__(self, store: AnswerStore, sink: Sink) -> None:
        self._store = store
        self._sink = sink
        self._note = "run " + hashlib.sha256(json.dumps(sink.name).encode()).hexdigest()[:16]
        self._log = self._note.replace("run", "runs", 1)

    def last(self) -> dict[str, Any] | None:
        return self._store.read_note(self._note)

    def runs(self) -> list[dict[str, Any]]:
        """The last runs that generated something, oldest first: `started`, `summary` and `timeline`."""
        return list((self._store.read_note(self._log) or {}).get("runs", []))

    def is_running(self) -> bool:
        """Whether the last run is alive. One on another machine counts as alive until it ends."""
        last = self.last()
        if last is None or "summary" in last:
            return False
        return last.get("host") != socket.gethostname() or _birth(last.get("pid", 0)) == last.get("birth")

    def begin(self) -> None:
        process = {"host": socket.gethostname(), "pid": os.getpid(), "birth": _birth(os.getpid())}
        self._store.write_note(self._note, {"started": now(), **process})

    def end(self, summary: Summary, stamp: str | None, answers: int) -> None:
        """With a `stamp`, a run with the same one may stop at once while the output stays as it is."""
        result = (self.last() or {}) | {
            "ended": now(),
            "summary": summary.as_dict(),
            "timeline": summary.timeline,
        }
        stamps = [stamp, self._sink.stamp()] if stamp else None
        self._store.write_note(self._note, result | {"answers": answers, "stamps": stamps})
        if summary.generated:
            self._store.write_note(self._log, {"runs": [*self.runs(), result][-_KEPT_RUNS:]})

    def recall(self, stamp: str | None, summary: Summary) -> bool:
        """Fills `summary` in from the last run, if that one's output is still the right one."""
        last, output = self.last(), self._sink.stamp()
        if not (last and stamp and output) or last.get("stamps") != [stamp, output]:
            return False
        for name in _COUNTS:
            setattr(summary, name, last["summary"][name])
        summary.reused = last["answers"]
        return True


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _birth(pid: int) -> float | None:
    """Tells a process from a later one with the same id."""
    try:
        return psutil.Process(pid).create_time()
    except psutil.Error:
        return None
