"""Lets a function that runs on one of DuckDB's threads notice Ctrl-C.

Python tells only the main thread, and DuckDB then waits for every call in progress. A handler set with
`signal.signal` would not do: only the main thread may set one, and Jupyter replaces it before each cell.
`faulthandler` can be hooked in from any thread, writes to a pipe when the signal arrives, and then passes
the signal on, so the program's own handler stays in place and runs as usual.
"""

import faulthandler
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property


class _Listener:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._listeners = 0
        self._heard = False

    @contextmanager
    def listening(self) -> Iterator[Callable[[], None]]:
        """Yields a check, which raises KeyboardInterrupt once Ctrl-C has been pressed during the block."""
        if not callable(signal.getsignal(signal.SIGINT)):  # it is ignored, or ends the process by itself
            yield lambda: None
            return
        with self._lock:
            if not self._listeners:
                faulthandler.unregister(signal.SIGINT)
                self._drain()
                self._heard = False
                faulthandler.register(signal.SIGINT, self._pipe[1], all_threads=False, chain=True)
            self._listeners += 1
        try:
            yield self._check
        finally:
            with self._lock:
                self._listeners -= 1
                # The hook puts itself back after passing a signal on, which must not race with its removal.
                if not self._listeners and not self._drain():
                    faulthandler.unregister(signal.SIGINT)

    @cached_property
    def _pipe(self) -> tuple[int, int]:
        ends = os.pipe()
        for end in ends:
            os.set_blocking(end, False)
        return ends

    def _drain(self) -> bool:
        with suppress(BlockingIOError):
            while os.read(self._pipe[0], 1 << 16):
                self._heard = True
        return self._heard

    def _check(self) -> None:
        if self._drain():
            raise KeyboardInterrupt


# A process has one SIGINT, so all calls share one hook.
listening = _Listener().listening
