"""One Answerer on a thread of its own, which batches the prompts of every DuckDB thread together.

Callers only wait, so they can stop at once, even while the weights load or a long step runs.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from weakref import WeakValueDictionary

from batchgen.answering.answerer import Answered, Prompt, windows
from batchgen.answering.engines import PROCESS_ENGINES, EngineStarter
from batchgen.engine.settings import Demand
from batchgen.integrations.sql.memory import Memory
from batchgen.job.spec import Job
from batchgen.model.interface import Model
from batchgen.pipeline.answerers import on_this_machine, open_answerer
from batchgen.store.answers import StoredAnswer
from batchgen.summary import Summary


@dataclass
class Activity:
    """What the functions of one registration have done so far."""

    generated: int = 0
    """Prompts that the model answered."""
    load_seconds: float = 0.0
    """Time spent waiting for imports and weights."""
    watch: Callable[[], None] = field(default=lambda: None, repr=False)
    """Called often, from any thread, while a function works. It may raise to stop the query."""
    failure: BaseException | None = field(default=None, repr=False)
    """What last stopped a query, which DuckDB passes on only as text."""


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


class AnsweringThread:
    def __init__(self, job: Job, model: Model, start_engine: EngineStarter) -> None:
        self._summary = Summary()
        self._lifetime = ExitStack()
        demand = Demand.unplanned(model.context_length)
        opened = open_answerer(on_this_machine(job), model, demand, self._summary, start_engine)
        self._answerer = self._lifetime.enter_context(opened)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="batchgen-engine")
        self._lock = threading.Lock()
        self._unsubmitted: deque[deque[list[Prompt]]] = deque()  # each order's windows
        self._waiting: dict[bytes, list[Order]] = {}  # the first order is the one that brought the prompt
        self._left_part_way = False
        self._busy = False

    def place(self, order: Order, prompts: Sequence[Prompt]) -> None:
        """`prompts` are distinct, and sorted by prefix."""
        with self._lock:
            # Another call may have finished some since the caller looked.
            known = order.memory.lookup(prompt.key for prompt in prompts)
            new = [each for each in prompts if each.key not in known and each.key not in self._waiting]
            for prompt in prompts:
                if prompt.key in known:
                    order.put(known[prompt.key])
                else:
                    self._waiting.setdefault(prompt.key, []).append(order)
            if new:
                self._unsubmitted.append(deque(windows(new)))
                if not self._busy:
                    self._thread.submit(self._work)
                    self._busy = True

    def stop(self, reason: BaseException) -> None:
        """Ends every order: DuckDB does not say which calls belong to the query that is stopping."""
        with self._lock:
            for order in {order for orders in self._waiting.values() for order in orders}:
                order.failure = reason
            self._left_part_way |= bool(self._waiting)
            self._waiting.clear()
            self._unsubmitted.clear()

    def _work(self) -> None:
        while (window := self._next_window()) is not None:
            try:
                if window:
                    self._answerer.submit(window)
                else:
                    self._deliver(self._answerer.step())
            except BaseException as error:
                self.stop(error)

    def _next_window(self) -> list[Prompt] | None:
        """Orders take turns to top the engine up. It is empty when a step is due, and None at the end."""
        with self._lock:
            if self._left_part_way:
                self._answerer.cancel()
                self._left_part_way = False
            self._busy = bool(self._waiting)
            if not (self._unsubmitted and self._answerer.hungry):
                return [] if self._busy else None
            window = (rest := self._unsubmitted.popleft()).popleft()
            self._unsubmitted += [rest] if rest else []
            return window

    def _deliver(self, finished: Sequence[Answered]) -> None:
        with self._lock:
            if self._left_part_way:  # a new order for one of these prompts will submit it again
                return
            for each in finished:
                orders = self._waiting.pop(each.prompt.key)
                orders[0].activity.generated += 1
                orders[0].activity.load_seconds += self._summary.load_seconds
                self._summary.load_seconds = 0.0
                for order in orders:
                    order.memory.add([each.answer])
                    order.put(each.answer)


class AnsweringThreads:
    """An engine sizes its cache by the free memory, so functions on one model share one while any lives."""

    def __init__(self, start_engine: EngineStarter = PROCESS_ENGINES) -> None:
        self._start_engine = start_engine
        self._threads: WeakValueDictionary[object, AnsweringThread] = WeakValueDictionary()

    def get(self, job: Job, model: Model, *, shared: bool) -> AnsweringThread:
        """An answer has the same key under any check, so a job that has one must not share a thread."""
        thread = AnsweringThread(job, model, self._start_engine)
        key = model.identity, model.stamps, job.model, job.engine
        return self._threads.setdefault(key, thread) if shared else thread
