"""One engine, and the rows that it has been given. It knows nothing of Ray."""

import logging
import os
import socket
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from batchgen.answering.local import Answered, Generation, Prompt, tokenize
from batchgen.cluster.folders import Arrival, Folder
from batchgen.cluster.messages import Loaded, Place, Report, Row, Unit
from batchgen.cluster.setup import Brief
from batchgen.engine.resources import free_memory
from batchgen.summary import Usage

if TYPE_CHECKING:
    from batchgen.engine.core import Engine
    from batchgen.engine.handoff import Handoff, Pages

# The driver always has one more call queued, so the engine does not wait for it between two.
CALL_SECONDS = 0.25
SHORTEST_CALL_SECONDS = 0.02  # for a worker that is short of rows


class _OpenGeneration(Generation):
    """Takes prompts at any time, so that the engine never drains between two units."""

    @property
    def busy(self) -> bool:
        return bool(self._attempts)

    def add(self, prompt: Prompt, tokens: Sequence[int]) -> None:
        self._submit(prompt, *prompt.question.request(tokens, prompt.sample), number=0)

    def step(self) -> list[Answered]:
        return self._step()

    def withdraw(self, engine: "Engine", keys: Collection[bytes]) -> list[bytes]:
        """Drops those prompts that the engine has not begun, and names them."""
        waiting, withdrawn = engine.scheduler.waiting, []
        for sequence in list(waiting):
            attempt = self._attempts[sequence.request]
            if (
                attempt.prompt.key in keys
                and not attempt.number
                and len(sequence.tokens) == sequence.num_given
            ):
                waiting.remove(sequence)
                withdrawn.append(self._attempts.pop(sequence.request).prompt.key)
        return withdrawn


@dataclass(eq=False)
class _Parcel:
    name: object
    pages: "dict[bytes, Pages] | None" = None


@dataclass(frozen=True, slots=True)
class _Entry:
    prompt: Prompt
    tokens: list[int]
    parcel: _Parcel | None


class _Warnings(logging.Handler):
    def __init__(self, report: Report) -> None:
        super().__init__(logging.WARNING)
        self._report = report

    def emit(self, record: logging.LogRecord) -> None:
        self._report.warnings.append(record.getMessage())


class Worker:
    """`put` gives a value to the object store, and `get` returns it, or None once it is lost."""

    _engine: "Engine"
    _generation: _OpenGeneration
    _arrival: Arrival

    def __init__(self, put: Callable[[Any], object], get: Callable[[Any], Any]) -> None:
        self._put, self._get = put, get
        self._usage = Usage()
        self._backlog: deque[_Entry] = deque()
        self._handoff: Handoff | None = None

    def place(self) -> Place:
        return Place(socket.gethostname(), os.getpid())

    def lacks(self, folder: Folder) -> bool:
        """If it does, `receive` each of the folder's chunks and then `keep` them."""
        if lacks := folder.find() is None:
            self._arrival = Arrival(folder)
        return lacks

    def receive(self, name: str, data: bytes) -> None:
        self._arrival.write(name, data)

    def keep(self) -> None:
        self._arrival.finish()

    def load(self, brief: Brief, memory_share: float | None) -> tuple[Loaded, Report]:
        """`memory_share` is its part of a machine whose memory several workers use for their caches."""
        from batchgen.engine.core import Engine
        from batchgen.engine.handoff import Handoff
        from batchgen.engine.loader import CACHE_SHARE_OF_FREE_MEMORY

        with self._reporting() as report:
            model, precision, settings = brief.find_model(), brief.model.precision, brief.settings
            self._questions = [question.build(model, precision) for question in brief.questions]
            changes: dict[str, object] = {"speculate": brief.here(settings.speculate)}
            if memory_share and settings.kv_cache is None:
                changes["kv_cache"] = int(free_memory() * CACHE_SHARE_OF_FREE_MEMORY * memory_share)
            engine = brief.start_engine(model, precision, settings.model_copy(update=changes), brief.demand)
            assert isinstance(engine, Engine)
            self._engine, self._generation = engine, _OpenGeneration(lambda: engine, self._usage)
            self._handoff = Handoff(engine) if brief.moves_pages else None
        limits = engine.scheduler.limits
        sizes = limits.max_sequences, limits.max_batch_tokens
        page_bytes = self._handoff.bytes_per_token if self._handoff else 0
        return Loaded(engine.kernels, engine.precision, *sizes, page_bytes), report

    def work(self, units: Sequence[Unit], recall: Collection[bytes]) -> Report:
        """Adds the units to what it holds, gives up the `recall` rows that it can, and runs for a moment."""
        engine, generation, start = self._engine, self._generation, time.monotonic()
        with self._reporting() as report:
            for unit in units:
                self._accept(unit, report)
            if recall:
                report.recalled = self._withdraw(set(recall))
            self._fill(report)
            while generation.busy:
                report.answers += [answered.answer for answered in generation.step()]
                self._fill(report)
                short = not self._backlog and not engine.scheduler.waiting and report.answers
                if time.monotonic() - start > (SHORTEST_CALL_SECONDS if short else CALL_SECONDS):
                    break
            report.waiting = len(self._backlog) + len(engine.scheduler.waiting)
            report.unopened = len({entry.parcel for entry in self._backlog} - {None})
        return report

    def prefill(self, rows: Sequence[Row], previous: Row | None) -> Report:
        """Computes the rows' pages for a worker that was last given `previous`, and so has its pages."""
        assert self._handoff
        with self._reporting() as report:
            asked = [row for row in rows if not row.failed]
            prompts = [tokens for _, tokens in tokenize(map(self._prompt, asked))]
            known = [tokens for _, tokens in tokenize([self._prompt(previous)] if previous else [])]
            before = self._engine.totals.computed_tokens
            pages = self._handoff.compute(prompts, known[0] if known else [])
            self._usage.computed_tokens += self._engine.totals.computed_tokens - before
            report.pages = sum(each.count for each in pages.values())
            report.parcel = self._put({asked[index].key: each for index, each in pages.items()})
        return report

    def _prompt(self, row: Row) -> Prompt:
        return Prompt(row.key, self._questions[row.question], row.text, row.sample, failed=row.failed)

    def _accept(self, unit: Unit, report: Report) -> None:
        prompts = [self._prompt(row) for row in unit.rows]
        refusals = Generation(lambda: self._engine, self._usage).steps(p for p in prompts if p.failed)
        report.answers += [answered.answer for step in refusals for answered in step]
        parcel = None if unit.parcel is None else _Parcel(unit.parcel)
        self._backlog += (_Entry(*pair, parcel) for pair in tokenize(p for p in prompts if not p.failed))

    def _withdraw(self, keys: set[bytes]) -> list[bytes]:
        unsubmitted = [entry.prompt.key for entry in self._backlog if entry.prompt.key in keys]
        self._backlog = deque(entry for entry in self._backlog if entry.prompt.key not in keys)
        return self._generation.withdraw(self._engine, keys) + unsubmitted

    def _fill(self, report: Report) -> None:
        while self._backlog and self._engine.hungry:
            entry = self._backlog[0]
            if self._handoff and entry.parcel:
                if entry.parcel.pages is None:  # without them, the engine computes the prompts itself
                    entry.parcel.pages = self._get(entry.parcel.name) or {}
                if pages := entry.parcel.pages.get(entry.prompt.key):
                    if not self._handoff.has_room(entry.tokens):
                        return
                    if self._handoff.adopt(entry.tokens, pages):
                        report.pages += pages.count
                        self._usage.shared_tokens -= pages.computed  # found in the cache, but not for free
            self._generation.add(entry.prompt, self._backlog.popleft().tokens)

    @contextmanager
    def _reporting(self) -> Iterator[Report]:
        report, before, start = Report(), replace(self._usage), time.monotonic()
        log, handler = logging.getLogger("batchgen"), _Warnings(report)
        log.addHandler(handler)
        try:
            yield report
        finally:
            log.removeHandler(handler)
        names = (field.name for field in fields(Usage))
        report.usage = Usage(**{name: getattr(self._usage, name) - getattr(before, name) for name in names})
        report.seconds = time.monotonic() - start
