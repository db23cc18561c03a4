"""What the state remembers about runs, for `status`, `report` and a run that has nothing to do."""

import hashlib
import json
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import psutil

from batchgen.errors import BatchgenError
from batchgen.io.sinks.sink import Sink
from batchgen.store.answers import AnswerStore
from batchgen.summary import Summary

_COUNTS = ("rows", "ok", "truncated", "skipped", "errors")
_KEPT_RUNS = 30


@dataclass
class Record:
    """What a run tells the history besides its summary."""

    id: str = field(default_factory=lambda: secrets.token_hex(8))  # ties the output to the history
    repeatable: bool = True  # whether another run would publish the same
    answers: int = 0  # how many that run would reuse


class History:
    def __init__(self, store: AnswerStore, sink: Sink) -> None:
        self._store = store
        self._sink = sink
        self._note = "run " + hashlib.sha256(json.dumps(sink.name).encode()).hexdigest()[:16]
        self._log = self._note.replace("run", "runs", 1)

    def last(self) -> dict[str, Any] | None:
        return self._store.read_note(self._note)

    def runs_behind(self, run_id: str | None) -> list[dict[str, Any]]:
        """The runs that generated what a run published: itself, and those that it took up from.

        Each has `started`, `summary` and `timeline`. The oldest comes first.
        """
        chain: list[dict[str, Any]] = []
        for run in reversed(self._runs()):
            if not chain:
                chain += [run] if run_id and run.get("id") == run_id else []
            elif _takes_up(chain[-1], run):
                if run["summary"]["phase"] == "done" and any(map(_generated, chain)):
                    break
                chain.append(run)
        return list(filter(_generated, reversed(chain)))

    def is_running(self) -> bool:
        """Whether the last run is alive. One on another machine counts as alive until it ends."""
        last = self.last()
        if last is None or "summary" in last:
            return False
        return last.get("host") != socket.gethostname() or _birth(last.get("pid", 0)) == last.get("birth")

    @contextmanager
    def recording(self, stamp: str | None, summary: Summary, *, fresh: bool) -> Iterator[Record]:
        """Runs with one `stamp` have the same work to do."""
        record = Record()
        process = {"host": socket.gethostname(), "pid": os.getpid(), "birth": _birth(os.getpid())}
        self._store.write_note(
            self._note, {"id": record.id, "work": stamp, "fresh": fresh, "started": now(), **process}
        )
        try:
            yield record
        except BaseException:
            with suppress(BatchgenError):  # a full disk must not hide the error that it has just caused
                self._end(summary, None, 0)
            raise
        summary.phase = "done"
        self._end(summary, stamp if record.repeatable else None, record.answers)

    def _end(self, summary: Summary, stamp: str | None, answers: int) -> None:
        """With a `stamp`, a run with the same one may stop at once while the output stays as it is."""
        summary.stop_clock()
        result = (self.last() or {}) | {
            "ended": now(),
            "summary": summary.as_dict(),
            "timeline": summary.timeline,
        }
        stamps = [stamp, self._sink.stamp()] if stamp else None
        self._store.write_note(self._note, result | {"answers": answers, "stamps": stamps})
        if summary.generated or summary.phase in ("publishing", "done"):
            # A run that generated nothing matters only until another replaces its output.
            earlier = [run for run in self._runs() if _generated(run) or summary.phase != "done"]
            self._store.write_note(self._log, {"runs": [*earlier, result][-_KEPT_RUNS:]})

    def recall(self, stamp: str | None, summary: Summary) -> bool:
        """Fills `summary` in from the last run, if that one's output is still the right one."""
        last, output = self.last(), self._sink.stamp()
        if not (last and stamp and output) or last.get("stamps") != [stamp, output]:
            return False
        for name in _COUNTS:
            setattr(summary, name, last["summary"][name])
        summary.by_label = last["summary"].get("by_label", 0)
        summary.reused = last["answers"]
        return True

    def _runs(self) -> list[dict[str, Any]]:
        return list((self._store.read_note(self._log) or {}).get("runs", []))


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _generated(run: dict[str, Any]) -> int:
    return int(run["summary"]["generated"])


def _takes_up(later: dict[str, Any], earlier: dict[str, Any]) -> bool:
    if later.get("fresh") or later.get("work") != earlier.get("work"):
        return False
    # Where the input cannot be told unchanged, the counts are all there is to go by.
    return later.get("work") is not None or later["summary"]["reused"] >= _generated(earlier)


def _birth(pid: int) -> float | None:
    """Tells a process from a later one with the same id."""
    try:
        return psutil.Process(pid).create_time()
    except psutil.Error:
        return None
