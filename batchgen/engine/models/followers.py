"""The processes that hold a sharded model's other shards, and a thread that notices when one is lost.

The sums cannot be relied on to notice: NCCL waits for a dead rank, and gloo for a frozen one.
"""

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

from batchgen.engine.kernels.faults import DeviceLost, summary_of
from batchgen.errors import BatchgenError

# In seconds. They are counted in the watcher's ticks, so that time spent suspended does not count.
LONGEST_SILENCE = 30
LONGEST_WAIT = 600  # for a step while every process is alive, or for the followers to load
_TICK, _HEARTBEAT, _IDLE, _LAST_WORDS, _LONGEST_ABORT = 0.1, 0.2, 1, 2, 10

_MEMORY_ADVICE = (
    "Finished answers are saved. "
    "If it ran out of memory, lower `engine.kv_cache` or `engine.max_batch_tokens`."
)


@dataclass
class _Follower:
    rank: int
    process: subprocess.Popen[bytes]
    pipe: Connection  # it sends whether it is ready, as its heartbeat, and at last what went wrong
    heard_at: float | None = None  # None until it is ready, since loading may hold the heartbeat up


class Followers:
    def __init__(self, abort: Callable[[], None]) -> None:
        """`abort` frees whatever waits for a sum, which then has a wrong result."""
        self.problem: str | None = None
        self._abort = abort
        self._all: list[_Follower] = []
        self._clock = 0.0
        self._waits: list[float] = []  # when each began
        self._over = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="batchgen-shards", daemon=True)
        self._watcher.start()

    @property
    def processes(self) -> list[subprocess.Popen[bytes]]:
        return [each.process for each in self._all]

    def start(self, main: Callable[["Leader"], None], assignment: object) -> None:
        # In a session of its own, so that Ctrl-C reaches the leader alone. It ends when its pipe closes.
        code = f"import {__name__} as own, {main.__module__} as its; own.follow(its.{main.__name__})"
        pipe, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", code], stdin=theirs.fileno(), stdout=2, start_new_session=True
            )
        self._all.append(_Follower(len(self._all) + 1, process, pipe))
        with self.in_step():
            pipe.send(assignment)

    def send(self, order: object) -> None:
        for each in self._all:
            each.pipe.send(order)

    def meet(self, join: Callable[[], None]) -> None:
        """Once all are ready. Nothing can interrupt `join`, so it gets a thread that can be left behind."""
        with self.awaited():
            while not all(each.heard_at is not None for each in self._all):
                self._over.wait(_TICK)
                self.raise_problem()
        joined: futures.Future[None] = futures.Future()

        def run() -> None:
            try:
                join()
                joined.set_result(None)
            except Exception as error:
                joined.set_exception(error)

        with self.in_step():
            self.send("join")
            threading.Thread(target=run, daemon=True).start()
            while not futures.wait([joined], _TICK).done:
                self.raise_problem()
            joined.result()

    @contextlib.contextmanager
    def awaited(self) -> Iterator[None]:
        """Around anything that waits for a sum. It raises rather than let a wrong result out."""
        self.raise_problem()
        self._waits.append(began := self._clock)
        try:
            yield
        except DeviceLost as lost:
            self._give_up(lost)
        finally:
            self._waits.remove(began)
        self.raise_problem()

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Around what all the processes do together. After any failure they are out of step for good."""
        try:
            with self.awaited():
                yield
        except BaseException as error:
            self._give_up(error)

    def dismiss(self, problem: str = "it was dismissed") -> None:
        self.problem = self.problem or problem
        self._over.set()
        for process in self.processes:
            process.kill()
        if threading.current_thread() is not self._watcher:
            self._watcher.join(_LONGEST_ABORT)

    def raise_problem(self, cause: Exception | None = None) -> None:
        if self.problem:
            raise BatchgenError(f"a shard of the model failed: {self.problem}") from cause

    def _give_up(self, error: BaseException) -> NoReturn:
        """The leader's error may only echo a follower's: even its GPU can fail on a dead peer's memory."""
        if isinstance(error, Exception):
            self._over.wait(_LAST_WORDS)
        self.dismiss(own := f"shard 0: {_described(error)}")
        if isinstance(error, Exception) and (self.problem != own or not isinstance(error, BatchgenError)):
            self.raise_problem(error)
        raise error

    def _watch(self) -> None:
        while not self._over.wait(_TICK):
            self._clock += _TICK
            for each in self._all:
                if problem := self._listen(each):
                    self.dismiss(f"shard {each.rank}: {problem}")
            if self._clock - min(self._waits, default=self._clock) > LONGEST_WAIT:
                self.dismiss(f"it was waited for over {LONGEST_WAIT} seconds. Finished answers are saved.")
        self._abort()
        for process in self.processes:
            process.wait()

    def _listen(self, follower: _Follower) -> str | None:
        try:
            while follower.pipe.poll():
                if isinstance(message := follower.pipe.recv(), str):
                    return message
                follower.heard_at = self._clock if message else None
        except (EOFError, OSError):
            return f"its process died. {_MEMORY_ADVICE}"
        if follower.heard_at is not None and self._clock - follower.heard_at > LONGEST_SILENCE:
            return f"its process has not answered for {LONGEST_SILENCE} seconds. Finished answers are saved."
        return None


class Leader:
    """A follower's end of the pipe."""

    def __init__(self) -> None:
        self._pipe, self._lock, self._is_ready = Connection(0), threading.Lock(), False
        threading.Thread(target=self._beat, daemon=True).start()

    def receive(self, while_idle: Callable[[], object] = lambda: None) -> Any:
        while not self._pipe.poll(_IDLE):
            while_idle()
        return self._pipe.recv()

    def ready(self) -> None:
        """Returns when it is time to join."""
        self._is_ready = True
        self.receive()

    def tell(self, message: bool | str) -> None:
        try:
            with self._lock:
                self._pipe.send(message)
        except OSError:  # the leader is gone, and the main thread may be waiting for it in a sum
            os._exit(1)

    def _beat(self) -> None:
        while True:
            time.sleep(_HEARTBEAT)
            self.tell(self._is_ready)


def follow(main: Callable[[Leader], None]) -> None:
    leader = Leader()
    try:
        main(leader)
    except Exception as error:
        leader.tell(_described(error))
    os._exit(1)  # NCCL's destructors would wait for the other ranks


def _described(error: BaseException) -> str:
    if isinstance(error, BatchgenError):
        return str(error)
    return f"{summary_of(error)[:200].rstrip('.')}. {_MEMORY_ADVICE}"
