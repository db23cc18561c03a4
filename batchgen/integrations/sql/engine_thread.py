"""One engine on a thread of its own, which batches the prompts of every DuckDB thread together.

Callers only wait, so they can stop at once, even while the weights load or a long step runs.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from weakref import WeakValueDictionary

from batchgen.answering.engines import RequestEngine, start_local_engine
from batchgen.answering.local import Answered, Generation, Prompt
from batchgen.engine.settings import Demand
from batchgen.integrations.sql.activity import Activity
from batchgen.integrations.sql.memory import Memory
from batchgen.job.spec import Job
from batchgen.model.language_model import LanguageModel
from batchgen.store.answers import StoredAnswer
from batchgen.summary import Usage


@dataclass(eq=False)
class Order:
    """One call's prompts. An answer arrives for each, unless a failure comes first."""

    memory: Memory
    activity: Activity
    failure: BaseException | None = None
    answers: list[StoredAnswer] = field(default_factory=list)  # never emptied, so Ctrl-C cannot lose one
    _arrivals: SimpleQueue[None] = field(default_factory=SimpleQueue)

    def put(self, answer: StoredAnswer) -> None:
        self.answers.append(answer)
        self._arrivals.put(None)

    def after(self, count: int, seconds: float) -> list[StoredAnswer]:
        """The answers past the first `count`, after waiting at most this long for one."""
        with suppress(Empty):
            while len(self.answers) <= count:
                self._arrivals.get(timeout=seconds)
        return self.answers[count:]


@dataclass(eq=False)
class _Feed:
    """The prompts that an order brought to the engine."""

    order: Order
    steps: Iterator[list[Answered]]
    unanswered: int


class Worker:
    def __init__(self, model: LanguageModel, job: Job) -> None:
        def start() -> RequestEngine:
            demand = Demand.unplanned(model.config.context_length)
            return start_local_engine(model, job.model.precision, job.engine, demand)

        self._generation = Generation(start, Usage())
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="batchgen-engine")
        self._lock = threading.Lock()
        self._feeds: deque[_Feed] = deque()
        self._waiting: dict[bytes, tuple[_Feed, list[Order]]] = {}
        self._left_part_way = False
        self._busy = False

    def place(self, order: Order, prompts: Sequence[Prompt]) -> None:
        """`prompts` are distinct, and sorted by prefix."""
        with self._lock:
            # Another call may have finished some since the caller looked.
            known = order.memory.lookup(prompt.key for prompt in prompts)
            new = [
                prompt for prompt in prompts if prompt.key not in known and prompt.key not in self._waiting
            ]
            feed = _Feed(order, self._generation.steps(new), len(new))
            for prompt in prompts:
                if prompt.key in known:
                    order.put(known[prompt.key])
                else:
                    self._waiting.setdefault(prompt.key, (feed, []))[1].append(order)
            if new:
                self._feeds.append(feed)
                if not self._busy:
                    self._thread.submit(self._work)
                    self._busy = True

    def stop(self, reason: BaseException) -> None:
        """Ends every order: DuckDB does not say which calls belong to the query that is stopping."""
        with self._lock:
            for order in {order for _, orders in self._waiting.values() for order in orders}:
                order.failure = reason
            self._left_part_way |= bool(self._waiting)
            self._waiting.clear()
            self._feeds.clear()

    def _work(self) -> None:
        while feed := self._next_feed():
            try:
                started = time.monotonic()
                assert self._generation.engine
                feed.order.activity.load_seconds += time.monotonic() - started
                self._deliver(next(feed.steps))
            except BaseException as error:
                self.stop(error)

    def _next_feed(self) -> _Feed | None:
        """They take turns to top the engine up. Any feed's step advances the prompts of all."""
        with self._lock:
            if self._left_part_way:
                self._generation.cancel()
                self._left_part_way = False
            self._busy = bool(self._feeds)
            self._feeds.rotate(-1)
            return self._feeds[0] if self._feeds else None

    def _deliver(self, finished: Sequence[Answered]) -> None:
        with self._lock:
            if self._left_part_way:  # a new order for one of these prompts will submit it again
                return
            for each in finished:
                feed, orders = self._waiting.pop(each.prompt.key)
                feed.order.activity.generated += 1
                feed.unanswered -= 1
                if not feed.unanswered:
                    self._feeds.remove(feed)
                for order in orders:
                    order.memory.add([each.answer])
                    order.put(each.answer)


# An engine sizes its cache by the free memory, so functions on one model share it while any of them lives.
_workers: WeakValueDictionary[object, Worker] = WeakValueDictionary()


def worker_for(model: LanguageModel, job: Job) -> Worker:
    return _workers.setdefault((model.identity, job.model, job.engine), Worker(model, job))
