"""One engine, and the rows that it has been given. It knows nothing of Ray."""

import logging
import os
import socket
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from logging.handlers import BufferingHandler
from typing import TYPE_CHECKING, Any

from batchgen.answering.answerer import Prompt
from batchgen.answering.local import LocalAnswerer, tokenize
from batchgen.answering.pictures import picture_problem, placed
from batchgen.cluster.folders import Arrival, Folder
from batchgen.cluster.messages import Loaded, Reply, Report, SentPrompt, Unit
from batchgen.cluster.setup import PortableQuestion, WorkerSetup
from batchgen.engine.resources import free_memory
from batchgen.prompts.shelves import MemoryShelf
from batchgen.questions.question import Question
from batchgen.summary import Usage

if TYPE_CHECKING:
    from batchgen.engine.core import Engine
    from batchgen.engine.handoff import Handoff, Pages

# The driver always has one more call queued, so the engine does not wait for it between two.
CALL_SECONDS = 0.25
SHORTEST_CALL_SECONDS = 0.02  # for a worker that is short of rows


@dataclass(eq=False)
class _Parcel:
    name: object
    pages: "dict[bytes, Pages] | None" = None


class Worker:
    """`put` gives a value to the object store, and `get` returns it, or None once it is lost."""

    _engine: "Engine"
    _answerer: LocalAnswerer
    _arrival: Arrival
    _build: Callable[[PortableQuestion], Question]

    def __init__(self, put: Callable[[Any], object], get: Callable[[Any], Any]) -> None:
        self._put, self._get = put, get
        self._usage = Usage()
        self._questions: dict[bytes, Question] = {}
        self._parcels: dict[bytes, _Parcel] = {}  # by the key of each row that has yet to get its pages
        self._shelf = MemoryShelf()  # each row's pictures, for as long as it has the row
        self._pages = 0  # sent or received
        self._handoff: Handoff | None = None

    def place(self) -> tuple[str, int]:
        return socket.gethostname(), os.getpid()

    def lacks(self, folder: Folder) -> bool:
        """If it does, `receive` each of the folder's chunks and then `keep` them."""
        if lacks := folder.find() is None:
            self._arrival = Arrival(folder)
        return lacks

    def receive(self, name: str, data: bytes) -> None:
        self._arrival.write(name, data)

    def keep(self) -> None:
        self._arrival.finish()

    def load(self, setup: WorkerSetup, memory_share: float | None) -> tuple[Loaded, Report]:
        """`memory_share` is its part of a machine whose memory several workers use for their caches."""
        from batchgen.engine.handoff import Handoff
        from batchgen.engine.loader import CACHE_SHARE_OF_FREE_MEMORY

        with self._reporting() as report:
            model, precision, settings = setup.find_model(), setup.model.precision, setup.settings
            self._build = lambda question: question.build(model, precision, self._shelf)
            changes: dict[str, object] = {"speculate": setup.here(settings.speculate)}
            if memory_share and settings.kv_cache is None:
                changes["kv_cache"] = int(free_memory() * CACHE_SHARE_OF_FREE_MEMORY * memory_share)
            engine = setup.start_engine(model, precision, settings.model_copy(update=changes), setup.demand)
            self._engine, self._answerer = engine, LocalAnswerer(lambda: engine, self._usage, self._admit)
            self._handoff = Handoff(engine) if setup.moves_pages else None
        limits = engine.scheduler.limits
        sizes = limits.max_sequences, limits.max_batch_tokens
        page_bytes = self._handoff.bytes_per_token if self._handoff else 0
        return Loaded(engine.kernels, engine.precision, *sizes, page_bytes), report

    def add_questions(self, questions: Sequence[PortableQuestion]) -> None:
        self._questions |= {question.fingerprint: self._build(question) for question in questions}

    def work(self, units: Sequence[Unit], recall: Collection[bytes]) -> Report:
        """Adds the units to what it holds, gives up the `recall` rows that it can, and runs for a moment."""
        answerer, start = self._answerer, time.monotonic()
        with self._reporting() as report:
            for unit in units:
                if unit.parcel is not None:
                    self._parcels |= dict.fromkeys((row.key for row in unit.rows), _Parcel(unit.parcel))
                answerer.submit(self._prompts(unit.rows))
            report.recalled = [prompt.key for prompt in answerer.withdraw(set(recall))] if recall else []
            while answerer.busy:
                report.answers += (
                    Reply(a.prompt.attempt, a.answer, a.retryable, a.odds) for a in answerer.step()
                )
                short = not answerer.waiting and report.answers
                if time.monotonic() - start > (SHORTEST_CALL_SECONDS if short else CALL_SECONDS):
                    break
            report.waiting, report.unopened = answerer.waiting, len(set(self._parcels.values()))
        for key in (*report.recalled, *(reply.answer.key for reply in report.answers)):
            self._shelf.release(key)
        return report

    def prefill(self, rows: Sequence[SentPrompt], previous: SentPrompt | None) -> Report:
        """Computes the rows' pages for a worker that was last given `previous`, and so has its pages."""
        assert self._handoff
        with self._reporting() as report:
            prompts = self._tokens(rows)
            earlier = [previous] if previous and previous.question in self._questions else []
            known = self._tokens(earlier)
            before = self._engine.totals.computed_tokens
            pages = self._handoff.compute(prompts, known[0] if known else [])
            pages = {index: each for index, each in pages.items() if not picture_problem(prompts[index])}
            for row in (*rows, *earlier):
                self._shelf.release(row.key)
            self._usage.computed_tokens += self._engine.totals.computed_tokens - before
            self._pages += sum(each.count for each in pages.values())
            report.parcel = self._put({rows[index].key: each for index, each in pages.items()})
        return report

    def _tokens(self, rows: Sequence[SentPrompt]) -> list[Sequence[int]]:
        return [placed(self._engine, *entry) for entry in tokenize(self._prompts(rows))]

    def _prompts(self, rows: Sequence[SentPrompt]) -> list[Prompt]:
        for row in rows:
            if row.pictures:
                self._shelf.hold(row.key, row.pictures)
        return [
            Prompt(key, self._questions[question], text, sample, 1, attempt, wants_odds, rejection, (), cells)
            for key, question, text, sample, attempt, wants_odds, rejection, cells, _ in rows
        ]

    def _admit(self, prompt: Prompt, tokens: Sequence[int]) -> bool:
        """Brings a prompt's pages into the cache, once there is room for them."""
        if self._handoff and (parcel := self._parcels.get(prompt.key)):
            if parcel.pages is None:  # without them, the engine computes the prompts itself
                parcel.pages = self._get(parcel.name) or {}
            if pages := parcel.pages.get(prompt.key):
                tokens = placed(self._engine, prompt, tokens)
                if not self._handoff.has_room(tokens):
                    return False
                if self._handoff.adopt(tokens, pages):
                    self._pages += pages.count
                    self._usage.shared_tokens -= pages.computed  # found in the cache, but not for free
            del self._parcels[prompt.key]
        return True

    @contextmanager
    def _reporting(self) -> Iterator[Report]:
        report, before, start = Report(), replace(self._usage), time.monotonic()
        log, handler = logging.getLogger("batchgen"), BufferingHandler(sys.maxsize)
        log.addHandler(handler)
        try:
            yield report
        finally:
            log.removeHandler(handler)
        report.usage, report.pages, self._pages = self._usage.since(before), self._pages, 0
        report.warnings = [each.getMessage() for each in handler.buffer if each.levelno >= logging.WARNING]
        report.seconds = time.monotonic() - start
