"""Decides when each request may start: by the job's limits, and by how the server has been coping."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from batchgen.job.sections import ModelSpec
from batchgen.server.failures import Failure, Overloaded, Refused, Strained

FIRST_WAIT_SECONDS = 0.25
LONGEST_WAIT_SECONDS = 4.0
_KEPT_AFTER_OVERLOAD = 0.7


class SendingStopped(Exception):
    """No more requests are to be sent."""


@dataclass
class Turn:
    tokens: int  # the most that the request may use, until its reply has told
    cost: float = 0.0


class Pacer:
    """Shared by the tasks that send. Requests are spread evenly, so no minute's limit is spent at once.

    The number in flight starts at `concurrency`, shrinks at each overload, and grows back by one for each
    round of successes.
    """

    def __init__(self, spec: ModelSpec, spent: float = 0.0) -> None:
        self.spent = spent
        self.has_succeeded = False
        self._spec = spec
        self._allowed = float(spec.concurrency)
        self._in_flight = 0
        self._overloads = 0
        self._failing_since: float | None = None
        self._requests_due = self._tokens_due = self._paused_until = 0.0
        self._stopped = asyncio.Event()
        self._line = asyncio.Lock()  # only its holder waits for a change, so a change wakes one task
        self._changed = asyncio.Event()

    @property
    def is_spent(self) -> bool:
        return self._spec.max_cost is not None and self.spent >= self._spec.max_cost

    @property
    def failing_seconds(self) -> float:
        """For how long no request has succeeded, though some have failed."""
        since = self._failing_since
        return 0.0 if since is None else time.monotonic() - since

    def stop(self) -> None:
        self._stopped.set()
        self._changed.set()

    @asynccontextmanager
    async def turn(self, tokens: int) -> AsyncIterator[Turn]:
        """Waits until a request may start. The block sends it, and raises its `Failure`."""
        turn, overloads = Turn(tokens), await self._enter(tokens)
        try:
            yield turn
        except Failure as failure:
            turn.tokens = 0
            self._note_failure(failure, overloads)
            raise
        else:
            grown = self._allowed + 1 / self._allowed if self.has_succeeded else self._spec.concurrency
            self._allowed = min(grown, self._spec.concurrency)
            self.has_succeeded, self._failing_since = True, None
        finally:
            self._in_flight -= 1
            self.spent += turn.cost
            self._tokens_due += _seconds(turn.tokens - tokens, self._spec.tokens_per_minute)
            self._changed.set()

    async def back_off(self, failures: int) -> None:
        """Waits after a request's latest failure. The others go on."""
        longest = min(FIRST_WAIT_SECONDS * 2 ** min(failures - 1, 16), LONGEST_WAIT_SECONDS)
        await _wait(self._stopped, random.uniform(longest / 2, longest))

    async def _enter(self, tokens: int) -> int:
        async with self._line:
            # The last request leaves before this one is built. Else replies that came together would all wait
            # for one another at each stage, and come together again.
            await asyncio.sleep(0)
            while True:
                if self._stopped.is_set() or self.is_spent:
                    raise SendingStopped
                now = time.monotonic()
                early = max(self._requests_due, self._tokens_due, self._paused_until) - now
                if early <= 0 and self._in_flight + 1 <= self._allowed:
                    break
                self._changed.clear()
                await _wait(self._changed, min(early, 60) if early > 0 else None)
            self._in_flight += 1
            self._requests_due = now + _seconds(1, self._spec.requests_per_minute)
            self._tokens_due = now + _seconds(tokens, self._spec.tokens_per_minute)
            return self._overloads

    def _note_failure(self, failure: Failure, overloads: int) -> None:
        now = time.monotonic()
        if not isinstance(failure, Refused):
            self._failing_since = self._failing_since or now
        self._paused_until = max(self._paused_until, now + (failure.wait or 0))
        # Requests that started before the last cut say nothing about the number allowed since.
        if isinstance(failure, Overloaded | Strained) and overloads == self._overloads:
            self._overloads += 1
            self._allowed = max(1.0, min(self._allowed, self._in_flight) * _KEPT_AFTER_OVERLOAD)


async def _wait(event: asyncio.Event, seconds: float | None) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def _seconds(amount: int, per_minute: int | None) -> float:
    return 60 * amount / per_minute if per_minute else 0.0
