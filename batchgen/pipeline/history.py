"""What the state remembers about runs, for `status`, `report` and a run that has nothing to do."""

import hashlib
import json
import os
import secrets
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Any, NotRequired

import psutil
from pydantic import Field
from typing_extensions import TypedDict

from batchgen.errors import BatchgenError
from batchgen.io.sinks.sink import Sink
from batchgen.store.answers import AnswerStore
from batchgen.store.notes import Real, Whole
from batchgen.summary import Summary

_COUNTS = ("rows", "ok", "truncated", "skipped", "errors", "empty")
_KEPT_RUNS = 30


class _Figures(TypedDict):
    """Those of a summary that are read back."""

    phase: str
    kernels: str
    precision: str | None
    rows: Whole
    ok: Whole
    truncated: Whole
    skipped: Whole
    errors: Whole
    empty: NotRequired[Whole]  # release 0.1.0 does not count them, and so its runs are planned again
    generated: Whole
    reused: Whole
    prompt_tokens: Whole
    shared_tokens: Whole
    computed_tokens: Whole
    output_tokens: Whole
    forced_tokens: Whole
    run_seconds: Real
    by_label: NotRequired[Whole]


class _Started(TypedDict):
    id: str
    work: str | None
    fresh: bool
    started: str
    host: str
    pid: Annotated[int, Field(gt=0, lt=1 << 31)]
    birth: Real | None


class _Ended(_Started):
    ended: str
    summary: _Figures
    timeline: list[Annotated[list[Real], Field(min_length=3, max_length=3)]]
    answers: NotRequired[Whole]
    stamps: NotRequired[list[str | None] | None]


class _Log(TypedDict):
    runs: list[_Ended]


Run = Mapping[str, Any]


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

    def last(self) -> Run | None:
        started = self._store.read_note(self._note, _Started)
        return self._store.read_note(self._note, _Ended) if started and "summary" in started else started

    def runs_behind(self, run_id: str | None) -> list[Run]:
        """The runs that generated what a run published: itself, and those that it took up from.

        Each has `started`, `summary` and `timeline`. The oldest comes first.
        """
        chain: list[Run] = []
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
        return bool(last["host"] != socket.gethostname() or _birth(last["pid"]) == last["birth"])

    @contextmanager
    def recording(self, stamp: str | None, summary: Summary, *, fresh: bool) -> Iterator[Record]:
        """Runs with one `stamp` have the same work to do."""
        record = Record()
        process = {"host": socket.gethostname(), "pid": os.getpid(), "birth": _birth(os.getpid())}
        started = {"id": record.id, "work": stamp, "fresh": fresh, "started": now(), **process}
        self._store.write_note(self._note, started)
        try:
            yield record
        except BaseException:
            with suppress(BatchgenError):  # a full disk must not hide the error that it has just caused
                self._end(started, summary, None, 0)
            raise
        summary.phase = "done"
        self._end(started, summary, stamp if record.repeatable else None, record.answers)

    def _end(self, started: Run, summary: Summary, stamp: str | None, answers: int) -> None:
        """With a `stamp`, a run with the same one may stop at once while the output stays as it is."""
        summary.stop_clock()
        result = {**started, "ended": now(), "summary": summary.as_dict(), "timeline": summary.timeline}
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
        if any(name not in last.get("summary", ()) for name in _COUNTS):
            return False
        for name in _COUNTS:
            setattr(summary, name, last["summary"][name])
        summary.by_label = last["summary"].get("by_label", 0)
        summary.by_student = last["summary"].get("by_student", 0)
        summary.cascade = last["summary"].get("cascade")
        summary.reused = last.get("answers", 0)
        return True

    def _runs(self) -> list[Run]:
        log = self._store.read_note(self._log, _Log)
        return list(log["runs"]) if log else []


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _generated(run: Run) -> int:
    return int(run["summary"]["generated"])


def _takes_up(later: Run, earlier: Run) -> bool:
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
