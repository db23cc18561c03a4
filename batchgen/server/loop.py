"""The thread that sends: an event loop with a task for each prompt in hand, which takes them in order."""

import asyncio
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import aclosing, suppress
from queue import Empty, SimpleQueue

from batchgen.answering.answerer import Prompt
from batchgen.job.sections import ModelSpec
from batchgen.server.asking import Asker, Replied, Unanswered
from batchgen.server.client import Client, Endpoint
from batchgen.server.pacing import Pacer, SendingStopped
from batchgen.server.requests import Dialect
from batchgen.server.sending import Sender

_ALONE_SECONDS = 2.0
_CLOSING_SECONDS = 1.0  # a look-up of the host's name cannot be cancelled

Outcome = tuple[Prompt, Replied | Unanswered]


class SendingLoop:
    """Its public methods are for the caller's thread, and the others run on its own.

    The first prompt has a moment alone. It finds a wrong key or address, learns the server's dialect, and
    puts the shared prefix in its cache.
    """

    def __init__(self, spec: ModelSpec, dialect: Dialect, spent: float) -> None:
        endpoint = Endpoint.of(spec)
        self.pacer = Pacer(spec, spent)
        self.failure: Exception | None = None  # the first that ends the run
        self._spec = spec
        self._waiting: deque[Prompt] = deque()
        self._outcomes: SimpleQueue[Outcome] = SimpleQueue()
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_alone, self._stopped, self._closed = True, False, False
        self._changed = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._run, args=(endpoint, dialect), name="batchgen-server", daemon=True
        )
        self._thread.start()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def has_stopped(self) -> bool:
        """Whether it takes no more prompts, and every request has ended."""
        return self._stopped and not self._tasks

    def add(self, prompts: Sequence[Prompt]) -> None:
        for prompt in prompts:  # a later attempt goes first, while its prefix is in the server's cache
            (self._waiting.appendleft if prompt.attempt else self._waiting.append)(prompt)
        self._wake()

    def outcomes(self, seconds: float) -> list[Outcome]:
        """Those since the last call, after waiting at most this long for one."""
        found = []
        with suppress(Empty):
            found.append(self._outcomes.get(timeout=seconds))
            found += [self._outcomes.get() for _ in range(self._outcomes.qsize())]
        return found

    def close(self) -> None:
        """Drops the connections, which tells the server to give up the requests in flight."""
        self._closed = True
        self._wake()
        self._thread.join(_CLOSING_SECONDS)

    def _wake(self) -> None:
        with suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(self._changed.set)

    def _run(self, endpoint: Endpoint, dialect: Dialect) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._start_tasks(endpoint, dialect))
        except Exception as error:
            self._stop(error)

    async def _start_tasks(self, endpoint: Endpoint, dialect: Dialect) -> None:
        async with aclosing(Client(endpoint)) as client:
            asker = Asker(self._spec, dialect, self.pacer, Sender(self._spec, self.pacer, client))
            self._loop.call_later(_ALONE_SECONDS, self._let_others_start)
            while not self._closed:
                room = (1 if self._is_alone else self._spec.concurrency) - len(self._tasks)
                for _ in range(0 if self._stopped else min(room, len(self._waiting))):
                    self._tasks.add(task := asyncio.create_task(self._answer(asker)))
                    task.add_done_callback(self._forget)
                await self._changed.wait()
                self._changed.clear()
            for task in self._tasks:
                task.cancel()

    async def _answer(self, asker: Asker) -> None:
        try:
            while self._waiting and not (self._stopped or self._closed):
                prompt = self._waiting.popleft()
                self._outcomes.put((prompt, await asker.ask(prompt)))
                if self._is_alone and self.pacer.has_succeeded:
                    self._let_others_start()
        except SendingStopped:
            self._stop(None)
        except Exception as error:
            self._stop(error)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._changed.set()  # a prompt may have come as it ended

    def _let_others_start(self) -> None:
        self._is_alone = False
        self._changed.set()

    def _stop(self, failure: Exception | None) -> None:
        """Requests in flight go on, because they are paid for."""
        self.failure = self.failure or failure
        self._stopped = True
        self.pacer.stop()
