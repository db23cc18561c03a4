"""Ctrl-C and SIGTERM before a command has begun. This is imported first, and so imports next to nothing."""

import _signal  # type: ignore[import-not-found]  # `signal` takes milliseconds to build its enums
import os


class ExitAtSignal:
    """In the block there is nothing to save, so a signal ends the process at once, with a shell's code."""

    def __enter__(self) -> None:
        try:
            self._previous = {each: _signal.signal(each, _exit) for each in (_signal.SIGINT, _signal.SIGTERM)}
        except ValueError:  # another thread than the main one, which alone hears signals
            self._previous = {}

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            _signal.signal(number, handler)


def _exit(number: int, frame: object) -> None:
    os._exit(128 + number)
