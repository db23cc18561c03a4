"""The threads that send. Each has one connection and one prompt at a time, and takes them in order."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import closing, suppress
from queue import Empty, SimpleQueue

from batchgen.answering.answerer import Prompt
from batchgen.job.sections import ModelSpec
from batchgen.server.asking import Asker, Replied, Unanswered
from batchgen.server.client import Client, Endpoint
from batchgen.server.pacing import Pacer, SendingStopped
from batchgen.server.requests import Dialect

_IDLE_SECONDS = 5.0
_ALONE_SECONDS = 2.0

Outcome = tuple[Prompt, Replied | Unanswered]


class SendingThreads:
    """They start when there are prompts for them, and end when there have been none for a while.

    The first prompt has a moment alone. It finds a wrong key or address, learns the server's dialect, and
    puts the shared prefix in its cache.
    """

    def __init__(self, spec: ModelSpec, dialect: Dialect, spent: float) -> None:
        self.pacer = Pacer(spec, spent)
        self.failure: Exception | None = None  # the first that ends the run
        self._endpoint = Endpoint.of(spec)
        self._asker = Asker(spec, dialect, self.pacer)
        self._most = spec.concurrency
        self._waiting: deque[Prompt] = deque()
        self._outcomes: SimpleQueue[Outcome] = SimpleQueue()
        self._arrived = threading.Condition()
        self._running = self._working = 0
        self._stopped = False
        self._alone_until = time.monotonic() + _ALONE_SECONDS

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def have_stopped(self) -> bool:
        """Whether they take no more prompts, and every request has ended."""
        with self._arrived:
            return self._stopped and not self._working

    def add(self, prompts: Sequence[Prompt]) -> None:
        with self._arrived:
            for prompt in prompts:  # a later attempt goes first, while its prefix is in the server's cache
                self._waiting.insert(0 if prompt.attempt else len(self._waiting), prompt)
            self._arrived.notify(len(prompts))
            self._start_more()

    def outcomes(self, seconds: float) -> list[Outcome]:
        """Those since the last call, after waiting at most this long for one."""
        found = []
        with self._arrived:
            self._start_more()
        with suppress(Empty):
            found.append(self._outcomes.get(timeout=seconds))
            found += [self._outcomes.get() for _ in range(self._outcomes.qsize())]
        return found

    def stop(self) -> None:
        """A request that is on its way cannot be called back. Its thread ends with it."""
        self.pacer.stop()
        with self._arrived:
            self._stopped = True
            self._arrived.notify_all()

    def _start_more(self) -> None:
        most = self._most if self.pacer.has_succeeded or time.monotonic() > self._alone_until else 1
        while not self._stopped and self._running < min(most, self._working + len(self._waiting)):
            threading.Thread(target=self._run, name="batchgen-server", daemon=True).start()
            self._running += 1

    def _run(self) -> None:
        try:
            with closing(Client(self._endpoint)) as client:
                while prompt := self._take():
                    self._answer(client, prompt)
        except Exception as error:
            self._fail(error)

    def _answer(self, client: Client, prompt: Prompt) -> None:
        try:
            self._outcomes.put((prompt, self._asker.ask(client, prompt)))
        except SendingStopped:
            self.stop()
        except Exception as error:
            self._fail(error)
        finally:
            with self._arrived:
                self._working -= 1

    def _take(self) -> Prompt | None:
        with self._arrived:
            self._arrived.wait_for(lambda: self._waiting or self._stopped, _IDLE_SECONDS)
            if self._stopped or not self._waiting:
                self._running -= 1
                return None
            self._working += 1
            return self._waiting.popleft()

    def _fail(self, error: Exception) -> None:
        self.failure = self.failure or error
        self.stop()
